//! A save folder's results, with what it knows of servers.

use std::collections::HashSet;
use std::path::Path;

use tiletune_job::{Error, Report};
use tiletune_tune::Journal;

use super::choices;
use super::record::{self, Record};

/// What a save folder's journals say of its files and of servers.
pub fn results(save_dir: &Path) -> Result<Report, Error> {
    tiletune_runner::results(save_dir, |report| add_records(save_dir, report))
}

/// Adds the races that were run with the files as they are now, and the proofs.
fn add_records(save_dir: &Path, report: &mut Report) -> Result<(), Error> {
    let mut seen = HashSet::new();
    for (server, record) in Journal::read(record::path(save_dir))?.notes()?.into_iter().rev() {
        match record {
            Record::Raced(raced)
                if seen.insert((server.clone(), raced.race.family.to_string())) && raced.is_current(save_dir) =>
            {
                raced.add_to(report);
            }
            Record::Proved { applied, proof } if seen.insert((server, applied.clone())) => report.proofs.push(*proof),
            _ => {}
        }
    }
    let mut choices = choices::read(save_dir)?;
    choices.retain(|choice| choice.is_current(save_dir));
    choices::add_to(report, &choices);
    Ok(())
}
