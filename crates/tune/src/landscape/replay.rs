//! Running the search on a landscape in place of a device.

use std::collections::{BTreeMap, HashSet};

use tiletune_space::{Point, Space};

use super::{Landscape, Row, cell, status};
use crate::search::search_among;
use crate::{Effort, Error, Evaluator, Outcome, Problem, Request, Settings};

/// What a search chose on a landscape, and how far that is from the best.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Replay {
    /// The number of configs whose results the search read. It never exceeds the budget.
    pub evaluated: usize,
    /// One for each batch size at which a tried config ran, ascending.
    pub choices: Vec<ReplayChoice>,
    /// The other batch sizes, each with the reason.
    pub failed: Vec<(u32, String)>,
    /// The geometric mean of the choices' regrets.
    pub mean_regret: f64,
    /// The greatest of them.
    pub worst_regret: f64,
}

/// The config that a replayed search chose at one batch size.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ReplayChoice {
    /// The batch size.
    pub batch_size: u32,
    /// The config, by the file's column names and in their order.
    pub config: Vec<(String, u32)>,
    /// Its final time in microseconds, or its quick one if it has none.
    pub time_us: f64,
    /// That time over the least final time of any config, or over the least quick time if the file has no final ones.
    pub regret: f64,
}

impl Landscape {
    /// Runs [`search`](crate::search()) over this landscape's configs, with the constraints and cost model of `space`.
    ///
    /// Columns are matched with axes by name, and an axis with no column keeps the base config's value. The space's own
    /// grid plays no part. A screen reads `quick_M`; any other request reads `final_M`, else `quick_M`. Skipped configs
    /// are never tried.
    ///
    /// # Errors
    /// If a column that varies is no axis of the space, or nothing that the search tried ran at any batch size.
    pub fn replay<C: Clone>(&self, space: &Space<C>, settings: &Settings) -> Result<Replay, Error> {
        let mut player = Player { batch_sizes: &self.batch_sizes, rows: self.rows_by_point(space)? };
        let points: Vec<Point> = player.rows.keys().cloned().collect();
        let problems = player.problems(if settings.exhaustive { usize::MAX } else { settings.budget });
        let space = space.clone().spanning(&points);
        let summary = search_among(&space, Some(&points), &problems, settings, &mut player, &mut |_| ())?;

        let choices: Vec<ReplayChoice> = (summary.choices.iter())
            .map(|choice| ReplayChoice {
                batch_size: choice.batch_size,
                config: self.columns.iter().cloned().zip(player.rows[&choice.point].config.iter().copied()).collect(),
                time_us: choice.timing.median_us,
                regret: choice.timing.median_us / self.best_us(player.lane(choice.batch_size)),
            })
            .collect();
        if let ([], [(_, reason), ..]) = (&choices[..], &summary.failed[..]) {
            return Err(Error::Invalid(format!("with a budget of {}, {reason}", settings.budget)));
        }
        let regrets = || choices.iter().map(|choice| choice.regret);
        let mean_regret = (regrets().map(f64::ln).sum::<f64>() / choices.len() as f64).exp();
        let worst_regret = regrets().fold(0.0, f64::max);
        Ok(Replay { evaluated: summary.evaluated, choices, failed: summary.failed, mean_regret, worst_regret })
    }

    /// The rows that were not skipped.
    fn rows_by_point<C: Clone>(&self, space: &Space<C>) -> Result<BTreeMap<Point, &Row>, Error> {
        let mut axes = Vec::new();
        for (index, column) in self.columns.iter().enumerate() {
            let axis = space.names().position(|name| cell::keyword(name) == cell::keyword(column));
            if axis.is_none() && self.rows.iter().any(|row| row.config[index] != self.rows[0].config[index]) {
                let names = space.names().collect::<Vec<_>>().join(", ");
                return Err(Error::Invalid(format!("the column {column:?} is none of the space's axes ({names})")));
            }
            axes.push(axis);
        }
        let base = space.point(space.base());
        let rows = self.rows.iter().filter(|row| !row.status.starts_with(status::SKIPPED));
        let with_point = rows.map(|row| {
            let mut point = base.clone();
            for (axis, &value) in axes.iter().zip(&row.config) {
                axis.iter().for_each(|&axis| point.0[axis] = value);
            }
            (point, row)
        });
        Ok(with_point.collect())
    }

    fn best_us(&self, lane: usize) -> f64 {
        let rows = || self.rows.iter().filter(|row| row.status == status::OK);
        let least_final = rows().filter_map(|row| row.final_us[lane]).reduce(f64::min);
        least_final.unwrap_or_else(|| rows().filter_map(|row| row.quick_us[lane]).fold(f64::INFINITY, f64::min))
    }
}

/// Answers requests from the rows.
struct Player<'a> {
    batch_sizes: &'a [u32],
    rows: BTreeMap<Point, &'a Row>,
}

impl Player<'_> {
    fn lane(&self, batch_size: u32) -> usize {
        self.batch_sizes.partition_point(|&other| other < batch_size)
    }

    /// A search measures every default, so those beyond the budget are left out. A point that is not among the rows
    /// stands for no default.
    fn problems(&self, budget: usize) -> Vec<Problem> {
        let mut kept = HashSet::new();
        let problem = |&batch_size: &u32| {
            let default =
                self.rows.iter().find(|(_, row)| row.default_for.contains(&batch_size)).map(|(point, _)| point);
            let default = default.filter(|&point| kept.contains(point) || (kept.len() < budget && kept.insert(point)));
            Problem::new(batch_size, default.cloned().unwrap_or(Point(Vec::new())))
        };
        self.batch_sizes.iter().map(problem).collect()
    }
}

impl Evaluator for Player<'_> {
    fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, Error> {
        let lane = self.lane(request.batch_size);
        let outcome = |point: &Point| {
            let row = self.rows[point];
            let us = row.final_us[lane].filter(|_| request.effort != Effort::Screen).or(row.quick_us[lane]);
            let reason = || format!("recorded as {}", row.status);
            match (row.status.as_str(), us) {
                (status::OK, Some(us)) => Outcome::timed(us),
                (status::OK, None) => Outcome::Rejected("no time is recorded at this batch size".to_owned()),
                (status::COMPILE_ERROR, _) => Outcome::BuildFailed(reason()),
                (status::WRONG, _) => Outcome::Wrong(reason()),
                (status::CRASHED, _) => Outcome::Crashed(reason()),
                (status::TIMED_OUT, _) => Outcome::TimedOut(reason()),
                _ => Outcome::Rejected(reason()),
            }
        };
        Ok(request.points.iter().map(outcome).collect())
    }
}
