//! What every back end does with a space and an evaluator: search and save, or time what is saved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tiletune_job::{Error, Measurement, TaskReport, Work};
use tiletune_space::{Point, Space};
use tiletune_tune::{
    Effort, Evaluator, Fingerprint, Journal, Landscape, OutcomeKind, Problem, Progress, Request, Settings, Summary,
    Timing, search,
};
use tiletune_tunecfg::{ConfigFile, Entry, FolderLock, Layout, Table};

use crate::resume::{Blames, Losses, Resumed};
use crate::store::{self, Decision};
use crate::{Recorder, Run, TaskFile};

/// A search that loses more than one config in this many to the machine settles nothing.
const TOLERABLE_LOSS: usize = 4;
/// A larger space is not walked just to count what it rules out.
const MOST_COUNTED: u64 = 200_000;

/// A task's table, its space, and what its times hold for.
pub struct Tuner<'a, C> {
    pub task_file: &'a TaskFile<'a>,
    pub space: &'a Space<C>,
    pub fingerprint: Fingerprint,
    /// Tells apart trials that the fingerprint does not, though it leaves a settled result settled.
    pub beside: &'a str,
    /// The name under which its landscape is recorded.
    pub landscape: &'a str,
    /// The config to write for one of the space.
    pub written: &'a dyn Fn(u32, &C) -> C,
    pub work: &'a dyn Fn(u32) -> Work,
}

