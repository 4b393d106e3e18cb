//! Tuning a caller's own kernel.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tiletune_job::{Error, Measurement, Work};
use tiletune_space::Space;
use tiletune_tune::{Choice, Fingerprint, Journal, Outcome, Problem, Settings, from_fn, search};
use tiletune_tunecfg::{ConfigFile, Engine, Entry, FileName, Table};

use crate::store::{self, Decision};

/// A kernel of the caller's. A space and a closure get the search, final, journal and table that tiletune's own have.
///
/// ```
/// # mod tiletune { pub use {tiletune_runner::Custom, tiletune_space::Space, tiletune_tune::Outcome}; }
/// use serde::{Deserialize, Serialize};
/// use tiletune::{Custom, Outcome, Space};
///
/// #[derive(Clone, Serialize, Deserialize)]
/// struct Config {
///     unroll: u32,
/// }
///
/// # let folder = tempfile::tempdir()?;
/// # let time_us = |config: &Config, batch_size: u32| f64::from(config.unroll.abs_diff(batch_size) + 1);
/// let space = Space::new(Config { unroll: 1 }).axis("unroll", [1, 2, 4, 8], |config| &mut config.unroll);
/// let kernel = Custom::new("my-sum", [("N", 4096)], "my device", "v1");
/// let table = kernel.tune(&space, &[2, 64], &folder, |config, batch_size| Outcome::timed(time_us(config, batch_size)))?;
/// assert_eq!(table.lookup(50).unwrap().unroll, 8);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Custom {
    /// The table's name, by which a `Catalog` finds it again under [`Engine::Native`].
    pub name: FileName,
    /// What the kernel runs on.
    pub device: String,
    /// Change it when the kernel changes, so that neither the journal's trials nor the table's measured entries are reused.
    pub version: String,
    /// The most configs to try.
    pub budget: usize,
    /// Draws the search's choices.
    pub seed: u64,
}

impl Custom {
    /// `tags` tell the kernel's tables apart. Put the two sizes of a shape first, for `Tuned`.
    pub fn new<K: ToString, V: ToString>(
        kernel: &str,
        tags: impl IntoIterator<Item = (K, V)>,
        device: &str,
        version: &str,
    ) -> Self {
        Self {
            name: FileName::native(kernel, tags),
            device: device.into(),
            version: version.into(),
            budget: 48,
            seed: 0,
        }
    }

    /// The table's file, relative to a save folder.
    pub fn file(&self) -> Result<PathBuf, Error> {
        Ok(self.name.path(Engine::Native, &self.device, None)?)
    }

    /// Searches `space`, whose base config is the default, merges the winners into `save_dir`, and gives the whole table.
    ///
    /// `measure` runs a config once at a batch size, checks its output, and says how that went. Calling this again
    /// resumes from the journal.
    pub fn tune<C: Clone + Serialize + DeserializeOwned>(
        &self,
        space: &Space<C>,
        batch_sizes: &[u32],
        save_dir: impl AsRef<Path>,
        measure: impl FnMut(&C, u32) -> Outcome,
    ) -> Result<Table<C>, Error> {
        let (file, save_dir) = (self.file()?, save_dir.as_ref());
        let journal = Journal::open(store::journal_path(save_dir, &file))?;
        let fingerprint =
            Fingerprint::new().with("device", &self.device).with("kernel", &self.version).with("seed", self.seed);
        let mut settings = Settings::default();
        (settings.seed, settings.budget, settings.lookahead) = (self.seed, self.budget, 1);
        let problems: Vec<_> = batch_sizes.iter().map(|&size| Problem::new(size, space.point(space.base()))).collect();

        let mut evaluator = journal.resume(&fingerprint, space, from_fn(space, measure));
        let summary = search(space, &problems, &settings, &mut evaluator, &mut |_| ())?;
        let measurement = |choice: &Choice| {
            let entry = Entry::from_typed(&space.config(&choice.point))?;
            Ok(Measurement::new(choice.batch_size, entry, choice.timing, choice.default, Work::default()))
        };
        let measurements = summary.choices.iter().map(measurement).collect::<Result<Vec<_>, Error>>()?;
        let table = ConfigFile::update(save_dir.join(file), self.name.format(), |file| {
            let table = file.table_mut(None)?;
            let mut outdated = store::measured(&journal, None, Some(table))?;
            outdated.retain(|_, decided| decided.fingerprint.get("kernel") != Some(&self.version));
            if !measurements.is_empty() {
                let kept = table.iter().filter(|(size, _)| !outdated.contains_key(size));
                *table = kept.map(|(size, entry)| (size, entry.clone())).collect();
            }
            table.merge(measurements.iter().map(|each| (each.batch_size, each.config.clone())), []);
            journal.note(&fingerprint, &Decision::new(None, &format!("{} configs", self.budget), measurements))?;
            Ok::<_, Error>(table.to_typed()?)
        })?;
        match summary.failed.first() {
            Some((size, reason)) => Err(Error::new(format!("no config ran at batch size {size}: {reason}"))),
            None => Ok(table),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Serialize, serde::Deserialize)]
    struct Config {
        rows: usize,
    }

    #[test]
    fn a_new_version_drops_what_the_old_one_measured_and_keeps_what_was_edited() {
        let folder = tempfile::tempdir().unwrap();
        let space = Space::new(Config { rows: 1 }).axis("rows", [1, 2, 4], |config| &mut config.rows);
        let kernel = |version| Custom::new("sum", [("N", 8)], "device", version);
        let tune = |version, sizes: &[u32]| {
            let time = |config: &Config, _| Outcome::timed(10.0 / config.rows as f64);
            let table = kernel(version).tune(&space, sizes, &folder, time).unwrap();
            table.iter().map(|(size, config)| (size, config.rows)).collect::<Vec<_>>()
        };
        tune("v1", &[1, 8]);
        assert_eq!(tune("v1", &[64]), [(1, 4), (8, 4), (64, 4)]);

        let path = folder.path().join(kernel("v1").file().unwrap());
        ConfigFile::update(&path, kernel("v1").name.format(), |file| {
            file.table_mut(None)?.merge([(8, Entry::from_typed(&Config { rows: 2 })?)], []);
            Ok::<_, Error>(())
        })
        .unwrap();
        let before = std::fs::read(&path).unwrap();
        assert!(kernel("v2").tune(&space, &[64], &folder, |_, _| Outcome::timed(f64::NAN)).is_err());
        assert_eq!(std::fs::read(&path).unwrap(), before, "a version that never ran removes nothing");
        assert_eq!(tune("v3", &[64]), [(8, 2), (64, 4)]);
    }
}
