//! The native GPU kernels as C functions, for the Python package alone. It links the driver, and not torch.
//!
//! A function that can fail returns null or -1, and `tiletune_reply` then gives the reason. Python checks the type,
//! sizes, strides and device of every tensor. A kernel is never unloaded, since a captured graph may still name it.

#![cfg(feature = "cuda")]
#![allow(unsafe_code, reason = "C functions that launch on a caller's pointers")]

mod context;
mod launch;
mod prepare;
#[path = "../../python/src/reply.rs"]
mod reply;

use std::ffi::{CStr, c_char};

use context::Context;
use prepare::Kernel;
use reply::{Outcome, attempt, handle};

/// A kernel, in the context that loaded it.
pub struct Loaded {
    kernel: Kernel,
    context: Context,
}

/// Compiles and loads a kernel in the current context.
///
/// # Safety
/// `request` is JSON text that ends in a null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tiletune_prepare(request: *const c_char) -> Option<Box<Loaded>> {
    // SAFETY: the caller's promise.
    let request = unsafe { CStr::from_ptr(request) };
    handle(|| Ok(Loaded { kernel: prepare::kernel(request.to_str()?)?, context: Context::current() }))
}

/// The bytes that a launch of so many tokens works in.
#[unsafe(no_mangle)]
pub extern "C" fn tiletune_workspace(loaded: &Loaded, tokens: u32) -> u64 {
    launch::workspace_bytes(&loaded.kernel, tokens)
}

/// Enqueues a kernel.
///
/// # Safety
/// `words` leads to as many 64-bit words as the kernel takes, which describe tensors on its device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tiletune_launch(loaded: &Loaded, words: *const u64) -> i32 {
    loaded.context.enter();
    // SAFETY: the caller's promise.
    attempt(-1, || unsafe { launch::launch(&loaded.kernel, words) }.map(|()| 0))
}
