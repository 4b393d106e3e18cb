//! The evaluator that answers from a journal and records in it.

use std::collections::{HashMap, HashSet};

use tiletune_space::Point;

use super::Journal;
use super::record::{Answer, Context, Record};
use crate::evaluator::evaluate_checked;
use crate::{BuildFacts, Effort, Error, Evaluator, Outcome, Request};

/// A request without its bar, which does not change what is measured.
type Question = (u32, Effort, Vec<Point>);

fn question(request: &Request) -> Question {
    (request.batch_size, request.effort, request.points.clone())
}

pub(super) struct Journaled<E> {
    journal: Journal,
    context: Context,
    inner: E,
    /// How many of the journal's records may answer.
    known: usize,
    /// The batch sizes whose answers have been fetched. A search pays for no others.
    recalled: HashSet<u32>,
    /// The newest recorded answer to the first, second, ... asking of each question.
    recorded: HashMap<(Question, u32), Vec<Outcome>>,
    asked: HashMap<Question, u32>,
    builds: HashMap<Point, BuildFacts>,
}

impl<E> Journaled<E> {
    pub fn new(journal: Journal, context: Context, inner: E) -> Self {
        let (recalled, recorded, asked, builds) = Default::default();
        Self { journal, context, inner, known: 0, recalled, recorded, asked, builds }
    }

    pub fn resuming(mut self) -> Self {
        let mut file = self.journal.file();
        // Whatever stops this also stops the first append, which can report it.
        let _ = file.refresh();
        self.known = file.count();
        self.builds
            .extend(file.built(&self.context.id).filter_map(|answer| answer.points.first().cloned().zip(answer.build)));
        drop(file);
        self
    }

    fn next_asking(&mut self, request: &Request) -> (Question, u32) {
        if self.recalled.insert(request.batch_size) {
            for answer in self.journal.file().answers(&self.context.id, request.batch_size, self.known) {
                let question = (answer.batch_size, answer.effort, answer.points.clone());
                self.recorded.insert((question, answer.repeat), answer.outcomes.clone());
            }
        }
        let question = question(request);
        let repeat = self.asked.get(&question).copied().unwrap_or_default();
        (question, repeat)
    }
}

impl<E: Evaluator> Journaled<E> {
    fn measure(&mut self, request: &Request, repeat: u32) -> Result<Vec<Outcome>, Error> {
        let outcomes = evaluate_checked(&mut self.inner, request)?;
        let build = request.points.first().and_then(|point| {
            let facts = self.inner.build_facts(point).filter(|facts| facts.compile_s.is_finite())?;
            (self.builds.insert(point.clone(), facts) != Some(facts)).then_some(facts)
        });
        let answer = Answer {
            context: self.context.id.clone(),
            batch_size: request.batch_size,
            effort: request.effort,
            points: request.points.clone(),
            repeat,
            outcomes: outcomes.clone(),
            build,
        };
        self.journal.file().append(|file| {
            let context = (!file.has_context(&self.context.id)).then(|| Record::Context(self.context.clone()));
            context.into_iter().chain([Record::Trials(answer)]).collect()
        })?;
        Ok(outcomes)
    }
}

impl<E: Evaluator> Evaluator for Journaled<E> {
    fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, Error> {
        let asking = self.next_asking(request);
        let outcomes = match self.recorded.remove(&asking) {
            Some(outcomes) => outcomes,
            None => self.measure(request, asking.1)?,
        };
        self.asked.insert(asking.0, asking.1 + 1);
        Ok(outcomes)
    }

    fn prepare(&mut self, upcoming: &Request) {
        let asking = self.next_asking(upcoming);
        if !self.recorded.contains_key(&asking) {
            self.inner.prepare(upcoming);
        }
    }

    fn build_facts(&self, point: &Point) -> Option<BuildFacts> {
        self.inner.build_facts(point).or_else(|| self.builds.get(point).copied())
    }
}
