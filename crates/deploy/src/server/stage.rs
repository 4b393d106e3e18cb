//! A folder for an engine's variable to name: the tuned files, among all that the server would have found without them.
//!
//! It lies in the cache under a hash of its contents, so it never changes under a running server.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tiletune_job::Error;

/// SGLang's files lie in a folder for each version of Triton, inside one more.
const DEEPEST: usize = 2;

/// The JSON files of `root/folder`, by path in `root`.
fn collect(root: &Path, folder: &Path, depth: usize, files: &mut BTreeMap<PathBuf, Vec<u8>>) {
    for entry in fs::read_dir(root.join(folder)).into_iter().flatten().flatten() {
        let (file, path) = (folder.join(entry.file_name()), entry.path());
        if path.is_dir() && depth > 0 {
            collect(root, &file, depth - 1, files);
        } else if path.is_file() && file.extension().is_some_and(|extension| extension == "json") {
            files.extend(fs::read(path).map(|contents| (file, contents)));
        }
    }
}

/// `hidden` is the folder that the variable will hide.
pub fn stage(cache_dir: &Path, save_dir: &Path, tuned: &[&PathBuf], hidden: Option<&Path>) -> Result<PathBuf, Error> {
    let mut files = BTreeMap::new();
    match hidden.zip(tuned.first()) {
        Some((hidden, file)) if file.iter().count() > 1 => {
            collect(hidden, &file.iter().take(1).collect::<PathBuf>(), DEEPEST - 1, &mut files);
        }
        Some((hidden, _)) => collect(hidden, Path::new(""), 0, &mut files),
        None => {}
    }
    files.retain(|file, _| tuned.iter().all(|own| own.file_name() != file.file_name()));
    for &file in tuned {
        let path = save_dir.join(file);
        files.insert(file.clone(), fs::read(&path).map_err(Error::io("read", &path))?);
    }
    let all = files.iter().flat_map(|(file, contents)| [file.as_os_str().as_encoded_bytes(), contents]);
    let parent = std::path::absolute(cache_dir.join("served")).map_err(Error::io("find", cache_dir))?;
    let folder = parent.join(tiletune_gpu_bench::digest(&all.collect::<Vec<_>>().concat()));
    for (file, contents) in &files {
        let path = folder.join(file);
        if fs::read(&path).ok().as_ref() != Some(contents) {
            tiletune_tunecfg::replace_file(&path, contents)?;
        }
    }
    Ok(folder)
}
