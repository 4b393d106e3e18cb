//! Lists the config files of `configs/` for the `embedded` feature.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn list(folder: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            list(&path, files)?;
        } else if path.extension().is_some_and(|extension| extension == "json") {
            files.push(path);
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_EMBEDDED").is_none() {
        return Ok(());
    }
    println!("cargo::rerun-if-changed=configs");
    let mut files = Vec::new();
    list(Path::new("configs"), &mut files)?;
    files.sort();
    // The list may be used again by a checkout in another place, so its paths are relative.
    let item = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default();
        format!("({name:?}, include_bytes!(concat!(env!(\"CARGO_MANIFEST_DIR\"), '/', {path:?}))),\n")
    };
    let out = Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("embedded.rs");
    fs::write(out, format!("&[\n{}]\n", files.iter().map(item).collect::<String>()))
}
