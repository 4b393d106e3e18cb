//! Lets the `cuda` feature link where there is a driver and no toolkit. The linker wants `libcuda.so`, and a driver may
//! install only `libcuda.so.1`.

mod driver;

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-env-changed=CUDA_LIBRARY_PATH");
    if let Some(library) = env::var_os("CARGO_FEATURE_CUDA").and_then(|_| driver::driver()) {
        let folder = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
        fs::remove_file(folder.join("libcuda.so")).ok();
        #[cfg(unix)]
        std::os::unix::fs::symlink(std::path::absolute(library)?, folder.join("libcuda.so"))?;
        println!("cargo::rustc-link-search=native={}", folder.display());
    }
    Ok(())
}
