//! Keeps failures that may pass from becoming the journal's verdict on a config.
//!
//! Such a trial is recorded under a fingerprint of its own, from which nothing is ever resumed.

use std::collections::{BTreeMap, HashSet};

use tiletune_gpu_bench::{Bench, Blame, Kernel};
use tiletune_space::{Point, Space};
use tiletune_tune::{BuildFacts, Effort, Error, Evaluator, Fingerprint, Journal, Outcome, Request};

/// An evaluator that can tell a config's own failures from the machine's.
pub trait Blames: Evaluator {
    /// What a point's outcome in the last request is down to.
    fn blame(&self, _point: &Point) -> Blame {
        Blame::Config
    }
}

impl<K: Kernel> Blames for Bench<'_, K> {
    fn blame(&self, point: &Point) -> Blame {
        Bench::blame(self, point)
    }
}

/// What the machine's failures have cost one search.
#[derive(Default)]
pub struct Losses {
    /// The configs that met one.
    pub configs: HashSet<Point>,
    /// The first one's reason.
    pub reason: Option<String>,
    /// By batch size, the configs that could not take part in the final.
    pub finalists: BTreeMap<u32, HashSet<Point>>,
}

/// An evaluator behind a journal.
pub struct Resumed<'a, C> {
    journal: &'a Journal,
    space: &'a Space<C>,
    aside: Fingerprint,
    journaled: Box<dyn Evaluator + 'a>,
    pub losses: Losses,
}

impl<'a, C: Clone> Resumed<'a, C> {
    /// Unless `reuse` is set, everything is measured again.
    pub fn new(
        journal: &'a Journal,
        fingerprint: &Fingerprint,
        space: &'a Space<C>,
        evaluator: &'a mut dyn Blames,
        reuse: bool,
    ) -> Self {
        let journaled: Box<dyn Evaluator> = match reuse {
            true => Box::new(journal.resume(fingerprint, space, LastingOnly(evaluator))),
            false => Box::new(journal.record(fingerprint, space, LastingOnly(evaluator))),
        };
        let aside = fingerprint.clone().with("verdicts", "passing");
        Self { journal, space, aside, journaled, losses: Losses::default() }
    }
}

impl<C: Clone> Evaluator for Resumed<'_, C> {
    fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, Error> {
        let passing = match self.journaled.evaluate(request) {
            Err(Error::Evaluator(cause)) => cause.downcast::<TransientFailure>().map_err(Error::Evaluator)?,
            lasting => return lasting,
        };
        for ((point, outcome), &blame) in request.points.iter().zip(&passing.0).zip(&passing.1) {
            if blame == Blame::Machine {
                self.losses.configs.insert(point.clone());
                self.losses.reason.get_or_insert_with(|| outcome.reason().unwrap_or_default().to_owned());
            }
            if request.effort == Effort::Final && blame != Blame::Config {
                self.losses.finalists.entry(request.batch_size).or_default().insert(point.clone());
            }
        }
        self.journal.record(&self.aside, self.space, passing).evaluate(request)
    }

    fn prepare(&mut self, upcoming: &Request) {
        self.journaled.prepare(upcoming);
    }

    fn build_facts(&self, point: &Point) -> Option<BuildFacts> {
        self.journaled.build_facts(point)
    }
}

/// Outcomes on their way past the journal, which records no error.
#[derive(Debug, thiserror::Error)]
#[error("a failure that may pass")]
struct TransientFailure(Vec<Outcome>, Vec<Blame>);

impl Evaluator for TransientFailure {
    fn evaluate(&mut self, _: &Request) -> Result<Vec<Outcome>, Error> {
        Ok(self.0.clone())
    }
}

/// Answers only with outcomes that are down to their configs.
struct LastingOnly<'a>(&'a mut dyn Blames);

impl Evaluator for LastingOnly<'_> {
    fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, Error> {
        let outcomes = self.0.evaluate(request)?;
        let blames: Vec<_> = request.points.iter().map(|point| self.0.blame(point)).collect();
        match blames.iter().all(|&blame| blame == Blame::Config) {
            true => Ok(outcomes),
            false => Err(Error::evaluator(TransientFailure(outcomes, blames))),
        }
    }

    fn prepare(&mut self, upcoming: &Request) {
        self.0.prepare(upcoming);
    }

    fn build_facts(&self, point: &Point) -> Option<BuildFacts> {
        self.0.build_facts(point)
    }
}
