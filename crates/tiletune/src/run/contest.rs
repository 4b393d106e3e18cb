//! What every back end does with a space and an evaluator: search and save, or time what is saved.

use std::collections::BTreeMap;
use std::fs;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tiletune_space::{Point, Space};
use tiletune_tune::{
    Effort, Evaluator, Fingerprint, Journal, Landscape, OutcomeKind, Problem, Progress, Request, Settings, Summary,
    search,
};

use super::resume::{Losses, Resumed};
use crate::report::Work;
use crate::store::{self, Decision, Sheet};
use crate::{Entry, Error, Measurement, Table, TaskReport, Timing};

/// A search that loses more than one config in this many to the machine settles nothing.
const TOLERABLE_LOSS: usize = 4;
/// A larger space is not walked just to count what it rules out.
const MOST_COUNTED: u64 = 200_000;

/// A task's table, its space, and what its times hold for.
pub struct Contest<'a, C> {
    pub sheet: &'a Sheet<'a>,
    pub space: &'a Space<C>,
    pub fingerprint: Fingerprint,
    /// The config to write for one of the space.
    pub written: &'a dyn Fn(u32, &C) -> C,
    pub work: &'a dyn Fn(u32) -> Work,
}

/// The facts of a fingerprint that every task has.
pub fn fingerprint(sheet: &Sheet, device: &str) -> Fingerprint {
    let task = &sheet.planned.task;
    Fingerprint::new()
        .with("family", task.family)
        .with("engine", task.engine)
        .with("device", device)
        .with("shape", serde_json::json!(task.shape))
        .with("seed", sheet.job.seed)
}

/// The job's settings, with a family's usual `budget`.
pub fn settings(sheet: &Sheet, budget: usize) -> Settings {
    let (search, mut settings) = (&sheet.job.search, Settings::default());
    (settings.seed, settings.budget) = (sheet.job.seed, search.budget.unwrap_or(budget));
    settings.exhaustive = search.exhaustive || search.record.is_some();
    settings
}

