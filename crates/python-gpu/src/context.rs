//! The context of a kernel. Torch makes one current only when it first calls CUDA on a thread.

unsafe extern "C" {
    fn cuCtxGetCurrent(context: *mut usize) -> u32;
    fn cuCtxSetCurrent(context: usize) -> u32;
}

/// A `CUcontext`.
#[derive(Clone, Copy, PartialEq)]
pub struct Context(usize);

impl Context {
    pub fn current() -> Self {
        let mut context = 0;
        // SAFETY: the driver writes one handle, or nothing.
        unsafe { cuCtxGetCurrent(&mut context) };
        Self(context)
    }

    /// Makes it this thread's. A failure shows in the launch that follows.
    pub fn enter(self) {
        if Self::current() != self {
            // SAFETY: it is a device's primary context, which torch keeps for the life of the process.
            unsafe { cuCtxSetCurrent(self.0) };
        }
    }
}
