//! The device, its stream, and the memory and graphs that the worker owns on it.
#![allow(unsafe_code, reason = "calls the driver")]

use std::ffi::c_void;
use std::path::Path;
use std::ptr;

use tiletune_launch::driver::{self, Failure, Function, Geometry, Launcher, Module, Slot, calls, sys};
use tiletune_launch::{cache, cu};
use tiletune_space::GpuLimits;

/// Device memory. All work is on one stream, which is idle between requests, when buffers come and go.
pub struct Buffer(sys::CUdeviceptr, u64);

impl Buffer {
    /// Its contents are undefined, and the host reads only what a kernel or a copy has written.
    pub fn new(bytes: u64) -> Result<Self, Failure> {
        let (mut address, bytes) = (0, bytes.max(1));
        // SAFETY: the driver writes one address.
        unsafe { cu!(cuMemAlloc_v2(&mut address, bytes as usize)) }.map(|()| Self(address, bytes))
    }

    pub fn address(&self) -> u64 {
        self.0
    }

    pub fn bytes(&self) -> u64 {
        self.1
    }
}

/// A share in a device's primary context.
struct Context(sys::CUdevice, sys::CUcontext);

impl Context {
    fn new(device: sys::CUdevice) -> Result<Self, Failure> {
        let mut context = ptr::null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { cu!(cuDevicePrimaryCtxRetain(&mut context, device)) }.map(|()| Self(device, context))
    }

    fn make_current(&self) -> Result<(), Failure> {
        // SAFETY: the context is retained.
        unsafe { cu!(cuCtxSetCurrent(self.1)) }
    }
}

struct Stream(sys::CUstream);

impl Stream {
    fn new() -> Result<Self, Failure> {
        let (mut stream, flags) = (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_DEFAULT as u32);
        // SAFETY: the driver writes one handle.
        unsafe { cu!(cuStreamCreate(&mut stream, flags)) }.map(|()| Self(stream))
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
                unsafe { calls::$destroy(self.0) };
            }
        }
        // SAFETY: any thread may use a handle once it has made the context current, as each request does.
        unsafe impl Send for $owner {}
    )*};
}
owned_handles! {
    Buffer: cuMemFree_v2,
    Context: cuDevicePrimaryCtxRelease_v2,
    Stream: cuStreamDestroy_v2,
    Event: cuEventDestroy_v2,
    Graph: cuGraphExecDestroy
}

/// A kernel's arguments, each in a slot aligned as a TMA descriptor must be.
#[derive(Default)]
pub struct Arguments(Vec<Slot>);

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
        let handle = driver::device(ordinal)?;
        let (context, limits) = (Context::new(handle)?, driver::limits(handle)?);
        context.make_current()?;
        let (_, cubin) =
            cache::read(harness).ok_or_else(|| Failure::new(format!("cannot read {}", harness.display())))?;
        let device = Self {
            harness: Module::load(cubin)?,
            evicting: Buffer::new(2 * limits.l2_bytes)?,
            start: Event::new()?,
            end: Event::new()?,
            stream: Stream::new()?,
            launcher: Launcher::new()?,
            limits,
            context,
        };
        device.set_bytes(&device.evicting, device.evicting.bytes(), 0)?;
        Ok(device)
    }

    pub fn make_current(&self) -> Result<(), Failure> {
        self.context.make_current()
    }

    pub fn free_bytes(&self) -> Result<u64, Failure> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the driver writes two sizes.
        unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| free as u64)
    }

    pub fn synchronize(&self) -> Result<(), Failure> {
        // SAFETY: the stream is live.
        unsafe { cu!(cuStreamSynchronize(self.stream.0)) }
    }

    /// Sets the first `count` bytes of a buffer.
    pub fn set_bytes(&self, buffer: &Buffer, count: u64, byte: u8) -> Result<(), Failure> {
        let count = count.min(buffer.bytes()) as usize;
        // SAFETY: the range is inside the buffer.
        unsafe { cu!(cuMemsetD8Async(buffer.address(), byte, count, self.stream.0)) }
    }

    /// A new buffer that holds `values`, which are numbers or `repr(C)` structs without padding.
    pub fn upload<T: Copy>(&self, values: &[T]) -> Result<Buffer, Failure> {
        let (bytes, stream) = (size_of_val(values), self.stream.0);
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
        unsafe { cu!(cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), buffer.address(), bytes, self.stream.0)) }?;
        self.synchronize().map(|()| values)
    }

    /// Nothing can check that a kernel keeps to its buffers. A stray access harms only device memory, which the
    /// comparison with the reference or a sticky error then shows; that is why this runs in a worker.
    pub fn launch(&self, function: Function, geometry: Geometry, mut arguments: Arguments) -> Result<(), Failure> {
        let mut pointers: Vec<*mut c_void> = arguments.0.iter_mut().map(|slot| ptr::from_mut(slot).cast()).collect();
        // SAFETY: each pointer is to a slot, and the stream is live.
        unsafe { self.launcher.launch(function, geometry, self.stream.0, &mut pointers) }
    }

    /// Launches a kernel of `kernels/harness/`.
    pub fn launch_harness(&self, name: &str, grid: [u32; 2], arguments: Arguments) -> Result<(), Failure> {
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
        let stream = self.stream.0;
        // SAFETY: the event and the stream are live.
        let record = |event: &Event| unsafe { cu!(cuEventRecordWithFlags(event.0, stream, AS_NODE)) };
        let enqueue = || {
            let evicting = Arguments::default().with(self.evicting.address()).with(self.evicting.bytes() / 16);
            self.launch_harness("evict", self.full_grid(), evicting)?;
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
                calls::cuGraphDestroy(graph);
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
            cu!(cuGraphLaunch(graph.0, self.stream.0))?;
            self.synchronize()?;
            cu!(cuEventElapsedTime(&mut milliseconds, self.start.0, self.end.0))?;
        }
        Ok(1e3 * f64::from(milliseconds))
    }
}
