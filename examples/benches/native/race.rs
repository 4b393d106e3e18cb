//! Sides that take turns on the GPU, and the table of their times.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tiletune::{ConfigFile, Engine, Job, Table, Timing, Worker};
use tiletune_gpu_bench::{Bench, Compiler, Gpu, Kernel, Python, Work};
use tiletune_tune::{Effort, Evaluator, Problem, Request};
use tiletune_tunecfg::Layout;

use crate::Options;
use crate::torch::Torch;

/// What an H100 reaches in a large copy, and in large 16-bit and FP8 products.
const BYTES_PER_US: f64 = 3.0e6;
const OPERATIONS_PER_US: [f64; 2] = [790e6, 1500e6];

/// The machine: a worker for our side and one for the engine's, and PyTorch.
pub struct Track<'a> {
    pub options: &'a Options,
    compiler: Compiler,
    gpus: [Gpu; 2],
    torch: Torch,
}

/// One batch size's median times in microseconds.
pub struct Cell {
    pub batch_size: u32,
    pub work: Work,
    pub native_us: f64,
    pub engine_us: f64,
    /// `None` where the library refuses the shape.
    pub library_us: Option<f64>,
}

/// A kernel, its engine's release, and its tuned table.
pub struct Side<K: Kernel> {
    pub kernel: K,
    pub release: Option<&'static str>,
    pub table: Table<K::Config>,
}

impl<'a> Track<'a> {
    pub fn open(options: &'a Options) -> Result<Self> {
        let cache_dir = Job::default().cache_dir;
        let compiler = Compiler::new(Ok(Python::probe(&options.python, &cache_dir)?), &cache_dir, None, None);
        let torch = Torch::start(&options.python)?;
        let open = || anyhow::Ok(Gpu::all(&Worker::in_process(), 0, Duration::from_secs(30))?.remove(0));
        Ok(Self { options, compiler, gpus: [open()?, open()?], torch })
    }

    pub fn gpu(&self) -> &tiletune_space::GpuLimits {
        self.gpus[0].limits()
    }

    /// Every table, as the library takes them.
    pub fn catalog(&self) -> Result<tiletune::Catalog> {
        Ok(self.options.tables.iter().try_fold(tiletune::Catalog::new(), tiletune::Catalog::with_folder)?)
    }

    /// A kernel with its table, which must have been tuned. `release` names an engine's folder.
    pub fn side<K: Kernel + Layout>(
        &self,
        kernel: K,
        engine: Engine,
        release: Option<&'static str>,
    ) -> Result<Side<K>> {
        let (name, device) = (kernel.file_name(), &self.gpu().name);
        for folder in self.options.tables.iter().rev() {
            if let Some(path) = name.find_in(engine, device, None, folder)?
                && let Some(table) = ConfigFile::read(path)?.table(kernel.section().as_ref())
            {
                return Ok(Side { table: table.to_typed()?, kernel, release });
            }
        }
        bail!("{} has not been tuned", name.render(engine, device)?)
    }

    /// Times both sides, and the PyTorch call that `library` describes for a batch size, if any.
    pub fn race<A: Kernel, B: Kernel>(
        &mut self,
        native: &Side<A>,
        engine: &Side<B>,
        batch_sizes: &[u32],
        library: impl Fn(u32) -> Option<serde_json::Value>,
    ) -> Result<Vec<Cell>> {
        let Self { options, compiler, gpus: [first, second], torch } = self;
        with_sampler(native, batch_sizes, &options.engines, compiler, first, |native_sample| {
            with_sampler(engine, batch_sizes, &options.engines, compiler, second, |engine_sample| {
                let mut cells = Vec::new();
                for &batch_size in batch_sizes {
                    let (mut samples, turns) = ([const { Vec::new() }; 3], native_sample(batch_size)?.1);
                    // The order turns from round to round, so that no side always follows the same one.
                    for side in (0..3 * options.rounds).map(|step| (step + step / 3) % 3) {
                        let time_us = match side {
                            0 => Some(native_sample(batch_size)?.0),
                            1 => Some(engine_sample(batch_size)?.0),
                            _ => library(batch_size).map(|call| torch.sample(call, turns)).transpose()?.flatten(),
                        };
                        samples[side].extend(time_us);
                    }
                    let median = |samples: &[f64]| Timing::from_samples(samples, 0.0).median_us;
                    let library_us = (!samples[2].is_empty()).then(|| median(&samples[2]));
                    let (work, native_us, engine_us) =
                        (native.kernel.work(batch_size), median(&samples[0]), median(&samples[1]));
                    cells.push(Cell { batch_size, work, native_us, engine_us, library_us });
                }
                Ok(cells)
            })
        })
    }
}

