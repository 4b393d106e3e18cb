//! What a save folder's journals say of its files.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use tiletune_job::{Error, Family, Measurement, Report, Task, TaskReport};
use tiletune_tune::{Fingerprint, Journal, Trial};
use tiletune_tunecfg::{ConfigFile, Engine, Section};

use crate::store::{self, Decision};

/// The results that a save folder's files hold now. `more` may add to them before they are found to be none.
pub fn results(save_dir: &Path, more: impl FnOnce(&mut Report) -> Result<(), Error>) -> Result<Report, Error> {
    let mut report = Report::default();
    let (files, warnings) = store::usable(save_dir)?;
    report.plan.notes.clone_from(&warnings);
    for file in files {
        let (config, before) = (ConfigFile::read(save_dir.join(&file))?, report.tasks.len());
        let journal = Journal::read(store::journal_path(save_dir, &file))?;
        let (notes, trials) = (journal.notes::<Decision>()?, journal.trials()?);
        for (section, table) in config.tables() {
            let mut runs: BTreeMap<Fingerprint, Vec<Measurement>> = BTreeMap::new();
            for decided in store::measured(&journal, section, Some(table))?.into_values() {
                runs.entry(decided.fingerprint).or_default().push(decided.measurement);
            }
            for (fingerprint, measurements) in runs {
                let own = |note: &&(Fingerprint, Decision)| {
                    note.0 == fingerprint && note.1.section == section.map(Section::to_string)
                };
                let decisions: Vec<_> = notes.iter().filter(own).map(|(_, decision)| decision).collect();
                let Some(bare) = bare_task(&file, section, &fingerprint) else {
                    report.plan.notes.push(format!("{} is for a kernel that tiletune does not know", file.display()));
                    continue;
                };
                report.tasks.extend(reports(bare, &fingerprint, measurements, &decisions, &trials));
            }
        }
        if report.tasks.len() == before && notes.is_empty() {
            report.plan.notes.push(format!("{} has no journal, so its times are not known", file.display()));
        }
    }
    more(&mut report)?;
    if report.tasks.is_empty() && report.proofs.is_empty() {
        return Err(Error::new(format!(
            "{} has no measured results; {}",
            save_dir.display(),
            store::why_empty(&warnings)
        )));
    }
    report.tasks.sort_by_key(|TaskReport { task, .. }| (task.model.clone(), task.family.as_str(), task.is_down()));
    report.plan.tasks = report.tasks.iter().map(|each| each.task.clone()).collect();
    Ok(report)
}

/// A task as far as its fingerprint tells, for a journal that does not name it.
fn bare_task(file: &Path, section: Option<&Section>, fingerprint: &Fingerprint) -> Option<Task> {
    let (family, engine): (Family, Engine) =
        (fingerprint.get("family")?.parse().ok()?, fingerprint.get("engine")?.parse().ok()?);
    let name = || file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let title = section.map_or_else(name, |section| format!("{}x{}", section.n, section.k));
    let shape = serde_json::from_str(fingerprint.get("shape")?).ok()?;
    Some(Task::new(family, engine, file.to_owned(), shape, title))
}

/// One table's results under one fingerprint, once for each model that it was tuned for.
fn reports(
    bare: Task,
    fingerprint: &Fingerprint,
    mut measurements: Vec<Measurement>,
    decisions: &[&Decision],
    trials: &[Trial],
) -> Vec<TaskReport> {
    // A second search meets the saved entry, and no longer the shipped one.
    for latest in &mut measurements {
        let earlier = decisions.iter().rev().flat_map(|decision| &decision.measurements);
        let mut shipped =
            earlier.filter(|each| each.batch_size == latest.batch_size).filter_map(|each| each.shipped_us);
        latest.shipped_us = latest.shipped_us.or_else(|| shipped.next());
    }
    let mut report = TaskReport::new(&bare);
    report.set_conditions(fingerprint);
    let release = decisions.iter().rev().find_map(|decision| decision.release.clone());
    report.conditions.extend(release.map(|release| ("release".into(), release)));
    report.ruled_out = decisions.iter().rev().find_map(|decision| decision.ruled_out.clone()).unwrap_or_default();
    let is_own = |trial: &&Trial| fingerprint.iter().all(|(name, fact)| trial.fingerprint.get(name) == Some(fact));
    report.configs = trials.iter().filter(is_own).map(|trial| &trial.point).collect::<HashSet<_>>().len();
    for Trial { outcome, .. } in trials.iter().filter(is_own) {
        if let Some(reason) = outcome.reason() {
            *report.rejections.entry(format!("{}: {reason}", outcome.kind())).or_default() += 1;
        }
    }
    let batch_sizes: Vec<_> = measurements.iter().map(|each| each.batch_size).collect();
    report.measurements = measurements;

    let named = decisions.iter().filter_map(|decision| decision.task.as_ref());
    let mut tasks: BTreeMap<_, _> = named.map(|task| (task.model.clone(), task.clone())).collect();
    if tasks.is_empty() {
        tasks.insert(None, bare.clone());
    }
    let of_task = |task| {
        let mut own = report.clone();
        own.task = task;
        (own.task.batch_sizes, own.task.file) = (batch_sizes.clone(), bare.file.clone());
        own
    };
    tasks.into_values().map(of_task).collect()
}
