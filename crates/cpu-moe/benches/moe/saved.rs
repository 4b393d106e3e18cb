//! How long a saved layer takes to map back and verify.

use std::time::Instant;

use anyhow::Result;
use half::bf16;
use tiletune_cpu_moe::{Expert, Layer, Options, Pool};

use crate::cells::Cells;
use crate::{digits, print_header};

const ROUNDS: usize = 5;

pub fn run(cells: &Cells) -> Result<()> {
    let (pool, folder, mut rng) = (Pool::new(cells.threads)?, tempfile::tempdir()?, fastrand::Rng::with_seed(0));
    let file = folder.path().join("layer");
    print_header(&["Model", "Weights", "File (MB)", "Slowest opening (ms)"]);
    for &model in &cells.model {
        let shape = model.shape()?;
        let matrix: Vec<_> =
            (0..shape.hidden() * shape.intermediate()).map(|_| bf16::from_f32(rng.f32() - 0.5)).collect();
        for &quant in &cells.quant {
            let mut layer = Layer::new(shape, quant, &pool, &Options::default())?;
            (0..shape.experts()).try_for_each(|at| layer.load_expert(at, &Expert::new(&matrix, &matrix, &matrix)))?;
            layer.save(&file)?;
            drop(layer);

            let mut slowest = 0.0_f64;
            for _ in 0..ROUNDS {
                let start = Instant::now();
                let _layer = Layer::open(&file, &pool, &Options::default())?;
                slowest = slowest.max(start.elapsed().as_secs_f64());
            }
            let [megabytes, ms] = [file.metadata()?.len() as f64 / 1e6, slowest * 1e3].map(digits);
            println!("| {} | {quant} | {megabytes} | {ms} |", model.title());
        }
    }
    Ok(())
}
