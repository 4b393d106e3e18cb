//! The page. It has no script and loads nothing, and all text is escaped as it goes in.

use std::collections::BTreeMap;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use tiletune::{Measurement, Report, TaskReport, Total, Totals};

use super::chart::{Series, chart};
use super::table::{cells, table};
use super::{SUMMARY_HEADER, conditions, headline, markdown, served, summary_row, totals_gain, totals_title, verdict};
use super::{is_same_table, noise_warning, title};
use crate::text::{self, count, key, ratio, time};

type Time = fn(&Measurement) -> Option<f64>;

const RIVALS: [(&str, Time); 2] = [("default", |each| each.default_us), ("shipped", |each| each.shipped_us)];

pub fn page(report: &Report) -> String {
    let totals = report.totals();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "tiletune report" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "tiletune report" }
                @for proof in &report.proofs { (served::proof(proof)) }
                @if report.proofs.is_empty() && !report.races.is_empty() {
                    p.aside { "No server has been measured with these files; `tiletune prove` does that." }
                }
                @if !report.proofs.is_empty() { h2 { "The kernels" } }
                p.headline { (headline(report)) }
                @if let Some(warning) = noise_warning(report) { p { strong { (warning) } } }
                @for race in &report.races { p { (text::server::race(race)) "." } }
                (facts(conditions(report)))
                @if !report.tasks.is_empty() {
                    (summary(report))
                    p.aside {
                        "A gain is the other config's time over the tuned one's, by geometric mean over batch sizes. These "
                        "are the times of kernels; a server gains in proportion to the time that it spends in them."
                    }
                }
                @for note in &report.plan.notes { p.aside { (note) } }
                @if !totals.is_empty() { h2 { "The whole model, on one rank" } }
                @for totals in totals.iter().rev() { (whole_model(totals)) }
                @if !report.tasks.is_empty() { h2 { "Each shape" } }
                @for (index, task) in report.tasks.iter().enumerate() {
                    @if section_of(report, task) == index {
                        section id={ "shape-" (index) } { h3 { (title(report, task)) } (shape(task)) }
                    }
                }
                h2 { "For a pull request" }
                pre { (markdown(report)) }
            }
        }
    };
    page.into_string()
}

fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, String)>) -> Markup {
    html! { dl { @for (title, value) in facts { dt { (title) } dd { (value) } } } }
}

/// Models that share a table share its section.
fn section_of(report: &Report, task: &TaskReport) -> usize {
    report.tasks.iter().take_while(|other| !is_same_table(other, task)).count()
}

fn summary(report: &Report) -> Markup {
    let row = |task: &TaskReport| {
        let mut row = cells(summary_row(report, task));
        row[1] = html! { a href={ "#shape-" (section_of(report, task)) } { (row[1]) } };
        row
    };
    table("summary", &SUMMARY_HEADER, report.tasks.iter().map(row))
}

fn whole_model(totals: &Totals) -> Markup {
    let key = key(totals.families[0], totals.engine);
    let lines = |value: fn(&Total, f64) -> f64| {
        let series = |name, us: fn(&Total) -> f64| Series {
            name,
            points: totals.times.iter().map(|(&size, total)| (size, value(total, us(total)), 0.0)).collect(),
        };
        let shipped = totals.has_shipped().then(|| series("shipped", |total| total.shipped_us));
        let [default, tuned] = [series("default", |total| total.default_us), series("tuned", |total| total.tuned_us)];
        [Some(default), shipped, Some(tuned)].into_iter().flatten().collect()
    };
    html! {
        section {
            h3 { (totals_title(totals)) }
            p { strong { (totals_gain(totals)) "." } }
            div.charts {
                (chart([key, "time, ms"], lines(|_, us| us / 1e3)))
                (chart([key, "speed over the default's"], lines(|total, us| total.default_us / us)))
            }
        }
    }
}

