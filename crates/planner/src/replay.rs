//! The search, replayed on a recorded landscape.

use std::path::Path;

use tiletune_family::{Families, Recording};
use tiletune_job::Error;
use tiletune_tune::{Replay, Settings};

pub fn replay(families: Families, csv: &Path, seed: u64, budget: usize) -> Result<Replay, Error> {
    let mut settings = Settings::default();
    (settings.seed, settings.budget) = (seed, budget);
    if budget == 0 {
        return Err(Error::usage("--budget has 0, but a search needs at least one config"));
    }
    replay_with(families, csv, &settings)
}

pub fn replay_with(families: Families, csv: &Path, settings: &Settings) -> Result<Replay, Error> {
    let examples = families.iter().flat_map(|family| family.landscape_examples());
    let recording = Recording::read(csv, settings, examples.copied().collect())?;
    families
        .iter()
        .find(|family| recording.is_like(family.landscape_examples()))
        .ok_or_else(|| recording.unnamed())?
        .replay(&recording)
}
