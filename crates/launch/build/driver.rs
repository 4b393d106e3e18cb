//! Finding the CUDA driver. `xtask` uses this too.

use std::env;
use std::path::PathBuf;
use std::process::Command;

/// `libcuda.so.1`, wherever the dynamic loader would find it.
pub fn driver() -> Option<PathBuf> {
    let named = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    env::split_paths(&named).map(|folder| folder.join("libcuda.so.1")).find(|file| file.is_file()).or_else(|| {
        let cache =
            ["ldconfig", "/sbin/ldconfig"].iter().find_map(|tool| Command::new(tool).arg("-p").output().ok())?;
        let cache = String::from_utf8_lossy(&cache.stdout).into_owned();
        let line = cache.lines().find(|line| line.trim_start().starts_with("libcuda.so.1 ") && line.contains("64"))?;
        Some(line.split_once("=> ")?.1.into())
    })
}