fn shape(report: &TaskReport) -> Markup {
    let TaskReport { task, measurements, conditions, .. } = report;
    let key = key(task.family, task.engine);
    let series = |name, us: Time, spread: Time, relative: bool| {
        let point = |each: &Measurement| {
            let (us, spread) = (us(each)?, spread(each).unwrap_or(0.0));
            let value = if relative { each.default_us? / us } else { us };
            Some((each.batch_size, value, value * spread / us))
        };
        Series { name, points: measurements.iter().filter_map(point).collect() }
    };
    let lines = |relative: bool| {
        let floor = (!relative).then(|| series("floor", |each| each.floor_us, |_| None, false));
        let rivals = RIVALS.map(|(name, us)| series(name, us, |_| None, relative));
        let tuned = series("tuned", |each| Some(each.time_us), |each| Some(each.spread_us), relative);
        // The race had the quantiser on both sides, so its ratio is what carries over to this chart.
        let to_beat =
            series("to-beat", |each| Some(each.time_us * each.rival_us? / each.raced_us?), |_| None, relative);
        floor.into_iter().chain(rivals).chain([to_beat, tuned]).collect()
    };
    let known =
        conditions.iter().filter(|(name, fact)| !fact.is_empty() && !["family", "engine"].contains(&name.as_str()));
    let about = [("file", task.file.display().to_string())]
        .into_iter()
        .chain(known.map(|(name, fact)| (&**name, fact.clone())));
    html! {
        p {
            @for (name, us) in RIVALS {
                @if let Some(gain) = report.gain_over(us) { strong { (ratio(Some(gain))) } " the " (name) " config's speed; " }
            }
            "tuning " (verdict(report)) "."
            @if let Some((kernel, gain)) = text::run::over_rival(report) {
                " The time to beat is that of " (kernel) ", and the tuned kernel has " strong { (ratio(Some(gain))) } " its speed."
            }
        }
        div.charts { (chart([key, "time, µs"], lines(false))) (chart([key, "speed over the default's"], lines(true))) }
        p.aside {
            "Bars on the tuned line show the spread of its samples. "
            @if measurements.iter().any(|each| each.floor_us.is_some()) {
                "The floor is the least time that the GPU's peak memory and arithmetic rates allow."
            } @else if tiletune::definition(task.family).on_processor() {
                "There is no floor, as a processor does not state its peak rates."
            }
        }
        (rejected(report))
        details { summary { "Times and configs" } (times(key, measurements)) }
        details { summary { "File and conditions" } (facts(about)) }
    }
}

fn times(key: &str, measurements: &[Measurement]) -> Markup {
    let header =
        [key, "default µs", "shipped µs", "tuned µs", "spread", "to beat / raced µs", "floor µs", "error", "config"];
    let row = |each: &Measurement| {
        let [default, shipped, tuned, floor] =
            [each.default_us, each.shipped_us, Some(each.time_us), each.floor_us].map(|us| us.map_or("-".into(), time));
        let (spread, error) = (format!("{:.1}%", 100.0 * each.spread_us / each.time_us), format!("{:.4}", each.error));
        let raced = each
            .rival_us
            .zip(each.raced_us)
            .map_or("-".into(), |(rival, own)| format!("{} / {}", time(rival), time(own)));
        cells([
            each.batch_size.to_string(),
            default,
            shipped,
            tuned,
            spread,
            raced,
            floor,
            error,
            text::config(&each.config),
        ])
    };
    table("times", &header, measurements.iter().map(row))
}

fn rejected(TaskReport { configs, rejections, ruled_out, .. }: &TaskReport) -> Markup {
    let reasons = |noun, counts: &BTreeMap<String, usize>| {
        html! {
            @for (reason, &number) in counts { li { (count(number, noun)) ": " (reason) } }
        }
    };
    let [failed, untried] = [rejections, ruled_out].map(|counts| counts.values().sum());
    html! {
        details {
            summary { (count(*configs, "config")) " tried, " (count(failed, "trial")) " rejected, " (untried) " ruled out untried" }
            ul {
                (reasons("trial", rejections))
                (reasons("untried config", ruled_out))
                li { "Every other config that was tried gave right results, and lost on time." }
            }
        }
    }
}
