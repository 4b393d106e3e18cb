//! How a C function tells Python of a failure. The GPU's library has this file too.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

pub type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

thread_local! {
    static REPLY: RefCell<CString> = RefCell::default();
}

pub fn reply(text: &str) {
    REPLY.set(CString::new(text.replace('\0', " ")).unwrap_or_default());
}

pub fn attempt<T>(failure: T, work: impl FnOnce() -> Outcome<T>) -> T {
    let outcome =
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err("tiletune met a fault of its own".into()));
    outcome.inspect_err(|error| reply(&error.to_string())).unwrap_or(failure)
}

pub fn handle<T>(make: impl FnOnce() -> Outcome<T>) -> Option<Box<T>> {
    attempt(None, || Ok(Some(Box::new(make()?))))
}

/// Why this thread's last call failed, or else the sizes or numbers of what it made, as JSON. Valid until its next.
#[unsafe(no_mangle)]
pub extern "C" fn tiletune_reply() -> *const c_char {
    REPLY.with_borrow(|text| text.as_ptr())
}
