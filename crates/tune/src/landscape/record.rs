//! Recording a landscape with an exhaustive search.

use std::collections::{BTreeSet, HashMap};

use tiletune_space::{Point, Space};

use super::{Landscape, Row, status};
use crate::evaluator::evaluate_checked;
use crate::{Effort, Error, Evaluator, Outcome, Problem, Progress, Request, Settings, Summary, search};

impl Landscape {
    /// Runs an exhaustive [`search()`], whatever `settings` say, and gives what it measured as a landscape too.
    ///
    /// The rows are the grid, the defaults and the incumbents. The final times are those of each batch size's
    /// interleaved comparison of its 32 quickest configs and its default.
    ///
    /// # Errors
    /// Those of [`search()`].
    pub fn record<C: Clone>(
        space: &Space<C>,
        problems: &[Problem],
        settings: &Settings,
        evaluator: &mut dyn Evaluator,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<(Self, Summary), Error> {
        let mut batch_sizes: Vec<u32> = problems.iter().map(|problem| problem.batch_size).collect();
        batch_sizes.sort_unstable();
        let mut recorder = Recorder { inner: evaluator, batch_sizes: &batch_sizes, rows: HashMap::new() };
        let settings = Settings { exhaustive: true, ..settings.clone() };
        let summary = search(space, problems, &settings, &mut recorder, progress)?;

        let baselines = problems.iter().flat_map(|problem| [problem.default.clone(), problem.incumbent.clone()]);
        let points: BTreeSet<Point> = space.points().chain(baselines).collect();
        let rows = points.into_iter().map(|point| {
            let mut row = recorder.rows.remove(&point).unwrap_or_else(|| {
                empty_row(
                    &point,
                    format!("{}{}", status::SKIPPED, why_skipped(space, &point, &batch_sizes)),
                    &batch_sizes,
                )
            });
            row.default_for.extend(problems.iter().filter(|p| p.default == point).map(|p| p.batch_size));
            row.default_for.sort_unstable();
            row
        });
        let rows = rows.collect();
        Ok((Self { columns: space.names().map(str::to_owned).collect(), batch_sizes, rows }, summary))
    }
}

fn empty_row(point: &Point, status: String, batch_sizes: &[u32]) -> Row {
    let times = vec![None; batch_sizes.len()];
    Row {
        config: point.0.clone(),
        status,
        build: None,
        default_for: Vec::new(),
        quick_us: times.clone(),
        final_us: times,
    }
}

fn why_skipped<C: Clone>(space: &Space<C>, point: &Point, batch_sizes: &[u32]) -> &'static str {
    if batch_sizes.iter().any(|&batch_size| space.admit(point, batch_size).is_ok()) {
        return "time_limit";
    }
    let rejection = batch_sizes.first().and_then(|&batch_size| space.admit(point, batch_size).err());
    let reason = rejection.map(|rejection| rejection.to_string()).unwrap_or_default();
    ["shared", "registers"].into_iter().find(|word| reason.contains(word)).unwrap_or("constraint")
}

fn status_of(outcome: &Outcome) -> &'static str {
    match outcome {
        Outcome::Timed(_) => status::OK,
        Outcome::Rejected(reason) if reason.contains("shared") => status::TOO_MUCH_SHARED,
        Outcome::Rejected(_) => status::REJECTED,
        Outcome::BuildFailed(_) => status::COMPILE_ERROR,
        Outcome::Wrong(_) => status::WRONG,
        Outcome::Crashed(_) => status::CRASHED,
        Outcome::TimedOut(_) => status::TIMED_OUT,
    }
}

/// Passes requests on, and keeps the answers as rows.
struct Recorder<'a> {
    inner: &'a mut dyn Evaluator,
    batch_sizes: &'a [u32],
    rows: HashMap<Point, Row>,
}

impl Evaluator for Recorder<'_> {
    fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, Error> {
        let outcomes = evaluate_checked(self.inner, request)?;
        let lane = self.batch_sizes.partition_point(|&batch_size| batch_size < request.batch_size);
        for (point, outcome) in request.points.iter().zip(&outcomes) {
            let new_row = || empty_row(point, status_of(outcome).to_owned(), self.batch_sizes);
            let row = self.rows.entry(point.clone()).or_insert_with(new_row);
            // A config that ran anywhere is `ok`, unless it was wrong anywhere.
            if matches!(outcome, Outcome::Timed(_) | Outcome::Wrong(_)) && row.status != status::WRONG {
                status_of(outcome).clone_into(&mut row.status);
            }
            let us = outcome.timing().map(|timing| five_digits(timing.median_us));
            match request.effort {
                Effort::Screen => {
                    row.quick_us[lane] = us.map(|us| row.quick_us[lane].map_or(us, |earlier| earlier.min(us)));
                    row.build = self.inner.build_facts(point).or(row.build);
                }
                Effort::Compare => row.final_us[lane] = us,
                // Under a time limit, a config may have no other reading.
                Effort::Final => row.quick_us[lane] = row.quick_us[lane].or(us),
            }
        }
        Ok(outcomes)
    }

    fn prepare(&mut self, upcoming: &Request) {
        self.inner.prepare(upcoming);
    }
}

/// No timer is better than five significant digits.
fn five_digits(us: f64) -> f64 {
    format!("{us:.4e}").parse().unwrap_or(us)
}
