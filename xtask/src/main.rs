//! Project chores: `cargo xtask tune`, `bundle`, `wheel` and `accuracy`.

mod build;
mod bundle;
#[path = "../../crates/launch/build/driver.rs"]
mod driver;

use std::env;
use std::ffi::OsString;
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::Context;

const USAGE: &str = "\
cargo xtask tune [ARGS]       build tiletune, with GPU support if there is a driver, and run `tiletune tune ARGS`
cargo xtask bundle [FOLDER]   pack what a GPU server without Rust needs [default: target/tiletune-bundle]
cargo xtask wheel [ARGS]      build the Python wheel into target/wheels; ARGS go to `maturin build`
cargo xtask accuracy [ARGS]   measure the CPU layer's accuracy on a real model, beside its peers'";

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1);
    let done = match arguments.next().as_ref().and_then(|task| task.to_str()) {
        Some("tune") => tune(arguments),
        Some("bundle") => bundle::bundle(arguments.next().map(Into::into)).map(|()| ExitCode::SUCCESS),
        Some("wheel") => wheel(arguments),
        Some("accuracy") => accuracy(arguments),
        Some("help" | "--help" | "-h") => {
            println!("{USAGE}");
            return ExitCode::SUCCESS;
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    done.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn tune(arguments: impl Iterator<Item = OsString>) -> anyhow::Result<ExitCode> {
    let cuda = driver::driver().map(|driver| build::link_folder(&driver)).transpose()?;
    let executables = build::release(&["--package", "tiletune-cli"], cuda.as_deref())?;
    let tiletune = executables.get("tiletune").context("cargo built no tiletune")?;
    let status = Command::new(tiletune).arg("tune").args(arguments).status().context("cannot run tiletune")?;
    Ok(exit_code(status))
}

fn wheel(arguments: impl Iterator<Item = OsString>) -> anyhow::Result<ExitCode> {
    let arguments: Vec<_> = arguments.collect();
    let profile = arguments.windows(2).find(|pair| pair[0] == "--profile").map(|pair| pair[1].as_os_str());
    let cuda = build::cuda_folder()?;
    build::python_libraries(profile.unwrap_or("release".as_ref()), Some(&cuda))?;
    let mut maturin = build::builder("maturin");
    maturin.arg("build").args(arguments).current_dir(build::workspace()).env("CUDA_LIBRARY_PATH", cuda);
    Ok(exit_code(maturin.status().context("cannot run maturin; `pip install maturin` installs it")?))
}

fn accuracy(arguments: impl Iterator<Item = OsString>) -> anyhow::Result<ExitCode> {
    let folder = build::python_libraries("release".as_ref(), None)?;
    let others = env::var_os("PYTHONPATH").unwrap_or_default();
    let path = env::join_paths([folder.clone()].into_iter().chain(env::split_paths(&others)))?;
    let mut python = Command::new("python3");
    python.arg(folder.join("benches/accuracy.py")).args(arguments).env("PYTHONPATH", path);
    Ok(exit_code(python.status().context("cannot run python3")?))
}

fn exit_code(status: ExitStatus) -> ExitCode {
    status.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}