impl<C: Clone + Serialize + DeserializeOwned> Tuner<'_, C> {
    /// `None` for an entry that is not a config of this kernel.
    pub fn point(&self, entry: &Entry) -> Option<Point> {
        entry.to_typed().ok().map(|config| self.space.point(&config))
    }

    pub fn problem(&self, batch_size: u32) -> Result<Problem, Error> {
        let default = self.space.point(&self.task_file.layout.default_entry(batch_size).to_typed()?);
        let incumbent = self.point(&self.task_file.incumbent(batch_size)).unwrap_or_else(|| default.clone());
        Ok(Problem::new(batch_size, default).incumbent(incumbent))
    }

    /// The entry for a point. One that stood in a file is kept as it stood, with any keys that are not tuned.
    fn entry(&self, batch_size: u32, point: &Point) -> Result<Entry, Error> {
        let entry = Entry::from_typed(&(self.written)(batch_size, &self.space.config(point)))?;
        let incumbent = self.task_file.incumbent(batch_size);
        let understood = incumbent.to_typed::<C>().and_then(|config| Entry::from_typed(&config));
        Ok(if understood.is_ok_and(|understood| understood == entry) { incumbent } else { entry })
    }

    /// Searches those of `problems` that the journal has not settled, and records them all.
    pub fn tune(
        &self,
        recorder: &mut Recorder,
        problems: &[Problem],
        settings: &Settings,
        evaluator: &mut dyn Blames,
        progress: &mut dyn FnMut(Progress),
        report: &mut TaskReport,
    ) -> Result<(), Error> {
        let (task_file, options) = (self.task_file, &self.task_file.job.search);
        let mut effort = match (settings.exhaustive, options.time_limit) {
            (true, _) => "exhaustive".to_owned(),
            (false, None) => format!("{} configs", settings.budget),
            (false, Some(limit)) => format!("{} configs within {limit:?}", settings.budget),
        };
        let reusable = !options.fresh && options.record.is_none();
        let settled = |problem: &Problem| recorder.settled(problem.batch_size, &effort).filter(|_| reusable);
        let old: Vec<_> = problems.iter().filter_map(settled).cloned().collect();
        let open: Vec<_> = problems.iter().filter(|each| settled(each).is_none()).cloned().collect();

        let mut new = Vec::new();
        if !open.is_empty() {
            let trials = self.fingerprint.clone().with("beside", self.beside);
            let mut resumed = Resumed::new(&recorder.journal, &trials, self.space, evaluator, reusable);
            let mut summary = self.search(&open, settings, &mut resumed, progress)?;
            if !self.count_losses(&resumed.losses, &open, &mut summary, report) {
                effort += ", disturbed";
            }
            for choice in &summary.choices {
                let size = choice.batch_size;
                let problem =
                    open.iter().find(|problem| problem.batch_size == size).expect("a choice answers a problem");
                let finalists = [
                    (&problem.incumbent, choice.incumbent),
                    (&problem.default, choice.default),
                    (&choice.point, Some(choice.timing)),
                ];
                let shipped = task_file.tables.shipped.as_ref().and_then(|table| self.point(table.lookup(size)?));
                let shipped = finalists
                    .into_iter()
                    .find(|(point, _)| Some(*point) == shipped.as_ref())
                    .and_then(|(_, timing)| timing);
                let entry = self.entry(size, &choice.point)?;
                let mut measurement = Measurement::new(size, entry, choice.timing, choice.default, (self.work)(size));
                measurement.previous_us = us(choice.incumbent.filter(|_| task_file.tables.in_force().is_some()));
                measurement.shipped_us = us(shipped);
                new.push(measurement);
            }
            report.ruled_out = self.ruled_out(open[open.len() - 1].batch_size);
            tally(&summary, report);
        }
        if !new.is_empty() || !old.is_empty() {
            let ruled_out = (!new.is_empty()).then(|| report.ruled_out.clone());
            let decision = Decision {
                ruled_out,
                release: report.conditions.get("release").cloned(),
                ..Decision::new(None, &effort, new.clone())
            };
            recorder.enter(decision, &old)?;
        }
        report.measurements.extend(new.into_iter().chain(old));
        Ok(())
    }

    fn ruled_out(&self, batch_size: u32) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        let points = self.space.points().take_while(|_| self.space.size() <= MOST_COUNTED);
        for reason in points.filter_map(|point| self.space.admit(&point, batch_size).err()) {
            *counts.entry(reason.to_string()).or_default() += 1;
        }
        counts
    }

    /// Withdraws each choice that never met its incumbent, and says whether the others can count as settled.
    fn count_losses(&self, losses: &Losses, open: &[Problem], summary: &mut Summary, report: &mut TaskReport) -> bool {
        let absent = |problem: &&Problem| {
            losses.finalists.get(&problem.batch_size).is_some_and(|lost| lost.contains(&problem.incumbent))
        };
        let reason = losses.reason.as_deref().unwrap_or("its compile straggled");
        for problem in open.iter().filter(absent).filter(|_| !self.task_file.job.force) {
            if let Some(place) = summary.choices.iter().position(|choice| choice.batch_size == problem.batch_size) {
                summary.choices.remove(place);
                let why = format!("the entry to beat did not run: {reason}; run again, or replace it with --force");
                summary.failed.push((problem.batch_size, why));
            }
        }
        let (lost, tried) = (losses.configs.len(), summary.evaluated);
        let settled = lost * TOLERABLE_LOSS <= tried;
        if !settled && !summary.choices.is_empty() {
            report.failures.push(format!(
                "{lost} of {tried} configs were lost: {reason}; the best of the rest is saved, and the same command \
                 tries them again"
            ));
        }
        settled
    }

    fn search(
        &self,
        problems: &[Problem],
        settings: &Settings,
        evaluator: &mut dyn Evaluator,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Summary, Error> {
        let Some(folder) = &self.task_file.job.search.record else {
            return Ok(search(self.space, problems, settings, evaluator, progress)?);
        };
        // A folder that cannot be written is found before the search.
        drop(FolderLock::new(folder)?);
        let (landscape, summary) = Landscape::record(self.space, problems, settings, evaluator, progress)?;
        keep(&landscape, folder, self.landscape)?;
        Ok(summary)
    }

    /// Times the saved entry, with `changes` made to it, beside the default, the shipped entry and the job's rival.
    pub fn bench(
        &self,
        baselines: &Baselines,
        batch_sizes: &[u32],
        changes: &Entry,
        evaluator: &mut dyn Evaluator,
        progress: &mut dyn FnMut(f64),
        report: &mut TaskReport,
    ) -> Result<(), Error> {
        let task_file = self.task_file;
        let mut heats = Vec::new();
        for &batch_size in batch_sizes {
            let look_up = |table: &Option<Table>| table.as_ref().and_then(|table| table.lookup(batch_size)).cloned();
            let (saved, default) = (look_up(&task_file.tables.saved), task_file.layout.default_entry(batch_size));
            let tuned =
                saved.as_ref().is_some_and(|saved| *saved != default || baselines.measured.contains(&batch_size));
            let entry = changes
                .iter()
                .fold(saved.unwrap_or_else(|| default.clone()), |entry, (key, value)| entry.with(key, value.clone()));
            let own = self.space.point(&entry.to_typed()?);
            let rivals = [Some(default), look_up(&task_file.tables.shipped), look_up(&baselines.against)];
            let rivals =
                rivals.map(|entry| self.point(&entry?).filter(|point| self.space.admit(point, batch_size).is_ok()));
            let mut points: Vec<Point> = rivals.iter().flatten().chain([&own]).cloned().collect();
            points.sort();
            points.dedup();
            match self.space.admit(&own, batch_size) {
                Ok(()) => heats.push((
                    Request { batch_size, points, effort: Effort::Final, bar_us: None },
                    entry,
                    tuned,
                    own,
                    rivals,
                )),
                Err(reason) => report.failures.push(format!("batch size {batch_size}: {reason}")),
            }
        }
        heats.iter().for_each(|(request, ..)| evaluator.prepare(request));

        for (done, (request, entry, tuned, own, rivals)) in heats.into_iter().enumerate() {
            progress(done as f64 / batch_sizes.len() as f64);
            let outcomes = evaluator.evaluate(&request)?;
            let outcome = |point: &Point| {
                request.points.iter().zip(&outcomes).find(|(each, _)| *each == point).map(|(_, outcome)| outcome)
            };
            let [default, shipped, against] = rivals.map(|point| outcome(&point?)?.timing());
            match outcome(&own).map(|outcome| outcome.timing().ok_or(outcome.reason())) {
                Some(Ok(timing)) => {
                    let size = request.batch_size;
                    let mut measurement = Measurement::new(size, entry, timing, default, (self.work)(size));
                    (measurement.tuned, measurement.against_us) = (tuned, us(against));
                    (measurement.previous_us, measurement.shipped_us) = (us(shipped), us(shipped));
                    report.measurements.push(measurement);
                }
                Some(Err(reason)) => {
                    report.failures.push(format!("batch size {}: {}", request.batch_size, reason.unwrap_or_default()))
                }
                None => {}
            }
        }
        Ok(())
    }
}

