//! Making, filling, saving and freeing pools, checkpoints and layers.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, PoisonError, RwLock};

use serde::Deserialize;
use tiletune_cpu_moe::{Activation, Checkpoint, Element, Expert, Layer, Options, Pool, Quant, Shape, bf16, f16};

use crate::call::{BF16, F16, slice};
use crate::{Outcome, Shared, attempt, handle, reply};

/// What a new layer is to be like.
#[derive(Deserialize)]
struct Request {
    quant: Option<String>,
    max_len: usize,
    expert_map: Option<Vec<usize>>,
    skipped: Vec<usize>,
    /// For an empty layer: the experts, hidden size, intermediate size and top-k.
    sizes: Option<[usize; 4]>,
    #[serde(default)]
    activation: Activation,
    #[serde(default)]
    biases: bool,
    /// For a checkpoint.
    #[serde(default)]
    layer: usize,
}

unsafe fn path<'a>(text: *const c_char) -> &'a OsStr {
    // SAFETY: Python passes a string that lasts for the call.
    OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes())
}

/// With 0 threads, all that the process may use.
#[unsafe(no_mangle)]
pub extern "C" fn tiletune_pool(threads: usize, across_nodes: bool) -> Option<Box<Pool>> {
    let threads = if threads == 0 { Pool::available_threads() } else { threads };
    handle(|| Ok(if across_nodes { Pool::across_nodes(threads) } else { Pool::new(threads) }?))
}

/// Replies with the numbers of the layers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tiletune_checkpoint(file: *const c_char) -> Option<Box<Checkpoint>> {
    // SAFETY: the crate's contract.
    handle(|| Ok(Checkpoint::open(unsafe { path(file) }).inspect(|found| reply(&format!("{:?}", found.layers())))?))
}

/// A layer from `checkpoint`, or else from the `saved` file, or else an empty one. Replies with its sizes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tiletune_layer(
    pool: &Pool,
    request: *const c_char,
    checkpoint: Option<&Checkpoint>,
    saved: *const c_char,
) -> Option<Box<Shared>> {
    handle(|| {
        // SAFETY: the crate's contract.
        let (request, saved) = unsafe { (path(request), (!saved.is_null()).then(|| path(saved))) };
        let request: Request = serde_json::from_slice(request.as_bytes())?;
        let (quant, mut options) = (request.quant.map(|name| name.parse::<Quant>()).transpose()?, Options::default());
        (options.max_len, options.expert_map, options.skipped) = (request.max_len, request.expert_map, request.skipped);
        (options.activation, options.biases) = (request.activation, request.biases);
        let layer = match (checkpoint, saved, request.sizes.unwrap_or_default()) {
            (Some(checkpoint), ..) => checkpoint.load(request.layer, quant, pool, &options),
            (_, Some(saved), _) => Layer::open(saved, pool, &options),
            (.., [e, h, i, top_k]) => {
                Layer::new(Shape::new(e, h, i, top_k)?, quant.unwrap_or_default(), pool, &options)
            }
        }?;
        let shape = layer.shape();
        reply(&format!("{:?}", [shape.experts(), shape.hidden(), shape.intermediate(), shape.top_k()]));
        Ok(Arc::new(RwLock::new(layer)))
    })
}

/// `parts` are gate, up and down as `float`s, and then their biases as f32. Those that do not exist are null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tiletune_load_expert(layer: &Shared, index: usize, float: u32, parts: &[usize; 6]) -> i32 {
    unsafe fn load<T: Element>(layer: &mut Layer, index: usize, parts: &[usize; 6]) -> Outcome<i32> {
        let (hidden, width) = (layer.shape().hidden(), layer.shape().intermediate());
        // SAFETY: the crate's contract.
        let expert = unsafe {
            let [gate, up, down] = [0, 1, 2].map(|at| slice::<T>(parts[at], hidden * width));
            let [gate_bias, up_bias, down_bias] =
                [(3, width), (4, width), (5, hidden)].map(|(at, len)| slice(parts[at], len));
            let expert = Expert::of(gate, up, down);
            if up_bias.is_empty() { expert } else { expert.with_biases(gate_bias, up_bias, down_bias) }
        };
        Ok(layer.load_expert(index, &expert).map(|()| 0)?)
    }
    let load = match float {
        BF16 => load::<bf16>,
        F16 => load::<f16>,
        _ => load::<f32>,
    };
    // SAFETY: the crate's contract.
    attempt(-1, || unsafe { load(&mut layer.write().unwrap_or_else(PoisonError::into_inner), index, parts) })
}

/// Whether the folder had a table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tiletune_load_tuned(layer: &Shared, folder: *const c_char) -> i32 {
    // SAFETY: the crate's contract.
    let folder = unsafe { path(folder) };
    attempt(-1, || Ok(layer.write().unwrap_or_else(PoisonError::into_inner).load_tuned(folder)?.into()))
}

/// As `Layer::save`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tiletune_save(layer: &Shared, file: *const c_char) -> i32 {
    // SAFETY: the crate's contract.
    let file = unsafe { path(file) };
    attempt(-1, || Ok(layer.read().unwrap_or_else(PoisonError::into_inner).save(file).map(|()| 0)?))
}

/// Its layers keep its threads alive.
#[unsafe(no_mangle)]
pub extern "C" fn tiletune_free_pool(_pool: Box<Pool>) {}

/// Its layers do not need it.
#[unsafe(no_mangle)]
pub extern "C" fn tiletune_free_checkpoint(_checkpoint: Box<Checkpoint>) {}

/// A call that is already queued still runs.
#[unsafe(no_mangle)]
pub extern "C" fn tiletune_free_layer(_layer: Box<Shared>) {}
