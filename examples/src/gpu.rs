//! A context, a stream and buffers that are owned through cudarc, as an engine's would be. tiletune only borrows them.
#![allow(unsafe_code, reason = "copies plain numbers as bytes")]

use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaSlice, CudaStream, DevicePtr};
use tiletune::native::{Runtime, Stream};

/// The first GPU.
pub struct Gpu {
    stream: Arc<CudaStream>,
    /// Prepares kernels in this GPU's context.
    pub runtime: Runtime,
}

/// Device memory that holds plain numbers of type `T`.
pub struct Buffer<T> {
    bytes: CudaSlice<u8>,
    /// What a kernel is given.
    pub address: u64,
    numbers: PhantomData<T>,
}

impl Gpu {
    /// Makes a context, current on this thread, and a stream.
    pub fn open() -> Result<Self> {
        let context = CudaContext::new(0)?;
        // SAFETY: all work is on one stream, so none needs ordering by events, which a capture would not allow.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream()?;
        Ok(Self { stream, runtime: Runtime::current(tiletune::Job::default().cache_dir)? })
    }

    /// The stream, lent.
    pub fn stream(&self) -> Stream {
        Stream::from_raw(self.stream.cu_stream())
    }

    /// A copy of `values`, which are plain numbers.
    pub fn upload<T: Copy>(&self, values: &[T]) -> Result<Buffer<T>> {
        // SAFETY: numbers have no padding.
        self.buffer(unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) })
    }

    /// `count` numbers with every bit set, which in every float type is NaN.
    pub fn poisoned<T>(&self, count: usize) -> Result<Buffer<T>> {
        self.buffer(&vec![0xff; count * size_of::<T>()])
    }

    fn buffer<T>(&self, bytes: &[u8]) -> Result<Buffer<T>> {
        let bytes = self.stream.clone_htod(if bytes.is_empty() { &[0][..] } else { bytes })?;
        let address = bytes.device_ptr(&self.stream).0;
        Ok(Buffer { bytes, address, numbers: PhantomData })
    }

    /// A buffer's numbers, once the stream has finished.
    pub fn download<T: Copy>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        let bytes = self.stream.clone_dtoh(&buffer.bytes)?;
        self.stream.synchronize()?;
        // SAFETY: each chunk has the size of a `T`, and any bits are a number.
        Ok(bytes
            .chunks_exact(size_of::<T>())
            .map(|chunk| unsafe { chunk.as_ptr().cast::<T>().read_unaligned() })
            .collect())
    }

    /// A graph of what `enqueue` launches. The capture fails if anything in this thread allocates or waits meanwhile.
    pub fn capture(&self, enqueue: impl FnOnce(Stream) -> Result<()>) -> Result<CudaGraph> {
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let enqueued = enqueue(self.stream());
        let graph = self.stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        enqueued?;
        graph?.context("nothing was captured")
    }
}
