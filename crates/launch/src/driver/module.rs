//! Loaded binaries, and launching their kernels.

use std::ffi::{CString, c_void};
use std::ptr;

use cust::sys::{self, CUfunction_attribute as FunctionAttribute};

use super::calls::{self, Failure, Status, check, newer_call};
use crate::{cu, cubin};

/// The room for one argument, aligned as a TMA descriptor must be.
#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub struct Slot(pub [u8; 128]);

impl Slot {
    pub(crate) const ZERO: Self = Self([0; 128]);
}

pub struct Module {
    handle: sys::CUmodule,
    cubin: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Function {
    pub(super) handle: sys::CUfunction,
    /// 0 if its cubin does not tell.
    parameters: usize,
}

impl Module {
    pub fn load(cubin: Vec<u8>) -> Result<Self, Failure> {
        let mut module = ptr::null_mut();
        // SAFETY: a cubin states its own length, and the cache's checksum vouches for it.
        unsafe { cu!(cuModuleLoadData(&mut module, cubin.as_ptr().cast())) }?;
        Ok(Self { handle: module, cubin })
    }

    /// A kernel that may use `shared_bytes` of dynamic shared memory. It is valid while the module is.
    pub fn function(&self, symbol: &str, shared_bytes: u32) -> Result<Function, Failure> {
        let parameters = cubin::parameter_bytes(&self.cubin, symbol).unwrap_or_default();
        if parameters.iter().any(|&bytes| bytes > size_of::<Slot>()) {
            return Err(Failure::new(format!("{symbol} has a parameter of over {} bytes", size_of::<Slot>())));
        }
        let symbol = CString::new(symbol).map_err(|error| Failure::new(error.to_string()))?;
        let mut function = ptr::null_mut();
        // SAFETY: the module is loaded, and the name ends in a null.
        unsafe {
            cu!(cuModuleGetFunction(&mut function, self.handle, symbol.as_ptr()))?;
            let attribute = FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            cu!(cuFuncSetAttribute(function, attribute, shared_bytes.cast_signed()))?;
        }
        Ok(Function { handle: function, parameters: parameters.len() })
    }
}

impl Function {
    pub(super) fn takes(self, given: usize) -> Result<(), Failure> {
        match self.parameters {
            takes if given < takes => {
                Err(Failure::refusal(format!("the kernel takes {takes} arguments, and was given {given}")))
            }
            _ => Ok(()),
        }
    }

    pub fn registers_and_local_bytes(self) -> Result<(u32, u32), Failure> {
        let get = |attribute| {
            let mut value = 0;
            // SAFETY: the driver writes one integer.
            unsafe { cu!(cuFuncGetAttribute(&mut value, attribute, self.handle)) }.map(|()| value.cast_unsigned())
        };
        Ok((
            get(FunctionAttribute::CU_FUNC_ATTRIBUTE_NUM_REGS)?,
            get(FunctionAttribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)?,
        ))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the handle is ours alone. An error here would be a sticky one, already reported.
        unsafe { calls::cuModuleUnload(self.handle) };
    }
}

// SAFETY: any thread may use a handle once it has made the context current.
unsafe impl Send for Module {}
// SAFETY: as for its module.
unsafe impl Send for Function {}
// SAFETY: the driver lets threads use a loaded module and its kernels at the same time.
unsafe impl Sync for Function {}
// SAFETY: as for its kernels.
unsafe impl Sync for Module {}

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: sys::CUstream,
    attributes: *const [u64; 9],
    attribute_count: u32,
}

/// A `CUlaunchAttribute` that allows programmatic stream serialisation.
const DEPENDENT_LAUNCH: [u64; 9] = [6, 1, 0, 0, 0, 0, 0, 0, 0];

type LaunchEx =
    unsafe extern "C" fn(*const LaunchConfig, sys::CUfunction, *mut *mut c_void, *mut *mut c_void) -> Status;

/// How a launch is cut into blocks.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
    pub dependent: bool,
}

/// The driver's launch call.
#[derive(Clone, Copy)]
pub struct Launcher(LaunchEx);

impl Launcher {
    pub fn new() -> Result<Self, Failure> {
        // SAFETY: the type is that of cuda.h.
        unsafe { newer_call(c"cuLaunchKernelEx") }.map(Self)
    }

    /// Refuses fewer arguments than the kernel has parameters.
    ///
    /// # Safety
    /// The stream is live, and each of `arguments` points to a [`Slot`].
    pub unsafe fn launch(
        self,
        function: Function,
        geometry: Geometry,
        stream: sys::CUstream,
        arguments: &mut [*mut c_void],
    ) -> Result<(), Failure> {
        function.takes(arguments.len())?;
        let config = LaunchConfig {
            grid: geometry.grid,
            block: [geometry.threads, 1, 1],
            shared_bytes: geometry.shared_bytes,
            stream,
            attributes: &DEPENDENT_LAUNCH,
            attribute_count: geometry.dependent.into(),
        };
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        check("cuLaunchKernelEx", unsafe { self.0(&config, function.handle, arguments.as_mut_ptr(), ptr::null_mut()) })
    }
}
