//! Hashes the layer's source and the compiler's version, so that a journal never reuses times of another build.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

fn hash_folder(folder: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        if path.is_dir() { hash_folder(&path, hasher)? } else { fs::read(path)?.hash(hasher) }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    hash_folder(Path::new("src"), &mut hasher)?;
    Command::new(env::var_os("RUSTC").unwrap_or("rustc".into())).arg("--version").output()?.stdout.hash(&mut hasher);
    println!("cargo::rerun-if-changed=src\ncargo::rustc-env=BUILD_DIGEST={:016x}", hasher.finish());
    Ok(())
}
