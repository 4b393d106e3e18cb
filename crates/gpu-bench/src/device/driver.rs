//! Owning wrappers over the parts of the CUDA driver that the worker uses. `cust` supplies contexts, streams and
//! buffers; graphs, attributes and newer calls go through its raw bindings.
#![allow(unsafe_code, reason = "calls the driver")]

use std::ffi::{CStr, CString, c_void};
use std::path::Path;
use std::{mem, ptr};

use cust::context::{Context, CurrentContext};
use cust::error::CudaError;
use cust::memory::DeviceBuffer;
use cust::stream::{Stream, StreamFlags};
use cust::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as FunctionAttribute};
use cust::{CudaApiVersion, CudaFlags};
use tiletune_space::GpuLimits;

use crate::cache;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    message: String,
    /// The driver turned a launch down, and the context is unharmed.
    pub refusal: bool,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), refusal: false }
    }
}

impl From<CudaError> for Failure {
    fn from(error: CudaError) -> Self {
        Self::new(format!("CUDA: {error}"))
    }
}

pub fn check(call: &str, code: sys::CUresult) -> Result<(), Failure> {
    use sys::CUresult::{CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, CUDA_SUCCESS};
    if code == CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = c"unknown error".as_ptr();
    // SAFETY: the driver stores a pointer to a static string, or null.
    let text = unsafe {
        sys::cuGetErrorString(code, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let refusal = matches!(call, "cuLaunchKernelEx" | "cuTensorMapEncodeTiled")
        && matches!(code, CUDA_ERROR_INVALID_VALUE | CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    Err(Failure { message: format!("{call}: {}", text.to_string_lossy()), refusal })
}

/// Calls a driver function and checks its code.
macro_rules! cu {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}

/// A driver function newer than `cust`'s bindings.
///
/// # Safety
/// `F` is the function's type in CUDA 12.0.
pub unsafe fn newer_call<F: Copy>(name: &CStr) -> Result<F, Failure> {
    let mut address = ptr::null_mut();
    // SAFETY: the driver writes one pointer, and the caller vouches for its type.
    unsafe {
        cu!(cuGetProcAddress(name.as_ptr(), &mut address, 12000, 0))?;
        Ok(mem::transmute_copy(&address))
    }
}

pub fn devices() -> Result<Vec<GpuLimits>, Failure> {
    match cust::init(CudaFlags::empty()) {
        Err(CudaError::NoDevice) => return Ok(Vec::new()),
        result => result.map_err(|error| Failure::new(format!("the NVIDIA driver does not start: {error}")))?,
    }
    let version = CudaApiVersion::get()?;
    if version.major() < 12 {
        let (major, minor) = (version.major(), version.minor());
        return Err(Failure::new(format!(
            "the NVIDIA driver is for CUDA {major}.{minor}; install one for 12.0 or later"
        )));
    }
    cust::device::Device::devices()?.map(|device| limits(device?)).collect()
}

pub fn limits(device: cust::device::Device) -> Result<GpuLimits, Failure> {
    let get = |attribute| {
        let mut value = 0;
        // SAFETY: the driver writes one integer.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, device.as_raw())) }.map(|()| value.cast_unsigned())
    };
    let mut gpu = GpuLimits::h100();
    gpu.name = device.name()?;
    gpu.compute_capability = (
        get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
    );
    gpu.sm_count = get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    gpu.shared_bytes_per_block = get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
    gpu.shared_bytes_per_sm = get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?;
    gpu.registers_per_sm = get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR)?;
    gpu.threads_per_sm = get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
    gpu.l2_bytes = get(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.into();
    gpu.memory_bytes = device.total_memory()? as u64;
    gpu.clock_hz = 1e3 * f64::from(get(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?);
    // Two transfers a clock, of which a copy reaches nine tenths.
    let bus_bytes = f64::from(get(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?) / 8.0;
    let rate = 0.9 * 2e3 * f64::from(get(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?) * bus_bytes;
    gpu.memory_bytes_per_s = if rate > 0.0 { rate } else { gpu.memory_bytes_per_s };
    Ok(gpu)
}

/// Device memory. All work is on one stream, which is idle between requests, when buffers come and go.
pub struct Buffer(DeviceBuffer<u8>);

impl Buffer {
    pub fn new(bytes: u64) -> Result<Self, Failure> {
        // SAFETY: any bits are valid bytes, and the host reads only what a kernel or a copy has written.
        Ok(Self(unsafe { DeviceBuffer::uninitialized(bytes.max(1) as usize) }?))
    }

    pub fn address(&self) -> u64 {
        self.0.as_device_ptr().as_raw()
    }

    pub fn bytes(&self) -> u64 {
        self.0.len() as u64
    }
}

pub struct Module(sys::CUmodule);

#[derive(Clone, Copy)]
pub struct Function(pub sys::CUfunction);

impl Module {
    pub fn load(cubin: &[u8]) -> Result<Self, Failure> {
        let mut module = ptr::null_mut();
        // SAFETY: a cubin states its own length, and the cache's checksum vouches for it.
        unsafe { cu!(cuModuleLoadData(&mut module, cubin.as_ptr().cast())) }?;
        Ok(Self(module))
    }

    /// A kernel that may use `shared_bytes` of dynamic shared memory. It is valid while the module is.
    pub fn function(&self, symbol: &str, shared_bytes: u32) -> Result<Function, Failure> {
        let symbol = CString::new(symbol).map_err(|error| Failure::new(error.to_string()))?;
        let mut function = ptr::null_mut();
        // SAFETY: the module is loaded, and the name ends in a null.
        unsafe {
            cu!(cuModuleGetFunction(&mut function, self.0, symbol.as_ptr()))?;
            let attribute = FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            cu!(cuFuncSetAttribute(function, attribute, shared_bytes.cast_signed()))?;
        }
        Ok(Function(function))
    }
}

impl Function {
    pub fn registers_and_local_bytes(self) -> Result<(u32, u32), Failure> {
        let get = |attribute| {
            let mut value = 0;
            // SAFETY: the driver writes one integer.
            unsafe { cu!(cuFuncGetAttribute(&mut value, attribute, self.0)) }.map(|()| value.cast_unsigned())
        };
        Ok((
            get(FunctionAttribute::CU_FUNC_ATTRIBUTE_NUM_REGS)?,
            get(FunctionAttribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)?,
        ))
    }
}

pub struct Event(sys::CUevent);

impl Event {
    fn new() -> Result<Self, Failure> {
        let mut event = ptr::null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { cu!(cuEventCreate(&mut event, 0)) }.map(|()| Self(event))
    }
}

pub struct Graph(sys::CUgraphExec);

macro_rules! owned_handles {
    ($($owner:ident: $destroy:ident),*) => {$(
        impl Drop for $owner {
            fn drop(&mut self) {
                // SAFETY: the handle is ours alone. An error here would be a sticky one, already reported.
                unsafe { sys::$destroy(self.0) };
            }
        }
        // SAFETY: any thread may use a handle once it has made the context current, as each request does.
        unsafe impl Send for $owner {}
    )*};
}
owned_handles!(Module: cuModuleUnload, Event: cuEventDestroy_v2, Graph: cuGraphExecDestroy);
// SAFETY: as for the handles above.
unsafe impl Send for Function {}
// SAFETY: the driver lets threads use a loaded module and its kernels at the same time.
unsafe impl Sync for Function {}
// SAFETY: as for its kernels.
unsafe impl Sync for Module {}

/// A kernel's arguments, each in a slot aligned as a TMA descriptor must be.
#[derive(Default)]
pub struct Arguments(Vec<Slot>);

#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub struct Slot(pub [u8; 128]);

impl Arguments {
    /// Adds a number, an address or a `repr(C)` struct.
    pub fn with<T: Copy>(mut self, value: T) -> Self {
        const { assert!(size_of::<T>() <= size_of::<Slot>()) };
        let mut slot = Slot([0; 128]);
        // SAFETY: the slot is large enough, and aligned for any type of that size.
        unsafe { ptr::from_mut(&mut slot).cast::<T>().write(value) };
        self.0.push(slot);
        self
    }
}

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
    unsafe extern "C" fn(*const LaunchConfig, sys::CUfunction, *mut *mut c_void, *mut *mut c_void) -> sys::CUresult;

/// How a launch is cut into blocks.
#[derive(Clone, Copy)]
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

    /// # Safety
    /// The stream is live, and `arguments` points to a value for each of the kernel's parameters.
    pub unsafe fn launch(
        self,
        function: Function,
        geometry: Geometry,
        stream: sys::CUstream,
        arguments: &mut [*mut c_void],
    ) -> Result<(), Failure> {
        let config = LaunchConfig {
            grid: geometry.grid,
            block: [geometry.threads, 1, 1],
            shared_bytes: geometry.shared_bytes,
            stream,
            attributes: &DEPENDENT_LAUNCH,
            attribute_count: geometry.dependent.into(),
        };
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        check("cuLaunchKernelEx", unsafe { self.0(&config, function.0, arguments.as_mut_ptr(), ptr::null_mut()) })
    }
}

/// An open device with its one stream. The context stands last, since it must outlive the rest.
pub struct Device {
    pub limits: GpuLimits,
    harness: Module,
    evicting: Buffer,
    start: Event,
    end: Event,
    stream: Stream,
    launcher: Launcher,
    context: Context,
}

impl Device {
    pub fn open(ordinal: u32, harness: &Path) -> Result<Self, Failure> {
        cust::init(CudaFlags::empty())?;
        let handle = cust::device::Device::get_device(ordinal)?;
        let (context, limits) = (Context::new(handle)?, limits(handle)?);
        let (_, cubin) =
            cache::read(harness).ok_or_else(|| Failure::new(format!("cannot read {}", harness.display())))?;
        let device = Self {
            harness: Module::load(&cubin)?,
            evicting: Buffer::new(2 * limits.l2_bytes)?,
            start: Event::new()?,
            end: Event::new()?,
            stream: Stream::new(StreamFlags::NON_BLOCKING, None)?,
            launcher: Launcher::new()?,
            limits,
            context,
        };
        device.set_bytes(&device.evicting, device.evicting.bytes(), 0)?;
        Ok(device)
    }

    pub fn make_current(&self) -> Result<(), Failure> {
        Ok(CurrentContext::set_current(&self.context)?)
    }

    pub fn free_bytes(&self) -> Result<u64, Failure> {
        Ok(cust::memory::mem_get_info()?.0 as u64)
    }

    pub fn synchronize(&self) -> Result<(), Failure> {
        // SAFETY: the stream is live.
        unsafe { cu!(cuStreamSynchronize(self.stream.as_inner())) }
    }

    /// Sets the first `count` bytes of a buffer.
    pub fn set_bytes(&self, buffer: &Buffer, count: u64, byte: u8) -> Result<(), Failure> {
        let count = count.min(buffer.bytes()) as usize;
        // SAFETY: the range is inside the buffer.
        unsafe { cu!(cuMemsetD8Async(buffer.address(), byte, count, self.stream.as_inner())) }
    }

    /// A new buffer that holds `values`, which are numbers or `repr(C)` structs without padding.
    pub fn upload<T: Copy>(&self, values: &[T]) -> Result<Buffer, Failure> {
        let (bytes, stream) = (size_of_val(values), self.stream.as_inner());
        let buffer = Buffer::new(bytes as u64)?;
        // SAFETY: the buffer is that long, and the copy ends before `values` can.
        unsafe { cu!(cuMemcpyHtoDAsync_v2(buffer.address(), values.as_ptr().cast(), bytes, stream)) }?;
        self.synchronize().map(|()| buffer)
    }

    /// The first floats of a buffer, once the stream has finished.
    pub fn download<const N: usize>(&self, buffer: &Buffer) -> Result<[f32; N], Failure> {
        let mut values = [0.0_f32; N];
        let bytes = size_of_val(&values).min(buffer.bytes() as usize);
        // SAFETY: both sides are that long, and the copy ends before `values` is read.
        unsafe {
            cu!(cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), buffer.address(), bytes, self.stream.as_inner()))
        }?;
        self.synchronize().map(|()| values)
    }

    /// Nothing can check that a kernel keeps to its buffers. A stray access harms only device memory, which the
    /// comparison with the reference or a sticky error then shows; that is why this runs in a worker.
    pub fn launch(&self, function: Function, geometry: Geometry, mut arguments: Arguments) -> Result<(), Failure> {
        // Spare slots, so that the driver reads nothing wild if a compiler adds parameters that we do not know of.
        arguments.0.extend([Slot([0; 128]); 4]);
        let mut pointers: Vec<*mut c_void> = arguments.0.iter_mut().map(|slot| ptr::from_mut(slot).cast()).collect();
        // SAFETY: there is a slot for each parameter, large enough for any, and the stream is live.
        unsafe { self.launcher.launch(function, geometry, self.stream.as_inner(), &mut pointers) }
    }

    /// Launches a kernel of `kernels/harness/`.
    pub fn chore(&self, name: &str, grid: [u32; 2], arguments: Arguments) -> Result<(), Failure> {
        let geometry = Geometry { grid: [grid[0], grid[1], 1], threads: 256, shared_bytes: 0, dependent: false };
        self.launch(self.harness.function(name, 0)?, geometry, arguments)
    }

    /// A grid that fills the device, for kernels that stride over their data.
    pub fn full_grid(&self) -> [u32; 2] {
        [8 * self.limits.sm_count, 1]
    }

    /// A graph that empties L2, runs `warm_up`, and then runs `timed` between two events.
    ///
    /// The events are nodes of the graph, so no host time can fall between them.
    pub fn timed_graph(
        &self,
        warm_up: impl FnOnce() -> Result<(), Failure>,
        timed: impl FnOnce() -> Result<(), Failure>,
    ) -> Result<Graph, Failure> {
        const AS_NODE: u32 = 1; // CU_EVENT_RECORD_EXTERNAL
        let stream = self.stream.as_inner();
        // SAFETY: the event and the stream are live.
        let record = |event: &Event| unsafe { cu!(cuEventRecordWithFlags(event.0, stream, AS_NODE)) };
        let enqueue = || {
            let evicting = Arguments::default().with(self.evicting.address()).with(self.evicting.bytes() / 16);
            self.chore("evict", self.full_grid(), evicting)?;
            warm_up()?;
            record(&self.start)?;
            timed()?;
            record(&self.end)
        };
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the capture is ended on every path, and the captured graph is destroyed once.
        unsafe {
            cu!(cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
            let enqueued = enqueue();
            let made = enqueued
                .and(cu!(cuStreamEndCapture(stream, &mut graph)))
                .and_then(|()| cu!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            made?;
            let executable = Graph(executable);
            cu!(cuGraphUpload(executable.0, stream))?;
            Ok(executable)
        }
    }

    /// Runs a graph of [`Device::timed_graph`], and gives the microseconds between its events.
    pub fn time(&self, graph: &Graph) -> Result<f64, Failure> {
        let mut milliseconds = 0.0;
        // SAFETY: the handles are live, and the driver writes one float.
        unsafe {
            cu!(cuGraphLaunch(graph.0, self.stream.as_inner()))?;
            self.synchronize()?;
            cu!(cuEventElapsedTime(&mut milliseconds, self.start.0, self.end.0))?;
        }
        Ok(1e3 * f64::from(milliseconds))
    }
}