/// Gives one verified sample at a batch size: microseconds a launch, and the launches in it.
type Sampler<'a> = &'a mut dyn FnMut(u32) -> Result<(f64, u32)>;

fn with_sampler<K: Kernel, T>(
    side: &Side<K>,
    batch_sizes: &[u32],
    engines: &Path,
    compiler: &Compiler,
    gpu: &mut Gpu,
    then: impl FnOnce(Sampler) -> Result<T>,
) -> Result<T> {
    let package: Option<PathBuf> =
        side.release.map(|release| engines.join(release).join(release.split('-').next().unwrap_or_default()));
    let program = compiler.program(package.as_deref(), side.kernel.source(), gpu.limits())?;
    let space = side.kernel.space(program.target());
    let point =
        |batch_size| side.table.lookup(batch_size).map(|config| space.point(config)).context("the table is empty");
    let request = |batch_size| {
        anyhow::Ok(Request { batch_size, points: vec![point(batch_size)?], effort: Effort::Final, bar_us: None })
    };
    let problems = batch_sizes.iter().map(|&size| Ok(Problem::new(size, point(size)?))).collect::<Result<Vec<_>>>()?;
    let mut bench = Bench::new(&side.kernel, &space, &problems, &program, compiler, gpu)?.single_samples();
    for &batch_size in batch_sizes {
        bench.prepare(&request(batch_size)?);
    }
    then(&mut |batch_size| {
        let outcome = bench.evaluate(&request(batch_size)?)?.remove(0);
        let timing = outcome.timing().with_context(|| format!("at batch size {batch_size}: {outcome:?}"))?;
        Ok((timing.median_us, bench.sampling(batch_size, Effort::Final).0))
    })
}

impl Cell {
    pub fn floor_us(&self) -> f64 {
        f64::max(
            self.work.bytes / BYTES_PER_US,
            self.work.operations / OPERATIONS_PER_US[usize::from(self.work.eight_bit)],
        )
    }
}

/// The geometric mean of a rival's time over ours, where it ran.
pub fn lead<'a>(cells: impl IntoIterator<Item = &'a Cell>, rival: fn(&Cell) -> Option<f64>) -> String {
    let logs: Vec<f64> = cells.into_iter().filter_map(|cell| Some((rival(cell)? / cell.native_us).ln())).collect();
    if logs.is_empty() { "-".into() } else { format!("{:.3}", (logs.iter().sum::<f64>() / logs.len() as f64).exp()) }
}

/// Prints a Markdown table. A lead below 1 is a cell that we lose.
pub fn print(title: &str, [engine, library]: [&str; 2], cells: &[Cell]) {
    println!(
        "\n### {title}\n\n| Tokens | Native us | TFLOP/s | GB/s | Share of floor | {engine} us | Lead | {library} us | Lead |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for cell @ Cell { batch_size, work, native_us, engine_us, library_us } in cells {
        let (tflops, gigabytes, share) =
            (work.operations / native_us / 1e6, work.bytes / native_us / 1e3, 100.0 * cell.floor_us() / native_us);
        let library = library_us.map_or("- | -".into(), |us| format!("{us:.1} | {:.2}", us / native_us));
        println!(
            "| {batch_size} | {native_us:.1} | {tflops:.0} | {gigabytes:.0} | {share:.0}% | {engine_us:.1} | {:.2} | {library} |",
            engine_us / native_us
        );
    }
    println!(
        "| Geometric mean | | | | | | {} | | {} |",
        lead(cells, |cell| Some(cell.engine_us)),
        lead(cells, |cell| cell.library_us)
    );
}
