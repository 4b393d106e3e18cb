//! What goes up to a job and what comes back. Both ends are one release, so neither is a public format.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io::{self, Cursor, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tiletune_job::{Error, Job, Plan, Task, TaskReport, Timeline};
use tiletune_runner::{merge_file, store};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Names in a job's working folder.
pub const ORDER: &str = "order.json";
pub const SAVE_DIR: &str = "tuned";
pub const LOG: &str = "server.log";
const MODEL_DIR: &str = "model";
/// A model's config and its companions, of all that may lie in its folder.
const MODEL_FILES: [&str; 8] = [
    "config.json",
    "params.json",
    "model.safetensors.index.json",
    "consolidated.safetensors.index.json",
    "llm_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
];
/// The limit of the safetensors format.
const MOST_HEADER_BYTES: u64 = 100_000_000;
/// Starts each line of a job's log that is a [`Message`].
pub const MARK: &str = "@tiletune ";

/// One shard's work.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub version: String,
    pub arguments: Vec<String>,
    pub shard: [u32; 2],
    pub cpus: u32,
    /// The command takes this from the environment, which does not travel.
    pub vae_tokens: u32,
    /// Where the model is in the working folder, if it came along.
    pub model: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// With the plan of all shards together, and this one's forecast.
    Started {
        plan: Plan,
        expected_s: f64,
    },
    Progress {
        task: Task,
        phase: String,
        done: f64,
    },
    Warning(String),
    /// With the text of the task's config file and journal, if it saved anything.
    Finished {
        report: TaskReport,
        saved: Option<[String; 2]>,
    },
    Ended(Timeline),
    Refused {
        reason: String,
        usage: bool,
    },
}

/// The working folder of a job, zipped: its order, a model that is on this disk, a log's warnings, and the save folder
/// as it now stands.
pub fn pack(job: &Job, mut order: Order) -> Result<Vec<u8>, Error> {
    let mut files: Vec<(PathBuf, PathBuf)> = Vec::new();
    let mut contents =
        Vec::from_iter(job.parsed_log()?.map(|log| (PathBuf::from(LOG), log.warnings.clone().into_bytes())));
    let model = job.model.as_deref().map(Path::new);
    if let Some(model) = model.filter(|path| path.is_file() || MODEL_FILES.iter().any(|at| path.join(at).is_file())) {
        let own_name = model.file_name().filter(|_| model.is_file()).map(PathBuf::from);
        let folder = if own_name.is_some() { model.parent().unwrap_or(model) } else { model };
        let names: BTreeSet<PathBuf> = MODEL_FILES.iter().map(PathBuf::from).chain(own_name.clone()).collect();
        files.extend(
            names
                .iter()
                .filter(|name| folder.join(name).is_file())
                .map(|name| (Path::new(MODEL_DIR).join(name), folder.join(name))),
        );
        contents.extend(headers(folder).map(|(name, header)| (Path::new(MODEL_DIR).join(name), header)));
        order.model = Some(Path::new(MODEL_DIR).join(own_name.unwrap_or_default()).to_string_lossy().into_owned());
    }
    for file in
        store::usable(&job.save_dir)?.0.into_iter().flat_map(|file| [store::journal_path(Path::new(""), &file), file])
    {
        files.push((Path::new(SAVE_DIR).join(&file), job.save_dir.join(file)));
    }

    contents.push((PathBuf::from(ORDER), serde_json::json!(order).to_string().into_bytes()));
    for (name, path) in files {
        match fs::read(&path) {
            Ok(bytes) => contents.push((name, bytes)),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(Error::io("read", &path)(cause)),
        }
    }
    zipped(&contents).map_err(|cause| Error::new(format!("cannot pack the save folder for Ray: {cause}")))
}

/// The safetensors files of a folder without their weights, so that a node plans as this machine would.
fn headers(folder: &Path) -> impl Iterator<Item = (OsString, Vec<u8>)> {
    let entries = Path::new(".").join(folder).read_dir().into_iter().flatten().flatten();
    let entries = entries.filter(|entry| entry.path().is_file() && entry.file_name().to_str().is_some());
    entries.filter(|entry| entry.path().extension().is_some_and(|end| end == "safetensors")).filter_map(|entry| {
        let (mut file, mut length) = (fs::File::open(entry.path()).ok()?, [0; 8]);
        file.read_exact(&mut length).ok()?;
        let mut header = length.to_vec();
        file.take(u64::from_le_bytes(length).min(MOST_HEADER_BYTES)).read_to_end(&mut header).ok()?;
        Some((entry.file_name(), header))
    })
}

fn zipped(contents: &[(PathBuf, Vec<u8>)]) -> zip::result::ZipResult<Vec<u8>> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in contents {
        zip.start_file_from_path(name, SimpleFileOptions::default().compression_method(CompressionMethod::Stored))?;
        zip.write_all(bytes)?;
    }
    Ok(zip.finish()?.into_inner())
}

/// Merges a config file and its journal, as a job sent them, into the save folder.
pub fn deliver(save_dir: &Path, file: &Path, [config, journal]: &[String; 2]) -> Result<(), Error> {
    if !store::could_be_saved(file) {
        return Err(Error::new(format!("{file:?} is not the name of a config file in a save folder")));
    }
    let unwritable = |cause| Error::new(format!("cannot write a temporary copy of {}: {cause}", file.display()));
    let source = tempfile::tempdir().map_err(unwritable)?;
    for (path, text) in [(source.path().join(file), config), (store::journal_path(source.path(), file), journal)] {
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, text)).map_err(unwritable)?;
    }
    merge_file(source.path(), save_dir, file).map(drop)
}
