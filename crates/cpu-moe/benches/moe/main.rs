//! Benchmarks of the whole layer. Each fails if an output is wrong. measurements/cpu-moe.md explains the method.

mod cells;
mod drivers;
mod paths;
mod peers;
mod saved;

use anyhow::{Result, bail};
use clap::{CommandFactory, Parser, Subcommand};
use tiletune_cpu_moe::{Bench, Config};
use tiletune_tune::{Effort, Outcome, Timing};

/// Times the CPU expert layer, and prints Markdown tables.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    mode: Option<Mode>,
    /// Added by `cargo bench`.
    #[arg(long, global = true, hide = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Mode {
    /// Times two models, in int8 and int4, at 1, 32 and 1024 tokens. A plain `cargo bench` runs this.
    Cells(cells::Cells),
    /// Times the same cells in turn with ggml, PyTorch and kt-kernel.
    Peers(peers::Arguments),
    /// Checks and times each instruction-set path, then measures how the fastest scales with threads.
    Paths(paths::Arguments),
    /// Saves the cells' layers, and times opening them from the page cache.
    Saved(cells::Cells),
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    match arguments.mode {
        Some(Mode::Cells(cells)) => cells::run(&cells),
        Some(Mode::Peers(arguments)) => peers::run(&arguments),
        Some(Mode::Paths(arguments)) => paths::run(&arguments),
        Some(Mode::Saved(cells)) => saved::run(&cells),
        None if arguments.bench => cells::run(&cells::Cells::parse_from(["cells"])),
        None => Ok(Arguments::command().print_help()?),
    }
}

/// Fails if the config cannot run, or if its output is wrong.
fn time(bench: &mut Bench, config: Config, tokens: u32, effort: Effort) -> Result<Timing> {
    match bench.measure(&[config], tokens, effort)?.remove(0) {
        Outcome::Timed(timing) => Ok(timing),
        failure => bail!("{} on {tokens} tokens: {}", config.path, failure.reason().unwrap_or_default()),
    }
}

/// Three significant digits, or all that come before the point.
fn digits(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize)
}

fn print_header(columns: &[&str]) {
    println!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
