//! Joining the save folders of several runs or shards.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;
use tiletune_tune::Journal;
use tiletune_tunecfg::{ConfigFile, Section};

use crate::Error;
use crate::store::{self, Decided, Decision};

/// Measurements that differ in one of these do not share a table.
const MUST_AGREE: [&str; 5] = ["device", "kernel", "triton", "nvrtc", "shape"];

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
/// A measured entry beats a filler, and of two measured ones the later source's wins, unless the other was
/// measured to replace it. Measurements from different devices,
/// kernel sources or compilers are never mixed in one file.
pub fn merge(sources: &[PathBuf], save_dir: &Path) -> Result<Vec<Merged>, Error> {
    let listed = sources.iter().map(|source| Ok((source, store::files(source)?))).collect::<Result<Vec<_>, Error>>()?;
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

/// A measured entry, and the section that it is in.
type Held = (Option<Section>, Decided);

/// Merges one file and its journal, and gives the number of measured entries that were brought in.
pub(crate) fn merge_file(source: &Path, save_dir: &Path, file: &Path) -> Result<usize, Error> {
    let theirs = ConfigFile::read(source.join(file))?;
    let their_journal = Journal::read(store::journal_path(source, file))?;
    let journal = Journal::open(store::journal_path(save_dir, file))?;
    ConfigFile::update(save_dir.join(file), theirs.format(), |ours| {
        // One folder may have begun as a copy of the other. What both journals know is then no news to either.
        let (we_know, they_know) = (history(&journal)?, history(&their_journal)?);
        let own = measured_tables(ours, &journal)?;
        let own_news: Vec<&Held> = own.iter().filter(|held| !they_know.contains(&identity(held))).collect();
        let newer: HashSet<_> = own_news.iter().map(|held| place(held)).collect();
        let mut brought = measured_tables(&theirs, &their_journal)?;
        brought.retain(|held| !(we_know.contains(&identity(held)) && newer.contains(&place(held))));
        let their_news: Vec<&Held> = brought.iter().filter(|held| !we_know.contains(&identity(held))).collect();
        check_alike(&own_news, &their_news).map_err(|clash| {
            let path = source.join(file);
            Error::new(format!("{} was left out: {clash}; merge it into another --save-dir", path.display()))
        })?;

        journal.absorb(&their_journal)?;
        for (section, table) in theirs.tables() {
            let entries = brought.iter().filter(|(at, _)| at.as_ref() == section);
            let entries =
                entries.map(|(_, decided)| (decided.measurement.batch_size, decided.measurement.config.clone()));
            ours.table_mut(section)?.merge(entries, table.iter().map(|(size, entry)| (size, entry.clone())));
        }
        // The absorbed journal may end on a decision that is not the one now in the file, so that one is said again.
        let mut known: HashSet<_> = measured_tables(ours, &journal)?.iter().map(place).collect();
        for held @ (section, kept) in brought.iter().chain(&own) {
            let entry = ours.table(section.as_ref()).and_then(|table| table.get(kept.measurement.batch_size));
            if entry == Some(&kept.measurement.config) && known.insert(place(held)) {
                let (section, measurements) = (place(held).0, vec![kept.measurement.clone()]);
                journal.note(&kept.fingerprint, &Decision::new(section, &kept.effort, measurements))?;
            }
        }
        if let Some(version) =
            theirs.triton_version().filter(|_| !their_news.is_empty() || ours.triton_version().is_none())
        {
            ours.set_triton_version(Some(version));
        }
        Ok(brought.len())
    })
}

fn place((section, decided): &Held) -> (Option<String>, u32) {
    (section.as_ref().map(Section::to_string), decided.measurement.batch_size)
}

fn identity(held @ (_, decided): &Held) -> String {
    json!([place(held).0, decided.fingerprint, decided.measurement]).to_string()
}

/// The [`identity`] of every entry that a journal has ever decided on.
fn history(journal: &Journal) -> Result<HashSet<String>, Error> {
    let mut all = HashSet::new();
    for (fingerprint, Decision { section, measurements, .. }) in journal.notes()? {
        all.extend(measurements.iter().map(|measurement| json!([section, fingerprint, measurement]).to_string()));
    }
    Ok(all)
}

fn measured_tables(file: &ConfigFile, journal: &Journal) -> Result<Vec<Held>, Error> {
    let mut all = Vec::new();
    for (section, table) in file.tables() {
        all.extend(
            store::measured(journal, section, Some(table))?.into_values().map(|decided| (section.cloned(), decided)),
        );
    }
    Ok(all)
}

fn check_alike(own: &[&Held], brought: &[&Held]) -> Result<(), String> {
    let distinct =
        |all: &[&Held]| all.iter().map(|held| (place(held).0, held.1.fingerprint.clone())).collect::<BTreeSet<_>>();
    let brought = distinct(brought);
    for (our_section, ours) in distinct(own) {
        for (their_section, theirs) in &brought {
            let mut facts = MUST_AGREE.into_iter().filter(|&fact| fact != "shape" || our_section == *their_section);
            if let Some(fact) = facts.find(|fact| ours.get(fact) != theirs.get(fact)) {
                let [theirs, ours] = [theirs, &ours].map(|each| each.get(fact).unwrap_or("none"));
                return Err(format!("it was measured with {fact} {theirs}, and the merged file with {ours}"));
            }
        }
    }
    Ok(())
}
