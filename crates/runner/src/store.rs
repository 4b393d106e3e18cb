//! The save folder: config files, and beside them the journals that know which entries were measured.
//!
//! A decision goes into the journal before it goes into the file. So a run that dies between the two loses nothing,
//! and an entry counts as measured only while it equals the journal's latest decision.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use tiletune_job::{Error, Measurement, Task};
use tiletune_tune::{Fingerprint, Journal};
use tiletune_tunecfg::{ConfigFile, Engine, FileName, Section, Table};

use crate::folder::{Listing, expect_file};

/// The save folder's subfolder for journals, which mirrors the rest.
pub const JOURNALS: &str = "journal";
/// Config files lie at most this far below a save folder.
const DEEPEST: usize = 2;

pub fn journal_path(save_dir: &Path, file: &Path) -> PathBuf {
    save_dir.join(JOURNALS).join(file).with_extension("jsonl")
}

pub fn create(save_dir: &Path) -> Result<(), Error> {
    fs::create_dir_all(save_dir).map_err(|cause| {
        Error::new(format!("cannot create {}: {cause}; choose another --save-dir", save_dir.display()))
    })
}

/// The files of a save folder that have some engine's name for a config file.
pub fn list(save_dir: &Path) -> Result<Listing, Error> {
    let mut listing = Listing::new(save_dir, DEEPEST, Some(JOURNALS))?;
    listing.files.retain(|file| could_be_saved(file));
    Ok(listing)
}

/// The same without those whose journals are out of reach, and a warning for all that was passed over.
pub fn usable(save_dir: &Path) -> Result<(Vec<PathBuf>, Vec<String>), Error> {
    let mut listing = list(save_dir)?;
    listing.files.retain(|file| {
        let fault = expect_file(&journal_path(save_dir, file)).err();
        listing.passed_over.extend(fault.as_ref().map(|why| (file.clone(), format!("cannot read its journal: {why}"))));
        fault.is_none()
    });
    let warnings = listing.warnings(save_dir);
    Ok((listing.files, warnings))
}

/// What to say of a save folder with nothing in it to use.
pub fn why_empty(warnings: &[String]) -> &str {
    warnings.first().map_or("`tiletune tune` writes them", String::as_str)
}

/// A warning for each thing in a save folder that `merge` and the like pass over: a subfolder that cannot
/// be read, a link that leads nowhere, a pipe, or a name that is not UTF-8.
pub fn passed_over(save_dir: &Path) -> Result<Vec<String>, Error> {
    Ok(list(save_dir)?.warnings(save_dir))
}

/// Whether a relative path stays in its folder, and ends in some engine's name for a config file.
pub fn could_be_saved(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.components().all(|part| matches!(part, Component::Normal(_)))
        && Engine::ALL.iter().any(|&engine| FileName::parse(engine, &name).is_ok())
}

/// A journal's note of what one search chose.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decision {
    /// A MoT file's `K_N`.
    pub section: Option<String>,
    /// How hard the search tried.
    pub effort: String,
    pub measurements: Vec<Measurement>,
    /// What the table was tuned for. A model that finds it settled already notes only this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<Task>,
    /// The engine's version. It is no part of the fingerprint, as a release that keeps the kernel keeps its times.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release: Option<String>,
    /// See `TaskReport::ruled_out`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ruled_out: Option<BTreeMap<String, usize>>,
}

impl Decision {
    pub fn new(section: Option<String>, effort: &str, measurements: Vec<Measurement>) -> Self {
        Self { section, effort: effort.into(), measurements, task: None, release: None, ruled_out: None }
    }
}

/// The latest decision at one key of a table.
#[derive(Clone)]
pub struct Decided {
    pub fingerprint: Fingerprint,
    pub effort: String,
    pub measurement: Measurement,
}

/// The latest decision at each batch size of a table.
pub fn decided(journal: &Journal, section: Option<&Section>) -> Result<BTreeMap<u32, Decided>, Error> {
    let (section, mut latest) = (section.map(Section::to_string), BTreeMap::new());
    for (fingerprint, decision) in journal.notes::<Decision>()?.into_iter().filter(|note| note.1.section == section) {
        for measurement in decision.measurements {
            let (fingerprint, effort) = (fingerprint.clone(), decision.effort.clone());
            latest.insert(measurement.batch_size, Decided { fingerprint, effort, measurement });
        }
    }
    Ok(latest)
}

/// Those of a table's entries that are measured ones.
pub fn measured(
    journal: &Journal,
    section: Option<&Section>,
    table: Option<&Table>,
) -> Result<BTreeMap<u32, Decided>, Error> {
    let mut latest = decided(journal, section)?;
    latest.retain(|&size, decided| table.and_then(|table| table.get(size)) == Some(&decided.measurement.config));
    Ok(latest)
}

/// A file that may not exist.
pub fn read(path: &Path) -> Result<Option<ConfigFile>, Error> {
    expect_file(path).map_err(Error::io("read", path))?;
    match ConfigFile::read(path) {
        Err(error) if error.is_not_found() => Ok(None),
        file => Ok(Some(file?)),
    }
}

/// Merges a saved file into `onto`, so that neither another model's MoT shapes nor earlier measured entries give way to
/// fillers.
pub fn overlay(onto: &mut ConfigFile, saved: &ConfigFile, journal: &Journal) -> Result<(), Error> {
    for (section, table) in saved.tables() {
        let measured = measured(journal, section, Some(table))?;
        // With no journal to tell them apart, every entry is taken as meant.
        let all = || table.iter().map(|(size, entry)| (size, entry.clone()));
        let meant = all().filter(|(size, _)| measured.is_empty() || measured.contains_key(size));
        onto.table_mut(section)?.merge(meant, all());
    }
    if let Some(version) = saved.triton_version() {
        onto.set_triton_version(Some(version));
    }
    Ok(())
}

/// Whether the file at `path` has all that a save folder's `file` would bring to it.
pub fn is_installed(save_dir: &Path, file: &Path, path: &Path) -> bool {
    let unchanged = || {
        let (present, saved) = (read(path).ok()??, read(&save_dir.join(file)).ok()??);
        let mut merged = present.clone();
        overlay(&mut merged, &saved, &Journal::read(journal_path(save_dir, file)).ok()?).ok()?;
        Some(merged == present)
    };
    unchanged() == Some(true)
}
