//! tiletune's layer on candle's tensors and candle's threads.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex};

use anyhow::{Context, Result};
use candle_core::utils::barrier_pool;
use candle_core::{Module, Tensor};
use candle_nn::Linear;
use tiletune_cpu_moe::{Batch, Layer, Pool};

type Job = Box<dyn FnOnce() + Send>;

/// The jobs that the layer has handed out, for candle's threads to take.
static JOBS: LazyLock<Mutex<Vec<Job>>> = LazyLock::new(Mutex::default);

/// candle's threads stay awake between its products, so threads of our own would compete with them for cores. An
/// engine on rayon passes `rayon::spawn` here, and needs no `lend`.
pub fn pool() -> Result<Pool> {
    Ok(Pool::borrowing(barrier_pool().n_workers() + 1, |job| JOBS.lock().unwrap().push(job))?)
}

/// Runs `work` on one of candle's threads, while the others take its jobs.
pub fn lend<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    let (work, result, done) = (Mutex::new(Some(work)), Mutex::new(None), AtomicBool::new(false));
    barrier_pool().execute(|_| {
        let taken = work.lock().unwrap().take();
        if let Some(work) = taken {
            *result.lock().unwrap() = Some(std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)));
            done.store(true, Ordering::Relaxed);
        }
        while !done.load(Ordering::Relaxed) {
            let job = JOBS.lock().unwrap().pop();
            job.map_or_else(std::thread::yield_now, |job| job());
        }
    });
    let result = result.into_inner().unwrap().expect("one thread took the work");
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub struct Experts {
    pub router: Linear,
    pub layer: Layer,
}

impl Experts {
    /// `tokens` is `[tokens, hidden]`.
    pub fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let (mut ids, mut weights) = (Vec::new(), Vec::new());
        for scores in self.router.forward(tokens)?.to_vec2::<f32>()? {
            let mut best: Vec<(u32, f32)> = (0..).zip(scores).collect();
            best.sort_by(|a, b| b.1.total_cmp(&a.1));
            best.truncate(self.layer.shape().top_k());
            let top = best.first().context("the router has no experts")?.1;
            let total: f32 = best.iter().map(|(_, score)| (score - top).exp()).sum();
            ids.extend(best.iter().map(|&(id, _)| id));
            weights.extend(best.iter().map(|(_, score)| (score - top).exp() / total));
        }
        let input = tokens.flatten_all()?.to_vec1::<f32>()?;
        let mut output = vec![0.0_f32; input.len()];
        lend(|| self.layer.forward_into(&Batch::of(&input, &ids, &weights), &mut output))?;
        Ok(Tensor::from_vec(output, tokens.shape(), tokens.device())?)
    }
}
