//! Whether an engine would find a config file, load it, and make sense of it. It needs no GPU.

mod release;

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;
use tiletune_family::{ConfigUse, Definition, Families, Fault, Level};
use tiletune_job::{Error, Job, Precision};
use tiletune_planner::Planner;
use tiletune_runner::folder::{Listing, NO_FILE, shown};
use tiletune_tunecfg::{ConfigFile, Engine, FileName, STANDARD_BATCH_SIZES, Table};

pub(crate) use release::Release;

/// How many folders down files are sought.
const DEEPEST: usize = 15;

/// One file's result in a [`check`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Checked {
    /// The file.
    #[serde(serialize_with = "shown")]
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

pub fn check(families: Families, paths: &[PathBuf], engine: Engine, dtype: Precision) -> Result<Vec<Checked>, Error> {
    check_all(families, paths, engine, dtype, None)
}

pub fn check_for(families: Families, job: &Job, paths: &[PathBuf]) -> Result<Vec<Checked>, Error> {
    let engine = job.engine.ok_or_else(|| Error::usage("give --engine, or the server's command after --"))?;
    check_all(families, paths, engine, job.dtype, Some(&Release::new(&Planner::new(families, job), engine)))
}

fn check_all(
    families: Families,
    paths: &[PathBuf],
    engine: Engine,
    dtype: Precision,
    release: Option<&Release>,
) -> Result<Vec<Checked>, Error> {
    let (mut files, mut passed_over) = (Vec::new(), Vec::new());
    for path in paths {
        match fs::metadata(path) {
            Ok(found) if found.is_file() => files.push(path.clone()),
            Ok(found) if found.is_dir() => {
                let listing = Listing::new(path, DEEPEST, None)?;
                let json = listing.files.iter().filter(|file| file.extension().is_some_and(|end| end == "json"));
                files.extend(json.map(|file| path.join(file)));
                passed_over.extend(listing.passed_over.into_iter().map(|(odd, why)| (path.join(odd), why)));
            }
            Ok(_) => passed_over.push((path.clone(), NO_FILE.into())),
            Err(cause) if path.is_symlink() => passed_over.push((path.clone(), cause.to_string())),
            Err(cause) => return Err(Error::io("read", path)(cause)),
        }
    }
    if files.is_empty() {
        let paths: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
        let odd = passed_over.first().map(|(path, why)| format!("; {} was passed over: {why}", path.display()));
        return Err(Error::new(format!("there are no JSON files in {}{}", paths.join(", "), odd.unwrap_or_default())));
    }
    let passed_over = passed_over.into_iter().map(|(path, why)| Checked {
        path,
        problems: vec![Problem { level: Level::Warning, message: format!("passed over: {why}") }],
    });
    let checked =
        files.into_iter().map(|path| Checked { problems: problems(families, &path, engine, dtype, release), path });
    Ok(checked.chain(passed_over).collect())
}

/// The first reason why `engine` could not use a file, whichever dtype it is for.
pub(crate) fn first_error(
    families: Families,
    path: &Path,
    engine: Engine,
    release: Option<&Release>,
) -> Option<String> {
    problems(families, path, engine, Precision::Int8W8a8, release)
        .into_iter()
        .find(|problem| problem.level == Level::Error)
        .map(|problem| problem.message)
}

fn problems(
    families: Families,
    path: &Path,
    engine: Engine,
    dtype: Precision,
    release: Option<&Release>,
) -> Vec<Problem> {
    let error = |message| Problem { level: Level::Error, message };
    let warning = |message| Problem { level: Level::Warning, message };
    let text = path.file_name().unwrap_or_default().to_string_lossy();
    let (name, file) = (FileName::parse(engine, &text), ConfigFile::read(path));
    // The engines keep other kernels' tables in the same folders.
    let foreign = !text.contains('=') && file.is_err() && tiletune_tunecfg::json::read(path).is_ok();
    if foreign || text.contains("backend=") || families.iter().any(|family| family.is_lookalike(&text)) {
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
    let family = families.owner(&name);
    problems.extend(misplaced(family, path, &name, engine, &device));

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
    let beside = |other: &FileName| ConfigFile::read(path.with_file_name(other.render(engine, &device).ok()?)).ok();
    let whole = family.and_then(|family| family.judge_file(&name, &file, &beside).err());
    problems.extend(whole.map(|Fault { level, reason }| Problem { level, message: reason }));
    let used = ConfigUse::new(engine, &name, &device, dtype);
    let keys = release.zip(family).map(|(release, family)| release.keys(family, &used)).transpose();
    let keys = keys.unwrap_or_else(|why| {
        problems.push(warning(why));
        None
    });
    let by_steps = engine != Engine::Native && family.is_some_and(|family| family.name().is_keyed_by_steps());
    for (section, table) in file.tables() {
        let at = |message: String| section.map_or_else(|| message.clone(), |section| format!("{section}: {message}"));
        let mut faults: Vec<(Fault, Vec<String>)> = Vec::new();
        for (size, entry) in table.iter() {
            let judge = |entry: &_| family.map_or(Ok(()), |family| family.judge(&used, section, size, entry));
            let Err(fault) = keys.as_ref().map_or_else(|| judge(entry), |keys| keys.judge(entry, judge)) else {
                continue;
            };
            match faults.iter_mut().find(|(known, _)| *known == fault) {
                Some((_, sizes)) => sizes.push(size.to_string()),
                None => faults.push((fault, vec![size.to_string()])),
            }
        }
        problems.extend(faults.into_iter().map(|(Fault { level, reason }, sizes)| Problem {
            level,
            message: at(format!("the entry at {} {reason}", sizes.join(", "))),
        }));
        problems.extend(doubts(by_steps, table).map(at).map(warning));
    }
    problems
}

/// SGLang looks for some files only in folders that are named for a version of Triton.
fn misplaced(
    family: Option<&dyn Definition>,
    path: &Path,
    name: &FileName,
    engine: Engine,
    device: &str,
) -> Option<Problem> {
    let proper = name.path(engine, device, Some("0.0.0")).ok()?;
    let versions = proper.parent()?.parent()?;
    let path = std::path::absolute(path).ok()?;
    let folder = path.parent().filter(|folder| folder.parent().is_some_and(|above| above.ends_with(versions)));
    let version = folder.and_then(|folder| folder.file_name()?.to_str()?.strip_prefix("triton_"));
    let Some(version) = version else {
        let message = format!("{engine} looks for it only in a folder {}/triton_X_Y_Z", versions.display());
        return Some(Problem { level: Level::Warning, message });
    };
    let crashes = family.is_some_and(Definition::parses_triton_folders)
        && version.split('_').any(|part| part.parse::<u32>().is_err());
    let message = format!(
        "the folder name {:?} is not all numbers, which crashes this loader of {engine}",
        format!("triton_{version}")
    );
    crashes.then_some(Problem { level: Level::Error, message })
}

fn doubts(by_steps: bool, table: &Table) -> impl Iterator<Item = String> {
    let is_far =
        |&size: &u32| table.nearest(size).is_some_and(|(key, _)| key.max(size) > key.min(size).saturating_mul(2));
    let far = STANDARD_BATCH_SIZES.iter().filter(|size| by_steps && is_far(size)).count();
    let sparse = (far > 0)
        .then(|| format!("{far} standard batch sizes would take an entry for one over twice as large or small"));
    let unsorted =
        (!table.is_ascending()).then(|| "its batch sizes are not in order, so ties may go to the larger".to_owned());
    sparse.into_iter().chain(unsorted)
}
