//! Line charts over batch sizes, as inline SVG.

use maud::{Markup, html};

use crate::text::list;

const SIZE: [f64; 2] = [520.0, 290.0];
/// Where the least and the greatest value lie, along each axis.
const ACROSS: [f64; 2] = [70.0, 500.0];
const UP: [f64; 2] = [244.0, 12.0];
/// The least room between two labels.
const LABEL_ROOM: [f64; 2] = [38.0, 26.0];

pub struct Series {
    /// Also its class in the style sheet.
    pub name: &'static str,
    /// A batch size, a value and its spread.
    pub points: Vec<(u32, f64, f64)>,
}

/// A logarithmic axis.
struct Axis {
    logs: [f64; 2],
    ends: [f64; 2],
}

impl Axis {
    /// It spans the values and a margin, and at least `least_factor`, so that noise does not look like a trend.
    fn new(values: impl Iterator<Item = f64>, least_factor: f64, ends: [f64; 2]) -> Self {
        let [low, high] =
            values.map(f64::ln).fold([f64::MAX, f64::MIN], |[low, high], log| [low.min(log), high.max(log)]);
        let half = 0.53 * (high - low).max(least_factor.ln());
        Self { logs: [low.midpoint(high) - half, low.midpoint(high) + half], ends }
    }

    fn at(&self, value: f64) -> f64 {
        let part = ((value.ln() - self.logs[0]) / (self.logs[1] - self.logs[0])).clamp(0.0, 1.0);
        (10.0 * (self.ends[0] + part * (self.ends[1] - self.ends[0]))).round() / 10.0
    }

    /// Those of the candidates that are on the axis and have room. Earlier ones come first.
    fn ticks(&self, candidates: impl Iterator<Item = f64>, room: f64) -> Vec<f64> {
        let mut ticks: Vec<f64> = Vec::new();
        for value in candidates.filter(|value| (self.logs[0]..self.logs[1]).contains(&value.ln())) {
            if ticks.iter().all(|&tick| (self.at(tick) - self.at(value)).abs() >= room) {
                ticks.push(value);
            }
        }
        ticks
    }
}

/// The roundest numbers first.
fn round_numbers() -> impl Iterator<Item = f64> {
    let hundredths =
        [100, 200, 500, 300, 150, 700, 400, 120, 250, 600, 800, 900, 110, 130, 140, 170, 350, 450, 105, 950];
    hundredths.into_iter().flat_map(|digits| (-4..7).filter_map(move |power| format!("{digits}e{power}").parse().ok()))
}

pub fn chart([across, up]: [&str; 2], mut series: Vec<Series>) -> Markup {
    series
        .iter_mut()
        .for_each(|line| line.points.retain(|&(size, value, _)| size > 0 && value > 0.0 && value.is_finite()));
    series.retain(|line| !line.points.is_empty());
    let points = || series.iter().flat_map(|line| &line.points);
    let x = Axis::new(points().map(|point| point.0.into()), 2.0, ACROSS);
    let y = Axis::new(points().map(|point| point.1), 1.3, UP);
    let mut sizes: Vec<u32> = points().map(|point| point.0).collect();
    sizes.sort_by_key(|size| (!size.is_power_of_two(), *size));
    html! {
        @if !series.is_empty() {
            figure {
                svg viewBox={ "0 0 " (SIZE[0]) " " (SIZE[1]) } role="img" aria-label={ (up) " against " (across) } {
                    @for tick in y.ticks(round_numbers(), LABEL_ROOM[1]) {
                        line.grid x1=(ACROSS[0]) x2=(ACROSS[1]) y1=(y.at(tick)) y2=(y.at(tick)) {}
                        text x=(ACROSS[0] - 8.0) y=(y.at(tick) + 4.0) text-anchor="end" { (tick) }
                    }
                    @for tick in x.ticks(sizes.into_iter().map(f64::from), LABEL_ROOM[0]) {
                        line.grid x1=(x.at(tick)) x2=(x.at(tick)) y1=(UP[0]) y2=(UP[1]) {}
                        text x=(x.at(tick)) y=(UP[0] + 18.0) text-anchor="middle" { (tick) }
                    }
                    text x=(ACROSS[0].midpoint(ACROSS[1])) y=(SIZE[1] - 6.0) text-anchor="middle" { (across) }
                    text transform={ "translate(13 " (UP[0].midpoint(UP[1])) ") rotate(-90)" } text-anchor="middle" { (up) }
                    @for line in &series { (plot(line, &x, &y)) }
                }
                figcaption { @for line in &series { span class=(line.name) { (line.name) } } }
            }
        }
    }
}

fn plot(Series { name, points }: &Series, x: &Axis, y: &Axis) -> Markup {
    let placed = points.iter().map(|&(size, value, _)| format!("{},{}", x.at(size.into()), y.at(value)));
    html! {
        g class=(name) {
            polyline points=(list(placed, " ")) {}
            @for &(size, value, spread) in points {
                @let across = x.at(size.into());
                @if spread > 0.0 {
                    @let [low, high] = [(value - spread).max(f64::MIN_POSITIVE), value + spread].map(|end| y.at(end));
                    path.spread d=(format!("M{across} {low}V{high}m-5 0h10M{across} {low}m-5 0h10")) {}
                }
                circle cx=(across) cy=(y.at(value)) r="2.5" { title { (format!("{name} at {size}: {value:.2}")) } }
            }
        }
    }
}
