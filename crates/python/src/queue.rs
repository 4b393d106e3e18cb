//! Calls that run in the background, so that a GPU can work meanwhile.
//!
//! Both functions have the form of a CUDA host function. So a stream can call them, also from a captured graph, and
//! neither needs Python's lock.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Condvar, LazyLock, Mutex, PoisonError};

use crate::Shared;
use crate::call::Call;

static UNFINISHED: Mutex<usize> = Mutex::new(0);
static FINISHED: Condvar = Condvar::new();

static QUEUE: LazyLock<Sender<(Shared, Call)>> = LazyLock::new(|| {
    /// A stream cannot be told of a failure, and would go on with a stale output. A panic in a C function ends the
    /// process with its message.
    extern "C" fn run(layer: &Shared, call: &Call) {
        // SAFETY: the crate's contract.
        unsafe { call.run(layer) }.expect("Python checked the call");
    }
    let (sender, receiver) = channel();
    std::thread::spawn(move || {
        for (layer, call) in receiver {
            run(&layer, &call);
            *UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner) -= 1;
            FINISHED.notify_all();
        }
    });
    sender
});

/// Queues a call, and returns at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tiletune_start(call: &Call) {
    *UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner) += 1;
    // SAFETY: the crate's contract.
    QUEUE.send((unsafe { call.layer() }.clone(), *call)).expect("the queue's thread never ends");
}

/// Waits for every call that has been queued.
#[unsafe(no_mangle)]
pub extern "C" fn tiletune_wait(_call: &Call) {
    drop(FINISHED.wait_while(UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner), |count| *count > 0));
}