impl<C: Clone + Serialize + DeserializeOwned> Contest<'_, C> {
    /// `None` for an entry that is not a config of this kernel.
    pub fn point(&self, entry: &Entry) -> Option<Point> {
        entry.to_typed().ok().map(|config| self.space.point(&config))
    }

    pub fn problem(&self, batch_size: u32) -> Result<Problem, Error> {
        let default = self.space.point(&self.sheet.layout.default_entry(batch_size).to_typed()?);
        let incumbent = self.point(&self.sheet.incumbent(batch_size)).unwrap_or_else(|| default.clone());
        Ok(Problem::new(batch_size, default).incumbent(incumbent))
    }

    /// The entry for a point. One that stood in a file is kept as it stood, with any keys that are not tuned.
    fn entry(&self, batch_size: u32, point: &Point) -> Result<Entry, Error> {
        let entry = Entry::from_typed(&(self.written)(batch_size, &self.space.config(point)))?;
        let incumbent = self.sheet.incumbent(batch_size);
        let understood = incumbent.to_typed::<C>().and_then(|config| Entry::from_typed(&config));
        Ok(if understood.is_ok_and(|understood| understood == entry) { incumbent } else { entry })
    }

    /// Searches those of `problems` that the journal has not settled, and saves them all.
    ///
    /// `circumstances` tells apart trials that the fingerprint does not, though it leaves a settled result settled.
    pub fn tune(
        &self,
        problems: &[Problem],
        settings: &Settings,
        circumstances: &str,
        evaluator: &mut dyn Evaluator,
        progress: &mut dyn FnMut(Progress),
        report: &mut TaskReport,
    ) -> Result<(), Error> {
        let (sheet, options) = (self.sheet, &self.sheet.job.search);
        let journal = Journal::open(sheet.journal_path())?;
        let mut effort = match (settings.exhaustive, options.time_limit) {
            (true, _) => "exhaustive".to_owned(),
            (false, None) => format!("{} configs", settings.budget),
            (false, Some(limit)) => format!("{} configs within {limit:?}", settings.budget),
        };
        let mut settled = store::decided(&journal, sheet.layout.section().as_ref())?;
        let reusable = !options.fresh && options.record.is_none();
        settled.retain(|_, decided| reusable && decided.fingerprint == self.fingerprint && decided.effort == effort);
        let old: Vec<_> =
            problems.iter().filter_map(|each| Some(settled.get(&each.batch_size)?.measurement.clone())).collect();
        let open: Vec<_> = problems.iter().filter(|each| !settled.contains_key(&each.batch_size)).cloned().collect();

        let mut new = Vec::new();
        if !open.is_empty() {
            let trials = self.fingerprint.clone().with("beside", circumstances);
            let mut resumed = Resumed::new(&journal, &trials, self.space, evaluator, reusable);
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
                let shipped = sheet.tables.shipped.as_ref().and_then(|table| self.point(table.lookup(size)?));
                let shipped = finalists
                    .into_iter()
                    .find(|(point, _)| Some(*point) == shipped.as_ref())
                    .and_then(|(_, timing)| timing);
                new.push(Measurement {
                    previous_us: us(choice.incumbent.filter(|_| sheet.tables.in_force().is_some())),
                    shipped_us: us(shipped),
                    ..Measurement::new(
                        size,
                        self.entry(size, &choice.point)?,
                        choice.timing,
                        choice.default,
                        (self.work)(size),
                    )
                });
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
            sheet.save(&journal, &self.fingerprint, decision, &old)?;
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
        for problem in open.iter().filter(absent).filter(|_| !self.sheet.job.force) {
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
        let Some(folder) = &self.sheet.job.search.record else {
            return Ok(search(self.space, problems, settings, evaluator, progress)?);
        };
        let path = folder.join(crate::replay::landscape_name(&self.sheet.planned.task, problems));
        fs::create_dir_all(folder).map_err(Error::io("write", &path))?;
        let (landscape, summary) = Landscape::record(self.space, problems, settings, evaluator, progress)?;
        fs::write(&path, landscape.to_csv()).map_err(Error::io("write", &path))?;
        Ok(summary)
    }

    /// Times the saved entry, with `changes` made to it, beside the default, the shipped entry and the job's rival.
    pub fn bench(
        &self,
        batch_sizes: &[u32],
        changes: &Entry,
        evaluator: &mut dyn Evaluator,
        progress: &mut dyn FnMut(f64),
        report: &mut TaskReport,
    ) -> Result<(), Error> {
        let sheet = self.sheet;
        let against = sheet.job.against.as_ref().map(|path| crate::replay::rival(path, sheet.layout)).transpose()?;
        let mut heats = Vec::new();
        for &batch_size in batch_sizes {
            let look_up = |table: &Option<Table>| table.as_ref().and_then(|table| table.lookup(batch_size)).cloned();
            let (saved, default) = (look_up(&sheet.tables.saved), sheet.layout.default_entry(batch_size));
            let tuned = saved.as_ref().is_some_and(|saved| *saved != default || self.was_measured(batch_size));
            let entry = changes
                .iter()
                .fold(saved.unwrap_or_else(|| default.clone()), |entry, (key, value)| entry.with(key, value.clone()));
            let own = self.space.point(&entry.to_typed()?);
            let rivals = [Some(default), look_up(&sheet.tables.shipped), look_up(&against)];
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
                Some(Ok(timing)) => report.measurements.push(Measurement {
                    tuned,
                    previous_us: us(shipped),
                    shipped_us: us(shipped),
                    against_us: us(against),
                    ..Measurement::new(request.batch_size, entry, timing, default, (self.work)(request.batch_size))
                }),
                Some(Err(reason)) => {
                    report.failures.push(format!("batch size {}: {}", request.batch_size, reason.unwrap_or_default()))
                }
                None => {}
            }
        }
        Ok(())
    }

    fn was_measured(&self, batch_size: u32) -> bool {
        let journal = Journal::read(self.sheet.journal_path()).map_err(Error::from);
        let decided = journal.and_then(|journal| store::decided(&journal, self.sheet.layout.section().as_ref()));
        decided.is_ok_and(|decided| decided.contains_key(&batch_size))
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
