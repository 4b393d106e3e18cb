//! What a save folder knows of servers: their engines' answers, their races and their proofs, in one journal.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tiletune_engines::Kernel;
use tiletune_job::Error;
use tiletune_prove::Proof;
use tiletune_runner::store;
use tiletune_tune::{Fingerprint, Journal};

use super::race::RaceRecord;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    /// The engine's default kernels, by file.
    Asked(BTreeMap<PathBuf, Kernel>),
    Raced(RaceRecord),
    /// `applied` is a hash of the flags and the files that the tuned side had.
    Proved {
        applied: String,
        proof: Box<Proof>,
    },
    /// One that a later release wrote.
    #[serde(untagged)]
    Other(serde_json::Value),
}

pub fn folder(save_dir: &Path) -> PathBuf {
    save_dir.join(store::JOURNALS)
}

pub fn path(save_dir: &Path) -> PathBuf {
    folder(save_dir).join("servers.jsonl")
}

pub fn add(save_dir: &Path, server: &Fingerprint, record: &Record) -> Result<(), Error> {
    Ok(Journal::open(path(save_dir))?.note(server, record)?)
}

/// One server's records, the latest first. A proof holds for the same files under other settings too.
pub fn of(save_dir: &Path, server: &Fingerprint) -> Result<Vec<Record>, Error> {
    let holds = |(own, record): &(Fingerprint, Record)| match record {
        Record::Proved { .. } => ["engine", "device", "model"].iter().all(|fact| own.get(fact) == server.get(fact)),
        _ => own == server,
    };
    let all = Journal::read(path(save_dir))?.notes()?;
    Ok(all.into_iter().rev().filter(holds).map(|(_, record)| record).collect())
}
