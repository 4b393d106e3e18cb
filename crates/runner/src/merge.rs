//! Joining the save folders of several runs or shards.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;
use tiletune_job::Error;
use tiletune_tune::Journal;
use tiletune_tunecfg::{ConfigFile, Section};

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
/// measured to replace it. An entry of a file that has no journal beats all but a measured one, so there too the later
/// source's wins. Measurements from different devices, kernel sources or compilers are never mixed in one file.
///
/// A merge that is cut short and run again ends as if left alone. See also `passed_over`.
pub fn merge(sources: &[PathBuf], save_dir: &Path) -> Result<Vec<Merged>, Error> {
    let listed = sources
        .iter()
        .map(|source| Ok((source, BTreeSet::from_iter(store::list(source)?.files))))
        .collect::<Result<Vec<_>, Error>>()?;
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
pub fn merge_file(source: &Path, save_dir: &Path, file: &Path) -> Result<usize, Error> {
    let theirs = ConfigFile::read(source.join(file))?;
    let their_journal = Journal::read(store::journal_path(source, file))?;
    let journal = Journal::open(store::journal_path(save_dir, file))?;
    ConfigFile::update(save_dir.join(file), theirs.format(), |ours| {
        // One folder may have begun as a copy of the other. What both journals know is then no news to either.
        let (we_know, they_know) = (History::of(&journal)?, History::of(&their_journal)?);
        // A merge that was killed may have left the journal ahead of the file, so any decision vouches for our entries.
        let own = we_know.vouched(ours, usize::MAX);
        let own_news: Vec<&Held> = own.iter().filter(|held| they_know.rank(held).is_none()).collect();
        let ranks: HashMap<_, _> = own_news.iter().map(|held| (place(held), we_know.rank(held))).collect();
        let mut brought = they_know.vouched(&theirs, 1);
        brought.retain(|held| we_know.rank(held).is_none_or(|rank| ranks.get(&place(held)) < Some(&Some(rank))));
        let their_news: Vec<&Held> = brought.iter().filter(|held| we_know.rank(held).is_none()).collect();
        check_alike(&own_news, &their_news).map_err(|clash| {
            let path = source.join(file);
            Error::new(format!("{} was left out: {clash}; merge it into another --save-dir", path.display()))
        })?;

        let (before, own_places) = (ours.clone(), own.iter().map(place).collect::<HashSet<_>>());
        journal.absorb(&their_journal)?;
        for (section, table) in theirs.tables() {
            let entries = brought.iter().filter(|(at, _)| at.as_ref() == section);
            let entries =
                entries.map(|(_, decided)| (decided.measurement.batch_size, decided.measurement.config.clone()));
            // No journal knows the entries of another tuner's file, so they yield to measured ones alone.
            let is_foreign = |size: u32| {
                they_know.ranks.is_empty() && !own_places.contains(&(section.map(Section::to_string), size))
            };
            let all = || table.iter().map(|(size, entry)| (size, entry.clone()));
            ours.table_mut(section)?.merge(all().filter(|&(size, _)| is_foreign(size)).chain(entries), all());
        }
        // The absorbed journal may end on a decision that is not the one now in the file, so that one is said again.
        let mut known: HashSet<_> = History::of(&journal)?.vouched(ours, 1).iter().map(place).collect();
        for held @ (section, kept) in brought.iter().chain(&own) {
            let entry = ours.table(section.as_ref()).and_then(|table| table.get(kept.measurement.batch_size));
            if entry == Some(&kept.measurement.config) && known.insert(place(held)) {
                let (section, measurements) = (place(held).0, vec![kept.measurement.clone()]);
                journal.note(&kept.fingerprint, &Decision::new(section, &kept.effort, measurements))?;
            }
        }
        let is_news = !their_news.is_empty() || !brought.is_empty() && *ours != before;
        if let Some(version) = theirs.triton_version().filter(|_| is_news || ours.triton_version().is_none()) {
            ours.set_triton_version(Some(version));
        }
        Ok(brought.len())
    })
}

/// A section and a batch size.
type Place = (Option<String>, u32);

fn place((section, decided): &Held) -> Place {
    (section.as_ref().map(Section::to_string), decided.measurement.batch_size)
}

fn identity(section: Option<&String>, decided: &Decided) -> String {
    json!([section, decided.fingerprint, decided.measurement]).to_string()
}

/// Every entry that a journal has ever decided on.
#[derive(Default)]
struct History {
    /// By [`identity`], in the order in which they were first decided. Saying one again does not make it newer.
    ranks: HashMap<String, usize>,
    /// Oldest first.
    places: HashMap<Place, Vec<Decided>>,
}

impl History {
    fn of(journal: &Journal) -> Result<Self, Error> {
        let mut history = Self::default();
        for (fingerprint, Decision { section, effort, measurements, .. }) in journal.notes()? {
            for measurement in measurements {
                let decided = Decided { fingerprint: fingerprint.clone(), effort: effort.clone(), measurement };
                let rank = history.ranks.len();
                history.ranks.entry(identity(section.as_ref(), &decided)).or_insert(rank);
                history.places.entry((section.clone(), decided.measurement.batch_size)).or_default().push(decided);
            }
        }
        Ok(history)
    }

    fn rank(&self, held: &Held) -> Option<usize> {
        self.ranks.get(&identity(place(held).0.as_ref(), &held.1)).copied()
    }

    /// The file's entries that equal one of the `latest` decisions at their places.
    fn vouched(&self, file: &ConfigFile, latest: usize) -> Vec<Held> {
        let entries = file.tables().flat_map(|(section, table)| table.iter().map(move |entry| (section, entry)));
        let held = entries.filter_map(|(section, (size, entry))| {
            let mut decisions = self.places.get(&(section.map(Section::to_string), size))?.iter().rev().take(latest);
            Some((section.cloned(), decisions.find(|decided| decided.measurement.config == *entry)?.clone()))
        });
        held.collect()
    }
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
