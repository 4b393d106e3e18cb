//! The journal: every trial and decision, appended to one file so that no run is lost.

mod evaluator;
mod file;
mod fingerprint;
mod record;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tiletune_space::{Point, Space};

use crate::{Effort, Error, Evaluator, Outcome};
use evaluator::Journaled;
use file::JournalFile;
pub use fingerprint::Fingerprint;
use record::{Context, Record};

/// An append-only file of JSON lines that holds trials and the caller's notes.
///
/// Threads and processes may share one file, and a clone shares the handle. A line cut short by a kill or a full disk
/// is dropped, and everything before it kept.
///
/// ```
/// use tiletune_space::Space;
/// use tiletune_tune::{Fingerprint, Journal, Outcome, Problem, Settings, from_fn, search};
///
/// # let folder = tempfile::tempdir()?;
/// let space = Space::new(1).axis("unroll", [1, 2, 4, 8], |unroll| unroll);
/// let problems = [Problem::new(1, space.point(&1))];
/// let journal = Journal::open(folder.path().join("journal.jsonl"))?;
/// let fingerprint = Fingerprint::new().with("kernel", "sum v1");
///
/// let kernel = from_fn(&space, |&unroll, _| Outcome::timed(16.0 / f64::from(unroll)));
/// let mut evaluator = journal.resume(&fingerprint, &space, kernel);
/// let first = search(&space, &problems, &Settings::default(), &mut evaluator, &mut |_| ())?;
///
/// let kernel = from_fn(&space, |_, _| unreachable!("the journal has every answer"));
/// let mut evaluator = journal.resume(&fingerprint, &space, kernel);
/// assert_eq!(search(&space, &problems, &Settings::default(), &mut evaluator, &mut |_| ())?, first);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Journal {
    file: Arc<Mutex<JournalFile>>,
}

/// One config measured at one batch size, as a journal recorded it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Trial {
    /// What was measured, and where.
    pub fingerprint: Arc<Fingerprint>,
    /// The names of the point's values.
    pub axes: Arc<[String]>,
    /// The batch size.
    pub batch_size: u32,
    /// The config.
    pub point: Point,
    /// How carefully it was measured.
    pub effort: Effort,
    /// What came of it.
    pub outcome: Outcome,
}

impl Journal {
    /// Opens the journal at `path` to read and append, and creates it and its folder if need be.
    ///
    /// # Errors
    /// If the file cannot be opened, is not a journal, or comes from a newer release. It is then left as it is.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        JournalFile::open(path.as_ref()).map(Self::from_file)
    }

    /// Opens the journal at `path` only to read it. One that does not exist is empty, and is not created.
    ///
    /// # Errors
    /// Those of [`open`](Self::open).
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        JournalFile::read(path.as_ref()).map(Self::from_file)
    }

    fn from_file(file: JournalFile) -> Self {
        Self { file: Arc::new(Mutex::new(file)) }
    }

    fn file(&self) -> MutexGuard<'_, JournalFile> {
        // The state changes a whole line at a time, so it is sound after a panic elsewhere.
        self.file.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Wraps `evaluator` for one search: requests that the journal holds for this fingerprint and these axes are
    /// answered from it, and the others are measured and recorded. Interleaved points are reused only all together.
    pub fn resume<C: Clone, E: Evaluator>(
        &self,
        fingerprint: &Fingerprint,
        space: &Space<C>,
        evaluator: E,
    ) -> impl Evaluator + use<C, E> {
        Journaled::new(self.clone(), Context::new(fingerprint, space.names()), evaluator).resuming()
    }

    /// Wraps `evaluator` so that every request is measured afresh and recorded. A later [`resume`](Self::resume)
    /// prefers these answers to older ones.
    pub fn record<C: Clone, E: Evaluator>(
        &self,
        fingerprint: &Fingerprint,
        space: &Space<C>,
        evaluator: E,
    ) -> impl Evaluator + use<C, E> {
        Journaled::new(self.clone(), Context::new(fingerprint, space.names()), evaluator)
    }

    /// Appends a record of the caller's, and waits until it and all before it are on disk.
    ///
    /// # Errors
    /// If the note is not JSON or cannot be written.
    pub fn note(&self, fingerprint: &Fingerprint, note: &impl Serialize) -> Result<(), Error> {
        let mut file = self.file();
        let note = serde_json::to_value(note).map_err(|cause| file.error(None, format!("bad note: {cause}")))?;
        file.append(|_| vec![Record::Note { fingerprint: fingerprint.clone(), note }])?;
        file.sync()
    }

    /// All notes, oldest first. To keep several kinds, make `T` an enum.
    ///
    /// # Errors
    /// If the file cannot be read, or a note is not a `T`.
    pub fn notes<T: DeserializeOwned>(&self) -> Result<Vec<(Fingerprint, T)>, Error> {
        let mut file = self.file();
        file.refresh()?;
        let notes = file.notes().map(|(line, fingerprint, note)| match T::deserialize(note) {
            Ok(note) => Ok((fingerprint.clone(), note)),
            Err(cause) => Err(file.error(Some(line), format!("unexpected note: {cause}"))),
        });
        notes.collect()
    }

    /// All trials, oldest first.
    ///
    /// # Errors
    /// If the file cannot be read.
    pub fn trials(&self) -> Result<Vec<Trial>, Error> {
        let mut file = self.file();
        file.refresh()?;
        let mut contexts = HashMap::new();
        let mut trials = Vec::new();
        for record in file.records() {
            match record {
                Record::Context(Context { id, fingerprint, axes }) => {
                    contexts.insert(id, (Arc::new(fingerprint.clone()), Arc::<[String]>::from(axes.as_slice())));
                }
                Record::Trials(answer) => {
                    // Reading the file checked that each context comes before its trials.
                    let (fingerprint, axes) = &contexts[&answer.context];
                    trials.extend(answer.points.iter().zip(&answer.outcomes).map(|(point, outcome)| Trial {
                        fingerprint: Arc::clone(fingerprint),
                        axes: Arc::clone(axes),
                        batch_size: answer.batch_size,
                        point: point.clone(),
                        effort: answer.effort,
                        outcome: outcome.clone(),
                    }));
                }
                Record::Note { .. } => {}
            }
        }
        Ok(trials)
    }

    /// Appends what `other` has and this journal lacks, in order. Doing it again adds nothing.
    ///
    /// # Errors
    /// If `other` cannot be read or this journal cannot be written.
    pub fn absorb(&self, other: &Self) -> Result<(), Error> {
        let theirs: Vec<Record> = {
            let mut file = other.file();
            file.refresh()?;
            file.records().cloned().collect()
        };
        let mut file = self.file();
        file.append(|ours| {
            // Counted, because a note that repeats an older one may be what overrules those between them.
            let mut held: HashMap<String, usize> = HashMap::new();
            ours.records().for_each(|record| *held.entry(record.to_line()).or_default() += 1);
            let lacking = |record: &Record| match held.get_mut(&record.to_line()) {
                Some(count @ 1..) => {
                    *count -= 1;
                    false
                }
                _ => true,
            };
            theirs.into_iter().filter(lacking).collect()
        })?;
        file.sync()
    }
}
