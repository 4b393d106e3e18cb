//! Small line charts of regret against configs tried, both on logarithmic axes.

pub const BUDGETS: [usize; 8] = [8, 16, 24, 32, 48, 64, 96, 128];
/// Labels, and colours that stay apart for colour-blind readers.
const CURVES: [(&str, &str); 3] =
    [("tiletune", "#0072b2"), ("tiletune with no cost model", "#009e73"), ("random search", "#d55e00")];
/// Regrets below the first tick are drawn on it.
const TICKS: [(f64, &str); 4] = [(1.001, "≤1.001"), (1.01, "1.01"), (1.1, "1.1"), (2.0, "2")];
const COLUMNS: usize = 3;
/// The size of a panel, and of the chart inside it.
const PANEL: (usize, usize) = (300, 205);
const CHART: (f64, f64) = (230.0, 140.0);
const HEADER: usize = 75;

pub struct Panel {
    pub title: &'static str,
    /// The regret at each budget, for each of `CURVES`.
    pub curves: [[f64; BUDGETS.len()]; CURVES.len()],
}

fn x(budget: usize) -> f64 {
    let [first, .., last] = BUDGETS;
    CHART.0 * (budget as f64 / first as f64).ln() / (last as f64 / first as f64).ln()
}

fn y(regret: f64) -> f64 {
    let [low, .., high] = TICKS.map(|(tick, _)| tick - 1.0);
    CHART.1 * (1.0 - ((regret - 1.0).clamp(low, high) / low).ln() / (high / low).ln())
}

fn text(x: f64, y: f64, attributes: &str, text: &str) -> String {
    format!("<text x='{x:.0}' y='{y:.0}' {attributes}>{text}</text>\n")
}

fn line(points: impl IntoIterator<Item = (f64, f64)>, colour: &str, width: u32) -> String {
    let points: Vec<String> = points.into_iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
    format!("<polyline points='{}' fill='none' stroke='{colour}' stroke-width='{width}'/>\n", points.join(" "))
}

pub fn svg(panels: &[Panel]) -> String {
    let (width, height) = (COLUMNS * PANEL.0 + 10, HEADER + panels.len().div_ceil(COLUMNS) * PANEL.1);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' viewBox='0 0 {width} {height}' \
         font-family='sans-serif' font-size='11' fill='#333'>\n<rect width='{width}' height='{height}' fill='#fff'/>\n"
    );
    let heading = "Time of the chosen config over the best, against configs tried (median of 20 seeds)";
    svg += &text(12.0, 24.0, "font-size='15'", heading);
    for (index, (label, colour)) in CURVES.into_iter().enumerate() {
        let left = 55.0 + (index * PANEL.0) as f64;
        svg += &line([(left, 48.0), (left + 24.0, 48.0)], colour, 3);
        svg += &text(left + 30.0, 52.0, "font-size='13'", label);
    }
    for (index, panel) in panels.iter().enumerate() {
        let (left, top) = (55 + index % COLUMNS * PANEL.0, HEADER + 20 + index / COLUMNS * PANEL.1);
        svg += &format!("<g transform='translate({left} {top})'>\n{}</g>\n", chart(panel));
    }
    svg + "</svg>\n"
}

fn chart(panel: &Panel) -> String {
    let mut svg = text(0.0, -9.0, "", panel.title);
    for (tick, label) in TICKS {
        svg += &line([(0.0, y(tick)), (CHART.0, y(tick))], "#ddd", 1);
        svg += &text(-6.0, y(tick) + 4.0, "text-anchor='end'", label);
    }
    for budget in BUDGETS.into_iter().filter(|budget| budget.is_power_of_two()) {
        svg += &line([(x(budget), 0.0), (x(budget), CHART.1)], "#ddd", 1);
        svg += &text(x(budget), CHART.1 + 16.0, "text-anchor='middle'", &budget.to_string());
    }
    for (curve, (_, colour)) in panel.curves.iter().zip(CURVES).rev() {
        svg += &line(BUDGETS.map(x).into_iter().zip(curve.map(y)), colour, 2);
    }
    svg
}
