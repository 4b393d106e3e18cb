//! Tunes a small expert layer on this processor, then runs it with the tuned table.
//!
//! `cargo run --release --example cpu_moe`

use tiletune::cpu_moe::{Batch, Expert, Layer, Options, Pool, Quant, Shape, bf16};
use tiletune::{Family, Job};
use tiletune_examples::normal_bf16;

const EXPERTS: usize = 16;
const HIDDEN: usize = 1024;
const WIDTH: usize = 512;
const TOP_K: usize = 2;

fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let mut job = Job::default();
    (job.family, job.batch_sizes, job.save_dir) = (Some(Family::CpuMoe), vec![1, 64], folder.path().into());
    (job.overrides.num_experts, job.overrides.top_k) = (Some(EXPERTS as u32), Some(TOP_K as u32));
    (job.overrides.hidden_size, job.overrides.moe_intermediate_size) = (Some(HIDDEN as u32), Some(WIDTH as u32));
    job.search.budget = Some(12);
    for tuned in &tiletune::tune(&job, &|_| ())?.tasks[0].measurements {
        println!("{} tokens: {:.0} us, error {:.3}", tuned.batch_size, tuned.time_us, tuned.error);
    }

    let (pool, mut random) = (Pool::new(Pool::available_threads())?, fastrand::Rng::with_seed(0));
    let mut layer = Layer::new(Shape::new(EXPERTS, HIDDEN, WIDTH, TOP_K)?, Quant::Int8, &pool, &Options::default())?;
    anyhow::ensure!(layer.load_tuned(&folder)?, "the table was not found");
    for expert in 0..EXPERTS {
        let [gate, up, down] = [(); 3].map(|()| normal_bf16(&mut random, HIDDEN * WIDTH, 0.03));
        layer.load_expert(expert, &Expert::new(&gate, &up, &down))?;
    }
    let (token, mut output) = (normal_bf16(&mut random, HIDDEN, 1.0), vec![bf16::ZERO; HIDDEN]);
    layer.forward(&Batch::new(&token, &[3, 11], &[0.6, 0.4]), &mut output)?;
    println!("one token with {:?} begins {:.3?}", layer.config(1), &output[..3]);
    Ok(())
}
