//! A proof on the page: its verdict, its loads, and where the GPU's time goes.

use maud::{Markup, html};
use tiletune::{GpuTime, Proof};

use super::table::{cells, table};
use crate::text::list;
use crate::text::server::{LOAD_HEADER, agreement, kinds, load_row};

pub fn proof(proof: &Proof) -> Markup {
    html! {
        section.proof {
            p.headline {
                strong class=(if proof.verdict.passes() { "passes" } else { "fails" }) { "Verdict: " (proof.verdict) "." }
                " " (proof.server) ": " (proof.reason) "."
            }
            @if !proof.loads.is_empty() { (table("loads", &LOAD_HEADER, proof.loads.iter().map(|load| cells(load_row(load))))) }
            @if !proof.log.is_empty() { pre { (list(&proof.log, "\n")) } }
            @if !proof.gpu_time.is_empty() {
                h3 { "Where the GPU's time goes" }
                p.aside { "Files tune only the kernels in Triton, so the server gains at most their share." }
                div.charts { @for time in &proof.gpu_time { (gpu_time(time)) } }
            }
            @if let Some(line) = agreement(proof) { p.aside { "The " (line) "." } }
            @for note in &proof.notes { p.aside { "Note: " (note) "." } }
            @if !proof.applied.is_empty() {
                details {
                    summary { "What the tuned side was given, and its log" }
                    pre { (list(&proof.applied, " ")) }
                    ul { @for file in &proof.files {
                        li { (file.line.clone().unwrap_or_else(|| format!("The log does not name {}", file.file.display()))) }
                    } }
                }
            }
        }
    }
}

fn gpu_time(time: &GpuTime) -> Markup {
    let kinds = kinds(time);
    let whole = kinds.last().map_or(1.0, |(_, sides)| sides[0].max(f64::MIN_POSITIVE));
    let row = |&(name, [before, after]): &(&str, [f64; 2])| {
        let share = format!("{:.0}%", 100.0 * before / whole);
        let mut row = cells([name.into(), String::new(), format!("{before:.1}"), format!("{after:.1}")]);
        row[1] = html! { span.bar { span style={ "width: " (share) } {} } (share) };
        row
    };
    table("loads", &[&time.name, "share", "untouched ms", "tuned ms"], kinds.iter().map(row))
}
