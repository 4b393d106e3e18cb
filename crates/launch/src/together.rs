//! A layer's launches in one call of the driver, for a caller whose host time counts.
#![allow(unsafe_code, reason = "launches on a caller's pointers")]

use std::sync::Mutex;

use crate::Error;
use crate::driver::chain::Graphs;
use crate::runtime::Stream;

/// It saves the host about 3 microseconds for each launch but the first, and costs the GPU about one in all.
#[doc(hidden)]
pub struct Together(Option<Mutex<Graphs>>);

impl Default for Together {
    fn default() -> Self {
        Self(Graphs::new().map(Mutex::new))
    }
}

impl Together {
    /// Enqueues what `launches` gives its stream. In a capture, or while another thread is here, they go one by one.
    ///
    /// # Safety
    /// As for those launches, whose kernels stay loaded for as long as this is used. `launches` does not keep its stream.
    pub unsafe fn launch(
        &self,
        stream: Stream,
        launches: impl FnOnce(Stream) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Some(mut graphs) = self.0.as_ref().and_then(|graphs| graphs.try_lock().ok()) else {
            return launches(stream);
        };
        // SAFETY: the caller's promise.
        unsafe {
            if !graphs.begin(stream.raw.cast()) {
                return launches(stream);
            }
            launches(Stream { chain: &raw mut graphs.chain, ..stream })?;
            Ok(graphs.launch(stream.raw.cast())?)
        }
    }
}
