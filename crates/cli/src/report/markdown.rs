//! The table for a pull request.

use tiletune::Report;

use super::{SUMMARY_HEADER, conditions, headline, noise_warning, summary_row, totals_gain, totals_title};
use crate::text::{self, list};

/// Text that Markdown shows as it is, on one line.
fn literal(text: &str) -> String {
    let escaped = |c: char| match c {
        _ if c.is_control() => " ".into(),
        '<' => "&lt;".into(),
        '&' => "&amp;".into(),
        '\\' | '|' | '`' | '*' | '_' | '[' | ']' | '~' | '$' | '#' | '@' | ':' => format!("\\{c}"),
        _ => c.to_string(),
    };
    text.chars().map(escaped).collect()
}

pub fn markdown(report: &Report) -> String {
    let row = |cells: [String; 6]| format!("| {} |\n", list(cells.iter().map(|cell| literal(cell)), " | "));
    let rows: String = report.tasks.iter().map(|task| summary_row(report, task)).map(row).collect();
    let totals = report
        .totals()
        .into_iter()
        .map(|totals| format!("- {}: {}.\n", literal(&totals_title(&totals)), totals_gain(&totals)));
    let conditions = conditions(report).into_iter().map(|(title, values)| format!("{title}: {}.", literal(&values)));
    let proofs = report.proofs.iter().map(|proof| {
        let loads = proof.loads.iter().map(|load| format!("{} {:.2}x", load.name, load.ratio));
        format!(
            "**{}** for {}: {}. {}\n\n",
            proof.verdict,
            literal(&proof.server),
            literal(&proof.reason),
            literal(&list(loads, ", "))
        )
    });
    let races = report.races.iter().map(|race| format!("- {}.\n", literal(&text::server::race(race))));
    format!(
        "{}{}\n\n{}|---|---|--:|--:|--:|---|\n{rows}\n{}- Gains are geometric means over batch sizes. {}\n",
        proofs.collect::<String>(),
        list([headline(report)].into_iter().chain(noise_warning(report)), " "),
        row(SUMMARY_HEADER.map(String::from)),
        races.chain(totals).collect::<String>(),
        list(conditions, " ")
    )
}
