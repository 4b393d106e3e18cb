//! The context of a kernel. Torch makes one current only when it first calls CUDA on a thread.

use std::ffi::c_void;

unsafe extern "C" {
    fn cuCtxGetCurrent(context: *mut *mut c_void) -> u32;
    fn cuCtxSetCurrent(context: *mut c_void) -> u32;
}

#[derive(Clone, Copy, PartialEq)]
pub struct Context(*mut c_void);

impl Context {
    pub fn current() -> Self {
        let mut context = std::ptr::null_mut();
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
