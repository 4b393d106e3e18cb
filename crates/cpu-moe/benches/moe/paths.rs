//! Each instruction-set path checked and timed, and the scaling with threads, in a short run.
//!
//! Rows are printed as they are measured, the most telling first, so a run that is cut short still says something.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use tiletune_cpu_moe::{Batch, Bench, Config, Expert, Layer, Options, Path, Pool, Quant, Shape, Task};
use tiletune_cpu_moe::{bf16, processor_name};
use tiletune_tune::Effort;

use crate::cells::Model;
use crate::{digits, print_header, time};

const QUANTS: [Quant; 2] = [Quant::Int8, Quant::INT4];
const TOKENS: [u32; 3] = [1, 32, 1024];

#[derive(Args)]
pub struct Arguments {
    /// No row is started after this many seconds.
    #[arg(long, default_value_t = 22)]
    seconds: u64,
    /// The most threads. By default, all that the process may use, up to 16.
    #[arg(long)]
    threads: Option<usize>,
    /// Paths to leave out.
    #[arg(long, value_delimiter = ',')]
    skip: Vec<Path>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(arguments.seconds);
    let threads = arguments.threads.unwrap_or_else(|| Pool::available_threads().min(16));
    println!("{}, {threads} threads\n", processor_name());
    let mut differing = Vec::new();
    for &path in Path::ALL.iter().filter(|path| !arguments.skip.contains(path)) {
        match path.check() {
            Err(reason) => println!("- {reason}"),
            Ok(()) if agrees_with_portable(path, threads)? => println!("- {path} gives the portable path's bits"),
            Ok(()) => {
                println!("- {path} DIFFERS from the portable path");
                differing.push(path);
            }
        }
    }

    let mut benches = Vec::new();
    for quant in QUANTS {
        let mut task = Task::new(Model::Qwen.shape()?, quant);
        task.threads = threads;
        benches.push((task.bench(TOKENS[2])?, task));
    }
    let paths: Vec<_> =
        Path::available().filter(|path| !differing.contains(path) && !arguments.skip.contains(path)).collect();
    ensure!(!paths.is_empty(), "no path is left to time");
    let counts = (0..usize::BITS).map(|power| 1 << power).take_while(|&count| count < threads);
    let (fast, slow) = paths.split_at(paths.len().min(2));
    let rows = (fast.iter().map(|&path| (path, threads)))
        .chain(counts.map(|count| (paths[0], count)))
        .chain(slow.iter().map(|&path| (path, threads)));

    println!("\n{}, default configs; error against f32 arithmetic\n", Model::Qwen.title());
    let columns = ["1 token (ms)", "GB/s", "32 tokens (ms)", "GB/s", "1024 tokens (ms)", "GOP/s", "Error"];
    print_header(&[&["Path", "Threads", "Weights"], &columns[..]].concat());
    for (path, threads) in rows {
        for (bench, task) in &mut benches {
            let figures =
                if Instant::now() < deadline { row(bench, task, path, threads)? } else { "no time left".into() };
            println!("| {path} | {threads} | {} | {figures} |", task.quant);
        }
    }
    ensure!(differing.is_empty(), "these paths gave wrong results: {differing:?}");
    Ok(())
}

fn row(bench: &mut Bench, task: &Task, path: Path, threads: usize) -> Result<String> {
    let (mut figures, mut error) = (Vec::new(), 0.0_f64);
    for tokens in TOKENS {
        // Long calls are steady, and on a narrow path three of them would take much of the run.
        let effort = if tokens > 32 && path == Path::Portable { Effort::Screen } else { Effort::Compare };
        let timing = time(bench, Config::new(task.shape, path, threads), tokens, effort)?;
        let rates = task.rates(tokens, timing.median_us);
        figures
            .extend([timing.median_us / 1e3, if tokens > 32 { rates.gop_per_s } else { rates.gb_per_s }].map(digits));
        error = error.max(timing.error);
    }
    Ok(format!("{} | {error:.3}", figures.join(" | ")))
}

/// On a ragged layer, at token counts around each tile height, with sums kept in registers and spilt between passes.
fn agrees_with_portable(path: Path, threads: usize) -> Result<bool> {
    let (shape, pool) = (Shape::new(2, 330, 150, 2)?, Pool::new(threads)?);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut values = |len: usize| (0..len).map(|_| bf16::from_f32(rng.f32() - 0.5)).collect::<Vec<_>>();
    for quant in QUANTS {
        let mut layer = Layer::new(shape, quant, &pool, &Options::default())?;
        for index in 0..shape.experts() {
            let [gate, up, down] = [(); 3].map(|()| values(shape.hidden() * shape.intermediate()));
            layer.load_expert(index, &Expert::new(&gate, &up, &down))?;
        }
        for tokens in [1, 4, 5, 15, 16, 17, 32, 33, 49, 100] {
            let (input, ids, weights) =
                (values(tokens * shape.hidden()), [1, 0].repeat(tokens), [0.3, 0.7].repeat(tokens));
            let mut run = |path, micro_tile, k_block| -> Result<Vec<bf16>> {
                let (mut config, mut output) = (Config::new(shape, path, threads), vec![bf16::NAN; input.len()]);
                (config.micro_tile, config.k_block) = (micro_tile, k_block);
                layer.set_config(config)?;
                layer.forward(&Batch::new(&input, &ids, &weights), &mut output)?;
                Ok(output)
            };
            let want = run(Path::Portable, 1, 1024)?;
            if run(path, 32, 1024)? != want || run(path, 32, 128)? != want || run(path, 3, 64)? != want {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
