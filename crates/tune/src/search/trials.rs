//! The search's one way to the evaluator, and its record of what came back.

use std::collections::{BTreeMap, HashSet};

use super::pool::{Id, Pool};
use crate::evaluator::evaluate_checked;
use crate::{
    Choice, Effort, Error, Evaluator, Outcome, OutcomeKind, Phase, Problem, Progress, Request, Summary, Tally,
};

/// The screens of one batch size.
#[derive(Default)]
struct Board {
    /// The least reading of each config that ran, fastest first.
    ranking: Vec<(f64, Id)>,
    first_failure: Option<String>,
}

/// A lane is the index of a problem.
pub(super) struct Trials<'a> {
    pub problems: &'a [Problem],
    evaluator: &'a mut dyn Evaluator,
    progress: &'a mut dyn FnMut(Progress),
    boards: Vec<Board>,
    evaluated: HashSet<Id>,
    /// An engine uses an entry for batch sizes near its key too, so a config that was wrong once never challenges.
    wrong: HashSet<Id>,
    tallies: BTreeMap<(OutcomeKind, String), usize>,
}

impl<'a> Trials<'a> {
    pub fn new(
        problems: &'a [Problem],
        evaluator: &'a mut dyn Evaluator,
        progress: &'a mut dyn FnMut(Progress),
    ) -> Self {
        Self {
            problems,
            evaluator,
            progress,
            boards: problems.iter().map(|_| Board::default()).collect(),
            evaluated: HashSet::new(),
            wrong: HashSet::new(),
            tallies: BTreeMap::new(),
        }
    }

    fn request(&self, pool: &Pool, lane: usize, ids: &[Id], effort: Effort) -> Request {
        Request {
            batch_size: self.problems[lane].batch_size,
            points: ids.iter().map(|&id| pool.point(id).clone()).collect(),
            effort,
            bar_us: self.best_us(lane).filter(|_| effort == Effort::Screen),
        }
    }

    pub fn prepare(&mut self, pool: &Pool, lane: usize, ids: &[Id], effort: Effort) {
        if !ids.is_empty() {
            let request = self.request(pool, lane, ids, effort);
            self.evaluator.prepare(&request);
        }
    }

    /// Gives one outcome for each of `ids`.
    pub fn measure(&mut self, pool: &Pool, lane: usize, ids: &[Id], effort: Effort) -> Result<Vec<Outcome>, Error> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let request = self.request(pool, lane, ids, effort);
        let outcomes = evaluate_checked(self.evaluator, &request)?;
        for (&id, outcome) in ids.iter().zip(&outcomes) {
            self.evaluated.insert(id);
            *self.tallies.entry((outcome.kind(), outcome.reason().unwrap_or_default().to_owned())).or_default() += 1;
            if outcome.kind() == OutcomeKind::Wrong {
                self.wrong.insert(id);
                self.boards.iter_mut().for_each(|board| board.ranking.retain(|&(_, other)| other != id));
            }
            if let Some(reason) = outcome.reason() {
                self.boards[lane].first_failure.get_or_insert_with(|| format!("{}: {reason}", outcome.kind()));
            }
        }
        Ok(outcomes)
    }

    /// Enters a screened config in the lane's ranking, and gives its place there, from 0.
    pub fn rank(&mut self, lane: usize, id: Id, us: f64) -> usize {
        let ranking = &mut self.boards[lane].ranking;
        let place = ranking.partition_point(|&(other_us, _)| other_us <= us);
        if !self.wrong.contains(&id) {
            ranking.insert(place, (us, id));
        }
        place
    }

    pub fn ranking(&self, lane: usize) -> &[(f64, Id)] {
        &self.boards[lane].ranking
    }

    pub fn best_us(&self, lane: usize) -> Option<f64> {
        self.ranking(lane).first().map(|&(us, _)| us)
    }

    pub fn was_wrong(&self, id: Id) -> bool {
        self.wrong.contains(&id)
    }

    pub fn first_failure(&self, lane: usize) -> Option<&str> {
        self.boards[lane].first_failure.as_deref()
    }

    /// The lane's incumbent and default, each if the space admits it.
    pub fn baselines(&self, pool: &Pool, lane: usize) -> [Option<Id>; 2] {
        let problem = &self.problems[lane];
        [&problem.incumbent, &problem.default]
            .map(|point| pool.find(point).filter(|&id| pool.predict(id, problem.batch_size).is_ok()))
    }

    pub fn evaluated(&self) -> usize {
        self.evaluated.len()
    }

    /// Reports progress. Each of the `configs` to screen is a step, and so is each lane's comparison and final.
    pub fn report(&mut self, phase: Phase, done: usize, configs: usize) {
        (self.progress)(Progress { phase, done, total: configs + 2 * self.problems.len() });
    }

    pub fn into_summary(self, choices: Vec<Choice>, failed: Vec<(u32, String)>) -> Summary {
        let outcomes = self.tallies.into_iter().map(|((kind, reason), count)| Tally { kind, reason, count }).collect();
        Summary { choices, failed, evaluated: self.evaluated.len(), outcomes }
    }
}
