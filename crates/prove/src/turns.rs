//! Proofs on one machine take turns. Any number may start their servers at once, but one is timed only while no other
//! starts or is timed.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::process::POLL;

/// Holds the turn until it is dropped. It gives up waiting once `stop` is set.
pub fn take(lock: &Path, alone: bool, stop: &AtomicBool) -> io::Result<File> {
    let file = File::options().create(true).append(true).read(true).open(lock)?;
    loop {
        match if alone { file.try_lock() } else { file.try_lock_shared() } {
            Err(TryLockError::WouldBlock) if !stop.load(Ordering::Relaxed) => thread::sleep(POLL),
            Err(TryLockError::Error(cause)) => return Err(cause),
            _ => return Ok(file),
        }
    }
}
