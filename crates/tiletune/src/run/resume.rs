//! Keeps failures that may pass from becoming the journal's verdict on a config.
//!
//! Such a trial is recorded under a fingerprint of its own, from which nothing is ever resumed.

use std::collections::{BTreeMap, HashSet};

use tiletune_gpu_bench::Blame;
use tiletune_space::{Point, Space};
use tiletune_tune::{BuildFacts, Effort, Error, Evaluator, Fingerprint, Journal, Outcome, Request};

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
        evaluator: &'a mut dyn Evaluator,
        reuse: bool,
    ) -> Self {
        let journaled: Box<dyn Evaluator> = match reuse {
            true => Box::new(journal.resume(fingerprint, space, Lasting(evaluator))),
            false => Box::new(journal.record(fingerprint, space, Lasting(evaluator))),
        };
        let aside = fingerprint.clone().with("verdicts", "passing");
        Self { journal, space, aside, journaled, losses: Losses::default() }
    }
}

impl<C: Clone> Evaluator for Resumed<'_, C> {
    fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, Error> {
        let passing = match self.journaled.evaluate(request) {
            Err(Error::Evaluator(cause)) => cause.downcast::<Passing>().map_err(Error::Evaluator)?,
            lasting => return lasting,
        };
        for (point, outcome) in request.points.iter().zip(&passing.0) {
            if Blame::of(outcome) == Blame::Machine {
                self.losses.configs.insert(point.clone());
                self.losses.reason.get_or_insert_with(|| outcome.reason().unwrap_or_default().to_owned());
            }
            if request.effort == Effort::Final && Blame::of(outcome) != Blame::Config {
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
struct Passing(Vec<Outcome>);

impl Evaluator for Passing {
    fn evaluate(&mut self, _: &Request) -> Result<Vec<Outcome>, Error> {
        Ok(self.0.clone())
    }
}

/// Answers only with outcomes that are down to their configs.
struct Lasting<'a>(&'a mut dyn Evaluator);

impl Evaluator for Lasting<'_> {
    fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, Error> {
        let outcomes = self.0.evaluate(request)?;
        match outcomes.iter().all(|outcome| Blame::of(outcome) == Blame::Config) {
            true => Ok(outcomes),
            false => Err(Error::evaluator(Passing(outcomes))),
        }
    }

    fn prepare(&mut self, upcoming: &Request) {
        self.0.prepare(upcoming);
    }

    fn build_facts(&self, point: &Point) -> Option<BuildFacts> {
        self.0.build_facts(point)
    }
}
