//! The page. It has no script and loads nothing, and all text is escaped as it goes in.

use std::collections::BTreeMap;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use tiletune::{Family, Measurement, Report, TaskReport, Total, Totals};

use super::chart::{Series, chart};
use super::{SUMMARY_HEADER, conditions, headline, markdown, summary_row, totals_gain, totals_title, verdict};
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
                p.headline { (headline(report)) }
                (facts(conditions(report)))
                (summary(report))
                p.aside {
                    "A gain is the other config's time over the tuned one's, by geometric mean over batch sizes. These are "
                    "the times of kernels; a server gains in proportion to the time that it spends in them."
                }
                @for note in &report.plan.notes { p.aside { (note) } }
                @if !totals.is_empty() { h2 { "The whole model, on one rank" } }
                @for totals in totals.iter().rev() { (whole_model(totals)) }
                h2 { "Each shape" }
                @for (index, task) in report.tasks.iter().enumerate() { section id={ "shape-" (index) } { (shape(task)) } }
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

fn table(class: &str, header: &[&str], rows: impl Iterator<Item = Vec<Markup>>) -> Markup {
    html! {
        div.scrolls {
            table class=(class) {
                thead { tr { @for name in header { th { (name) } } } }
                tbody { @for row in rows { tr { @for cell in row { td { (cell) } } } } }
            }
        }
    }
}

fn cells<const N: usize>(texts: [String; N]) -> Vec<Markup> {
    texts.iter().map(|text| html! { (text) }).collect()
}

fn summary(report: &Report) -> Markup {
    let row = |(index, task): (usize, &TaskReport)| {
        let mut row = cells(summary_row(task));
        row[1] = html! { a href={ "#shape-" (index) } { (row[1]) } };
        row
    };
    table("summary", &SUMMARY_HEADER, report.tasks.iter().enumerate().map(row))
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
        floor.into_iter().chain(rivals).chain([tuned]).collect()
    };
    let known =
        conditions.iter().filter(|(name, fact)| !fact.is_empty() && !["family", "engine"].contains(&name.as_str()));
    let about = [("file", task.file.display().to_string())]
        .into_iter()
        .chain(known.map(|(name, fact)| (&**name, fact.clone())));
    html! {
        h3 { (text::heading(task)) }
        p {
            @for (name, us) in RIVALS {
                @if let Some(gain) = report.gain_over(us) { strong { (ratio(Some(gain))) } " the " (name) " config's speed; " }
            }
            "tuning " (verdict(report)) "."
        }
        div.charts { (chart([key, "time, µs"], lines(false))) (chart([key, "speed over the default's"], lines(true))) }
        p.aside {
            "Bars on the tuned line show the spread of its samples. "
            @if measurements.iter().any(|each| each.floor_us.is_some()) {
                "The floor is the least time that the GPU's peak memory and arithmetic rates allow."
            } @else if task.family == Family::CpuMoe {
                "There is no floor, as a processor does not state its peak rates."
            }
        }
        (rejected(report))
        details { summary { "Times and configs" } (times(key, measurements)) }
        details { summary { "File and conditions" } (facts(about)) }
    }
}

fn times(key: &str, measurements: &[Measurement]) -> Markup {
    let header = [key, "default µs", "shipped µs", "tuned µs", "spread", "floor µs", "error", "config"];
    let row = |each: &Measurement| {
        let [default, shipped, tuned, floor] =
            [each.default_us, each.shipped_us, Some(each.time_us), each.floor_us].map(|us| us.map_or("-".into(), time));
        let (spread, error) = (format!("{:.1}%", 100.0 * each.spread_us / each.time_us), format!("{:.4}", each.error));
        cells([each.batch_size.to_string(), default, shipped, tuned, spread, floor, error, text::config(&each.config)])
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
