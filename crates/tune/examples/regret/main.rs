//! Replays the search on the recorded landscapes, prints the tables of measurements/search.md and draws the plot.
//!
//! ```text
//! cargo run --release -p tiletune-tune --example regret -- docs/regret.svg
//! ```

mod plot;
#[allow(dead_code)]
#[path = "../../tests/tune/recorded.rs"]
mod recorded;

use std::collections::HashSet;
use std::ops::Range;

use plot::{BUDGETS, Panel};
use recorded::{NAMES, distorted, landscape, replays, rows, space, without_cost_model};
use tiletune_space::Rejection;
use tiletune_tune::{Replay, Settings};

/// Other seeds than the tests'.
const SEEDS: Range<u64> = 1000..1020;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let svg_path = std::env::args().nth(1).ok_or("name the SVG file to write")?;
    let mean = |runs: &[Replay]| median(runs, |run| run.mean_regret);
    let worst = |runs: &[Replay]| median(runs, |run| run.worst_regret);
    let (mut panels, mut quality, mut robustness) = (Vec::new(), String::new(), String::new());
    for name in NAMES {
        let exact = space(name);
        let guided = BUDGETS.map(|budget| replays(name, budget, SEEDS, |_| exact.clone()));
        let unguided = BUDGETS.map(|budget| mean(&replays(name, budget, SEEDS, |_| without_cost_model(&exact))));
        let random = BUDGETS.map(|budget| mean(&random_search(name, budget)));
        let [off, far_off] = [1.3, 2.0].map(|factor| mean(&replays(name, 64, SEEDS, |s| distorted(&exact, factor, s))));

        let at = |budget| BUDGETS.partition_point(|&other| other < budget);
        let cells =
            [32, 64, 96, 128].map(|budget| &guided[at(budget)]).map(|r| format!("{:.3} ({:.3})", mean(r), worst(r)));
        let within = guided[at(128)].iter().filter(|run| run.mean_regret <= 1.01).count();
        quality += &format!("| `{name}` | {} | {within} |\n", cells.join(" | "));
        let cells = [mean(&guided[at(64)]), off, far_off, unguided[at(64)], random[at(64)]].map(|x| format!("{x:.3}"));
        robustness += &format!("| `{name}` | {} |\n", cells.join(" | "));
        panels.push(Panel { title: name, curves: [guided.map(|runs| mean(&runs)), unguided, random] });
    }
    println!(
        "| Landscape | 32 configs | 64 | 96 | 128 | Runs of 128 within 1.01 |\n|---|---|---|---|---|---|\n{quality}"
    );
    println!("| Landscape | Cost model | Off by up to 1.3x | Off by up to 2x | None | Random search |");
    println!("|---|---|---|---|---|---|\n{robustness}");
    Ok(std::fs::write(svg_path, plot::svg(&panels))?)
}

/// Tries `budget` random configs at every batch size, with the same comparison and final as the search.
fn random_search(name: &'static str, budget: usize) -> Vec<Replay> {
    let (landscape, space) = (landscape(name), space(name));
    let points: Vec<_> = rows(name).into_iter().map(|(point, _)| point).collect();
    let mut settings = Settings::default();
    settings.exhaustive = true;
    let replay = |seed| {
        let drawn: HashSet<_> =
            fastrand::Rng::with_seed(seed).choose_multiple(points.clone(), budget).into_iter().collect();
        let whole = space.clone();
        let part =
            space.clone().require(move |c, _| drawn.get(&whole.point(c)).map(drop).ok_or(Rejection::new("not drawn")));
        landscape.replay(&part, &settings).unwrap()
    };
    SEEDS.map(replay).collect()
}

/// The median of a figure over replays; the higher one of an even number.
fn median(replays: &[Replay], figure: impl Fn(&Replay) -> f64) -> f64 {
    let mut figures: Vec<f64> = replays.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}
