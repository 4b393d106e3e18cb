//! One task's dealings with its journal and its file, over however many searches it takes.

use std::collections::BTreeMap;
use std::mem;

use tiletune_job::{Error, Measurement};
use tiletune_tune::{Fingerprint, Journal};

use crate::TaskFile;
use crate::store::{self, Decided, Decision};

/// A save costs as much as all that is saved so far, so one is due only when it adds one part in this many. The trials
/// of a result that waits are in the journal already.
const GROWTH: usize = 8;

pub struct Recorder<'a> {
    task_file: &'a TaskFile<'a>,
    fingerprint: &'a Fingerprint,
    pub journal: Journal,
    /// As the task began.
    decided: BTreeMap<u32, Decided>,
    /// What is not saved yet: the new results, and those that were settled.
    waiting: Option<(Decision, Vec<Measurement>)>,
    /// How many results the journal holds.
    saved: usize,
}

impl<'a> Recorder<'a> {
    pub fn open(task_file: &'a TaskFile<'a>, fingerprint: &'a Fingerprint) -> Result<Self, Error> {
        let journal = Journal::open(task_file.journal_path())?;
        let decided = store::decided(&journal, task_file.layout.section().as_ref())?;
        Ok(Self { task_file, fingerprint, journal, saved: decided.len(), decided, waiting: None })
    }

    /// The result of an earlier search like this one.
    pub fn settled(&self, batch_size: u32, effort: &str) -> Option<&Measurement> {
        let Decided { fingerprint, effort: own, measurement } = self.decided.get(&batch_size)?;
        let launches = self.task_file.launchable(&measurement.config) == measurement.config;
        (fingerprint == self.fingerprint && own == effort && launches).then_some(measurement)
    }

    /// Takes a search's decision, and the settled results that it did not seek again.
    pub fn enter(&mut self, mut decision: Decision, old: &[Measurement]) -> Result<(), Error> {
        if self.waiting.as_ref().is_some_and(|(waiting, _)| waiting.effort != decision.effort) {
            self.save()?;
        }
        let (new, ruled_out) = (mem::take(&mut decision.measurements), decision.ruled_out.take());
        let (waiting, settled) = self.waiting.get_or_insert((decision, Vec::new()));
        waiting.measurements.extend(new);
        waiting.ruled_out = ruled_out.or(waiting.ruled_out.take());
        settled.extend_from_slice(old);
        if GROWTH * waiting.measurements.len() > self.saved { self.save() } else { Ok(()) }
    }

    /// Writes whatever waits.
    pub fn save(&mut self) -> Result<(), Error> {
        let Some((decision, old)) = self.waiting.take() else { return Ok(()) };
        self.saved += decision.measurements.len();
        self.task_file.save(&self.journal, self.fingerprint, decision, &old)
    }
}
