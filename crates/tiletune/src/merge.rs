//! Joining the save folders of several runs or shards.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Serialize;
use tiletune_tune::{Fingerprint, Journal};
use tiletune_tunecfg::{ConfigFile, Engine, FileName, Section};

use crate::Error;
use crate::store::{self, Decided, Decision, JOURNALS};

/// Config files lie at most this far below a save folder.
const DEEPEST: usize = 2;
/// Measurements that differ in one of these do not share a table.
const MUST_AGREE: [&str; 4] = ["device", "kernel", "triton", "shape"];

/// What became of one file in a [`merge`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Merged {
    /// Relative to the save folder.
    pub file: PathBuf,
    /// The measured entries that were brought in.
    pub measured: usize,
    /// Why a source's copy was left out, if one was. The file then holds the others.
    pub failures: Vec<String>,
}

/// Merges the config files and journals of `sources` into `save_dir`.
///
/// A measured entry beats a filler, and of two measured ones the later source's wins. Measurements from different
/// devices, kernel sources or compilers are never mixed in one file.
pub fn merge(sources: &[PathBuf], save_dir: &Path) -> Result<Vec<Merged>, Error> {
    let mut listed = Vec::new();
    for source in sources {
        let mut files = BTreeSet::new();
        list(source, Path::new(""), &mut files)
            .map_err(|cause| Error::new(format!("cannot read {}: {cause}", source.display())))?;
        listed.push((source, files));
    }
    let merge_all = |file: &PathBuf| {
        let mut merged = Merged { file: file.clone(), measured: 0, failures: Vec::new() };
        for (source, _) in listed.iter().filter(|(_, files)| files.contains(file)) {
            match merge_file(source, save_dir, file) {
                Ok(measured) => merged.measured += measured,
                Err(error) => merged.failures.push(error.to_string()),
            }
        }
        merged
    };
    Ok(listed.iter().flat_map(|(_, files)| files).collect::<BTreeSet<_>>().into_iter().map(merge_all).collect())
}

/// Adds the files below `root/folder` that have some engine's name for a config file.
fn list(root: &Path, folder: &Path, files: &mut BTreeSet<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(root.join(folder))? {
        let name = entry?.file_name();
        let path = folder.join(&name);
        if root.join(&path).is_dir() {
            if path != Path::new(JOURNALS) && path.components().count() <= DEEPEST {
                list(root, &path, files)?;
            }
        } else if Engine::ALL.iter().any(|&engine| FileName::parse(engine, &name.to_string_lossy()).is_ok()) {
            files.insert(path);
        }
    }
    Ok(())
}

fn merge_file(source: &Path, save_dir: &Path, file: &Path) -> Result<usize, Error> {
    let theirs = ConfigFile::read(source.join(file))?;
    let their_journal = Journal::read(store::journal_path(source, file))?;
    let journal = Journal::open(store::journal_path(save_dir, file))?;
    ConfigFile::update(save_dir.join(file), theirs.format(), |ours| {
        let own = measured_tables(ours, &journal)?;
        let brought = measured_tables(&theirs, &their_journal)?;
        check_alike(&own, &brought)
            .map_err(|clash| Error::new(format!("{} was left out: {clash}", source.join(file).display())))?;

        journal.absorb(&their_journal)?;
        for (section, table) in theirs.tables() {
            let entries = brought.iter().filter(|(at, _)| at.as_ref() == section);
            let entries =
                entries.map(|(_, decided)| (decided.measurement.batch_size, decided.measurement.config.clone()));
            ours.table_mut(section)?.merge(entries, table.iter().map(|(size, entry)| (size, entry.clone())));
        }
        // The absorbed journal may end on a decision that is not the one now in the file, so that one is said again.
        for (section, kept) in brought.iter().chain(&own) {
            let (size, table) = (kept.measurement.batch_size, ours.table(section.as_ref()));
            let stands = table.and_then(|table| table.get(size)) == Some(&kept.measurement.config);
            if stands && !store::measured(&journal, section.as_ref(), table)?.contains_key(&size) {
                let (section, measurements) =
                    (section.as_ref().map(Section::to_string), vec![kept.measurement.clone()]);
                journal.note(&kept.fingerprint, &Decision { section, effort: kept.effort.clone(), measurements })?;
            }
        }
        if let Some(version) =
            theirs.triton_version().filter(|_| !brought.is_empty() || ours.triton_version().is_none())
        {
            ours.set_triton_version(Some(version));
        }
        Ok(brought.len())
    })
}

/// Every measured entry of a file, with its section.
fn measured_tables(file: &ConfigFile, journal: &Journal) -> Result<Vec<(Option<Section>, Decided)>, Error> {
    let mut all = Vec::new();
    for (section, table) in file.tables() {
        all.extend(
            store::measured(journal, section, Some(table))?.into_values().map(|decided| (section.cloned(), decided)),
        );
    }
    Ok(all)
}

fn check_alike(own: &[(Option<Section>, Decided)], brought: &[(Option<Section>, Decided)]) -> Result<(), String> {
    let distinct = |all: &[(Option<Section>, Decided)]| {
        let mut kinds: Vec<(Option<String>, Fingerprint)> = all
            .iter()
            .map(|(section, decided)| (section.as_ref().map(Section::to_string), decided.fingerprint.clone()))
            .collect();
        kinds.dedup();
        kinds
    };
    for (our_section, ours) in distinct(own) {
        for (their_section, theirs) in distinct(brought) {
            let mut facts = MUST_AGREE.into_iter().filter(|&fact| fact != "shape" || our_section == their_section);
            if let Some(fact) = facts.find(|fact| ours.get(fact) != theirs.get(fact)) {
                let [theirs, ours] = [&theirs, &ours].map(|each| each.get(fact).unwrap_or("none"));
                return Err(format!("it was measured with {fact} {theirs}, and the merged file with {ours}"));
            }
        }
    }
    Ok(())
}
