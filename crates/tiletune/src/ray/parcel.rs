//! What goes up to a job and what comes back. Both ends are one release, so neither is a public format.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Cursor, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::{Error, Job, Plan, Task, TaskReport, Timeline, merge, store};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Names in a job's working folder.
pub const ORDER: &str = "order.json";
pub const SAVE_DIR: &str = "tuned";
const MODEL_DIR: &str = "model";
/// A model's config and its companions, of all that may lie in its folder.
const MODEL_FILES: [&str; 5] =
    ["config.json", "llm_config.json", "hf_quant_config.json", "quantize_config.json", "quant_config.json"];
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

/// The working folder of a job, zipped: its order, a model that is on this disk, and the save folder as it now stands.
pub fn pack(job: &Job, mut order: Order) -> Result<Vec<u8>, Error> {
    let mut files: Vec<(PathBuf, PathBuf)> = Vec::new();
    let model = job.model.as_deref().map(Path::new);
    if let Some(model) = model.filter(|path| path.is_file() || MODEL_FILES.iter().any(|at| path.join(at).is_file())) {
        let own_name = model.file_name().filter(|_| model.is_file()).map(PathBuf::from);
        let folder = if own_name.is_some() { model.parent().unwrap_or(model) } else { model };
        let names: BTreeSet<PathBuf> = MODEL_FILES.iter().map(PathBuf::from).chain(own_name.clone()).collect();
        files.extend(names.iter().map(|name| (Path::new(MODEL_DIR).join(name), folder.join(name))));
        order.model = Some(Path::new(MODEL_DIR).join(own_name.unwrap_or_default()).to_string_lossy().into_owned());
    }
    for file in
        store::files(&job.save_dir)?.into_iter().flat_map(|file| [store::journal_path(Path::new(""), &file), file])
    {
        files.push((Path::new(SAVE_DIR).join(&file), job.save_dir.join(file)));
    }

    let mut contents = vec![(PathBuf::from(ORDER), serde_json::json!(order).to_string().into_bytes())];
    for (name, path) in files {
        match fs::read(&path) {
            Ok(bytes) => contents.push((name, bytes)),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(Error::io("read", &path)(cause)),
        }
    }
    zipped(&contents).map_err(|cause| Error::new(format!("cannot pack the save folder for Ray: {cause}")))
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
    merge::merge_file(source.path(), save_dir, file).map(drop)
}
