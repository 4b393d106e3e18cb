//! Whether an engine would find a config file, load it, and make sense of it. It needs no GPU and no engine.

mod entry;

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;
use tiletune_tunecfg::STANDARD_BATCH_SIZES;

use crate::{ConfigFile, Engine, Error, FileName, Precision, Table};
use entry::Launcher;

/// Below this many folders, a search for files is lost in a loop of links.
const DEEPEST: usize = 16;

/// One file's result in a [`check`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Checked {
    /// The file.
    pub path: PathBuf,
    /// Empty if all is well.
    pub problems: Vec<Problem>,
}

impl Checked {
    /// Whether any of its problems is an error.
    pub fn has_errors(&self) -> bool {
        self.problems.iter().any(|problem| problem.level == Level::Error)
    }
}

/// Something that is wrong with a file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Problem {
    /// How bad it is.
    pub level: Level,
    /// What it is, in one line.
    pub message: String,
}

/// How bad a [`Problem`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Level {
    /// The engine would not find the file, fail on it, or compute wrong results with it.
    Error,
    /// It works, but perhaps not as meant.
    Warning,
}

/// Checks these files, and the JSON files in these folders, as `engine` would read them. `dtype` matters only if it is
/// `int8_w8a8`, whose files vLLM names as it does 16-bit ones.
pub fn check(paths: &[PathBuf], engine: Engine, dtype: Precision) -> Result<Vec<Checked>, Error> {
    let mut files = Vec::new();
    for path in paths {
        list(path, 0, &mut files).map_err(Error::io("read", path))?;
    }
    if files.is_empty() {
        let paths: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
        return Err(Error::new(format!("there are no JSON files in {}", paths.join(", "))));
    }
    Ok(files.into_iter().map(|path| Checked { problems: problems(&path, engine, dtype), path }).collect())
}

/// The first reason why `engine` could not use a file, whichever dtype it is for.
pub(crate) fn first_error(path: &Path, engine: Engine) -> Option<String> {
    problems(path, engine, Precision::Int8W8a8)
        .into_iter()
        .find(|problem| problem.level == Level::Error)
        .map(|problem| problem.message)
}

fn list(path: &Path, depth: usize, files: &mut Vec<PathBuf>) -> std::io::Result<()> {
    if !fs::metadata(path)?.is_dir() {
        files.push(path.to_owned());
    } else if depth < DEEPEST {
        let mut entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
        entries.retain(|entry| entry.is_dir() || entry.extension().is_some_and(|extension| extension == "json"));
        entries.sort();
        entries.iter().try_for_each(|entry| list(entry, depth + 1, files))?;
    }
    Ok(())
}

fn problems(path: &Path, engine: Engine, dtype: Precision) -> Vec<Problem> {
    let error = |message| Problem { level: Level::Error, message };
    let warning = |message| Problem { level: Level::Warning, message };
    let text = path.file_name().unwrap_or_default().to_string_lossy();
    let (name, file) = (FileName::parse(engine, &text), ConfigFile::read(path));
    // The engines keep other kernels' tables in the same folders.
    let foreign = !text.contains('=') && file.is_err() && tiletune_tunecfg::json::read(path).is_ok();
    if foreign || text.contains("backend=") || text.starts_with("N=") && !text.contains("dtype=fp8_w8a8,") {
        return vec![warning("it is named for a kernel that tiletune does not know, and was not checked".into())];
    }
    if engine != Engine::Native && FileName::parse(Engine::Native, &text).is_ok() {
        return vec![warning("it is for tiletune's own kernels; check it with --engine native".into())];
    }
    let mut problems: Vec<_> = [name.as_ref().err(), file.as_ref().err()]
        .into_iter()
        .flatten()
        .map(|fault| error(fault.to_string()))
        .collect();
    let Ok(file) = file else { return problems };
    if engine != Engine::Native {
        problems.extend(file.quirks().iter().map(|quirk| match quirk.kind.stops_loader() {
            true => error(format!("{engine} cannot load it: {quirk}")),
            false => error(format!("{engine} loads it, but cannot use the value as a size: {quirk}")),
        }));
    }
    let Ok((name, device)) = name else { return problems };
    problems.extend(misplaced(path, &name, engine, &device));

    let empty = file.tables().all(|(_, table)| table.is_empty());
    if !empty && file.format() != name.format() {
        problems.push(error(format!(
            "its contents are in the {} format, and its name calls for the {} one",
            file.format(),
            name.format()
        )));
    }
    if file.triton_version().is_some() && !name.takes_triton_version(engine) {
        problems.push(error(format!("the key triton_version crashes this loader of {engine}")));
    }
    if empty {
        problems.push(warning("it has no entries".into()));
    }
    let launcher = Launcher::new(engine, &name, &device, dtype);
    for (section, table) in file.tables() {
        let at = |message: String| section.map_or_else(|| message.clone(), |section| format!("{section}: {message}"));
        let mut faults: Vec<((Level, String), Vec<String>)> = Vec::new();
        for (size, entry) in table.iter() {
            let Some(fault) = launcher.judge(size, section.map(|section| section.k), entry) else { continue };
            match faults.iter_mut().find(|(known, _)| *known == fault) {
                Some((_, sizes)) => sizes.push(size.to_string()),
                None => faults.push((fault, vec![size.to_string()])),
            }
        }
        problems.extend(faults.into_iter().map(|((level, reason), sizes)| Problem {
            level,
            message: at(format!("the entry at {} {reason}", sizes.join(", "))),
        }));
        problems.extend(doubts(&name, table).map(at).map(warning));
    }
    problems
}

/// SGLang looks for some files only in folders that are named for a version of Triton.
fn misplaced(path: &Path, name: &FileName, engine: Engine, device: &str) -> Option<Problem> {
    let proper = name.path(engine, device, Some("0.0.0")).ok()?;
    let versions = proper.parent()?.parent()?;
    let path = std::path::absolute(path).ok()?;
    let folder = path.parent().filter(|folder| folder.parent().is_some_and(|above| above.ends_with(versions)));
    let version = folder.and_then(|folder| folder.file_name()?.to_str()?.strip_prefix("triton_"));
    let Some(version) = version else {
        let message = format!("{engine} looks for it only in a folder {}/triton_X_Y_Z", versions.display());
        return Some(Problem { level: Level::Warning, message });
    };
    let crashes =
        matches!(name, FileName::FusedMoe { .. }) && version.split('_').any(|part| part.parse::<u32>().is_err());
    let message = format!(
        "the folder name {:?} is not all numbers, which crashes this loader of {engine}",
        format!("triton_{version}")
    );
    crashes.then_some(Problem { level: Level::Error, message })
}

fn doubts(name: &FileName, table: &Table) -> impl Iterator<Item = String> {
    let by_tokens = matches!(name, FileName::W8a8 { .. } | FileName::FusedMoe { .. });
    let is_far =
        |&size: &u32| table.nearest(size).is_some_and(|(key, _)| key.max(size) > key.min(size).saturating_mul(2));
    let far = STANDARD_BATCH_SIZES.iter().filter(|size| by_tokens && is_far(size)).count();
    let sparse = (far > 0)
        .then(|| format!("{far} standard batch sizes would take an entry for one over twice as large or small"));
    let unsorted =
        (!table.is_ascending()).then(|| "its batch sizes are not in order, so ties may go to the larger".to_owned());
    sparse.into_iter().chain(unsorted)
}