/// What [`Tuner::bench`] reads, once for a task.
pub struct Baselines {
    against: Option<Table>,
    measured: BTreeSet<u32>,
}

impl Baselines {
    pub fn read(run: &Run, task_file: &TaskFile) -> Result<Self, Error> {
        let against = task_file.job.against.as_ref().map(|path| rival(run, path, task_file.layout)).transpose()?;
        let journal = Journal::read(task_file.journal_path()).map_err(Error::from);
        let decided = journal.and_then(|journal| store::decided(&journal, task_file.layout.section().as_ref()));
        Ok(Self { against, measured: decided.unwrap_or_default().into_keys().collect() })
    }
}

fn us(timing: Option<Timing>) -> Option<f64> {
    timing.map(|timing| timing.median_us)
}

fn tally(summary: &Summary, report: &mut TaskReport) {
    report.configs += summary.evaluated;
    for tally in summary.outcomes.iter().filter(|tally| tally.kind != OutcomeKind::Timed) {
        *report.rejections.entry(format!("{}: {}", tally.kind, tally.reason)).or_default() += tally.count;
    }
    for alike in summary.failed.chunk_by(|a, b| a.1 == b.1) {
        let sizes: Vec<_> = alike.iter().map(|(size, _)| size.to_string()).collect();
        report.failures.push(format!("no config was verified at batch size {}: {}", sizes.join(", "), alike[0].1));
    }
}

/// Saves a task's landscape in `folder`. If its name is taken, it gets `_2` or the next free number after it.
fn keep(landscape: &Landscape, folder: &Path, name: &str) -> Result<(), Error> {
    let lock = FolderLock::new(folder)?;
    let mut paths =
        (1..).map(|copy| folder.join(if copy == 1 { format!("{name}.csv") } else { format!("{name}_{copy}.csv") }));
    let free = paths.find(|path| path.symlink_metadata().is_err()).expect("the numbers never end");
    Ok(lock.replace(&free, landscape.to_csv().as_bytes())?)
}

/// A task's table in a config file, or the winners of a landscape.
fn rival(run: &Run, path: &Path, layout: &dyn Layout) -> Result<Table, Error> {
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv")) {
        let mut settings = Settings::default();
        (settings.exhaustive, settings.budget) = (true, usize::MAX);
        let winners = (run.replay)(path, &settings)?.choices.into_iter();
        return Ok(winners.map(|winner| (winner.batch_size, winner.config.into_iter().collect())).collect());
    }
    let table = ConfigFile::read(path)?.table(layout.section().as_ref()).cloned();
    table.ok_or_else(|| Error::new(format!("{} has no table for this shape", path.display())))
}
