//! The CPU expert layer as C functions, for the Python package alone. It needs neither a driver nor torch.
//!
//! A function that can fail returns null or -1, and [`tiletune_reply`] then gives the reason. Python checks the type,
//! sizes and strides of every tensor, and keeps each handle and tensor alive for as long as it is used here.

#![allow(unsafe_code)]

mod call;
mod load;
mod queue;

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, RwLock};

use tiletune_cpu_moe::Layer;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;
/// Python's threads may share a layer, and the queue holds on to one that it has yet to run.
type Shared = Arc<RwLock<Layer>>;

thread_local! {
    static REPLY: RefCell<CString> = RefCell::default();
}

fn reply(text: &str) {
    REPLY.set(CString::new(text.replace('\0', " ")).unwrap_or_default());
}

fn attempt<T>(failure: T, work: impl FnOnce() -> Outcome<T>) -> T {
    let outcome =
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err("tiletune met a fault of its own".into()));
    outcome.inspect_err(|error| reply(&error.to_string())).unwrap_or(failure)
}

fn handle<T>(make: impl FnOnce() -> Outcome<T>) -> Option<Box<T>> {
    attempt(None, || Ok(Some(Box::new(make()?))))
}

/// Why this thread's last call failed, or else the sizes or numbers of what it made, as JSON. Valid until its next.
#[unsafe(no_mangle)]
pub extern "C" fn tiletune_reply() -> *const c_char {
    REPLY.with_borrow(|text| text.as_ptr())
}
