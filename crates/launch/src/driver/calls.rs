//! The driver's functions, with a status that may be any number.
//!
//! `cust` binds them with an enum of the codes of CUDA 11, and a value outside a Rust enum is undefined behaviour. So
//! they are declared again here, and the compiler holds their parameters to `cust`'s.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::{mem, ptr};

use cust::sys::{
    self, CUDA_KERNEL_NODE_PARAMS, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction,
    CUfunction_attribute, CUgraph, CUgraphExec, CUgraphNode, CUmodule, CUresult, CUstream, CUstreamCaptureMode,
    CUstreamCaptureStatus,
};

/// A `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(c_uint);

impl Status {
    pub fn is(self, known: CUresult) -> bool {
        self.0 == known as c_uint
    }
}

macro_rules! declare {
    ($($name:ident($($parameter:ty),*);)*) => {
        unsafe extern "C" {
            $(pub fn $name($(_: $parameter),*) -> Status;)*
            fn cuGetErrorString(_: Status, _: *mut *const c_char) -> Status;
        }
        $(const _: unsafe extern "C" fn($($parameter),*) -> CUresult = sys::$name;)*
    };
}

declare! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetProcAddress(*const c_char, *mut *mut c_void, c_int, u64);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxSetCurrent(CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuModuleUnload(CUmodule);
    cuFuncGetAttribute(*mut c_int, CUfunction_attribute, CUfunction);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamSynchronize(CUstream);
    cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
    cuStreamDestroy_v2(CUstream);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecordWithFlags(CUevent, CUstream, c_uint);
    cuEventElapsedTime(*mut f32, CUevent, CUevent);
    cuEventDestroy_v2(CUevent);
    cuGraphCreate(*mut CUgraph, c_uint);
    cuGraphAddKernelNode(*mut CUgraphNode, CUgraph, *const CUgraphNode, usize, *const CUDA_KERNEL_NODE_PARAMS);
    cuGraphExecKernelNodeSetParams(CUgraphExec, CUgraphNode, *const CUDA_KERNEL_NODE_PARAMS);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphUpload(CUgraphExec, CUstream);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuGraphExecDestroy(CUgraphExec);
    cuGraphDestroy(CUgraph);
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    message: String,
    /// A launch was turned down, and the context is unharmed.
    pub refusal: bool,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), refusal: false }
    }

    pub fn refusal(message: String) -> Self {
        Self { message, refusal: true }
    }
}

pub fn check(call: &str, status: Status) -> Result<(), Failure> {
    if status.is(CUresult::CUDA_SUCCESS) {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the driver stores a pointer to a static string, or null.
    let text = unsafe {
        cuGetErrorString(status, &mut text);
        if text.is_null() { format!("error {}", status.0).into() } else { CStr::from_ptr(text).to_string_lossy() }
    };
    let refusal = matches!(call, "cuLaunchKernelEx" | "cuTensorMapEncodeTiled")
        && (status.is(CUresult::CUDA_ERROR_INVALID_VALUE) || status.is(CUresult::CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES));
    Err(Failure { message: format!("{call}: {text}"), refusal })
}

/// Calls a driver function and checks its status.
#[macro_export]
macro_rules! cu {
    ($function:ident($($argument:expr),*)) => {
        $crate::driver::calls::check(stringify!($function), $crate::driver::calls::$function($($argument),*))
    };
}

/// A driver function newer than `cust`'s bindings.
///
/// # Safety
/// `F` is the function's type in CUDA 12.0.
pub unsafe fn newer_call<F: Copy>(name: &CStr) -> Result<F, Failure> {
    // SAFETY: the caller's promise.
    unsafe { call_of_version(name, 12000) }
}

/// # Safety
/// `F` is the function's type in that version of CUDA, which the driver has.
pub(super) unsafe fn call_of_version<F: Copy>(name: &CStr, version: c_int) -> Result<F, Failure> {
    let mut address = ptr::null_mut();
    // SAFETY: the driver writes one pointer, and the caller vouches for its type.
    unsafe {
        cu!(cuGetProcAddress(name.as_ptr(), &mut address, version, 0))?;
        Ok(mem::transmute_copy(&address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a driver, or its stub"]
    fn a_status_from_a_later_driver_is_an_error() {
        let failure = check("cuLaunchKernelEx", Status(54321)).unwrap_err();
        assert!(!failure.refusal && failure.to_string().starts_with("cuLaunchKernelEx: "), "{failure}");
    }
}
