//! Native kernels in a caller's own context: compiled and loaded once, then launched on the caller's stream.
#![allow(unsafe_code, reason = "launches on a caller's pointers")]

use std::collections::HashMap;
use std::ffi::c_void;
use std::path::Path;
use std::sync::Arc;

use cust::context::CurrentContext;
use tiletune_space::{GpuLimits, Rejection};
use tiletune_tunecfg::{Catalog, Engine, Layout, Table};

use super::driver::{self, Failure, Function, Geometry, Launcher, Module, Slot};
use super::tensor_map::native_argument;
use crate::native::{Build, Value};
use crate::{Call, Compiler, Error, Kernel, Source, Target, cache};

/// A borrowed `CUstream` or `cudaStream_t`. It is never synchronised or destroyed.
#[derive(Clone, Copy, Debug)]
pub struct Stream(*mut c_void);

impl Stream {
    /// Wraps a raw stream; null is the default stream.
    pub fn from_raw<T>(stream: *mut T) -> Self {
        Self(stream.cast())
    }
}

/// Compiles and loads native kernels for the calling thread's current CUDA context, which stays the caller's.
///
/// It is needed only while kernels are prepared, and can be dropped afterwards.
pub struct Runtime {
    gpu: GpuLimits,
    compiler: Compiler,
    launcher: Launcher,
}

/// A kernel in a context. It must be dropped before that context is destroyed.
#[derive(Clone)]
pub struct Loaded {
    function: Function,
    geometry: Geometry,
    launcher: Launcher,
    _module: Arc<Module>,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Driver(failure.to_string())
    }
}

impl Runtime {
    /// Keeps binaries in `cache_dir`, so that a second start compiles nothing.
    ///
    /// NVRTC is sought in `$TILETUNE_NVRTC`, conda's and the toolkit's folders, and the loader's path.
    pub fn current(cache_dir: impl AsRef<Path>) -> Result<Self, Error> {
        let device = CurrentContext::get_device();
        let device =
            device.map_err(|cause| Error::Driver(format!("this thread has no current CUDA context ({cause})")))?;
        let compiler = Compiler::new(Err("no Python is used".into()), cache_dir.as_ref(), None, None);
        Ok(Self { gpu: driver::limits(device)?, compiler, launcher: Launcher::new()? })
    }

    /// The context's device.
    pub fn gpu(&self) -> &GpuLimits {
        &self.gpu
    }

    /// Compiles these builds of one source, in parallel, and loads them in order.
    pub fn load(&self, source: Source, builds: impl IntoIterator<Item = Build>) -> Result<Vec<Loaded>, Error> {
        let program = self.compiler.program(None, source, &self.gpu)?;
        let submit = |build| self.compiler.submit(&program, &Call::native(build, [0; 3], []), true, true);
        let launches = builds.into_iter().map(submit).collect::<Result<Vec<_>, _>>()?;
        let unbuilt = |reason: &str| Error::Kernel(format!("a native kernel does not compile: {reason}"));
        let binaries =
            self.compiler.wait_all(&launches)?.map_err(|outcome| unbuilt(outcome.reason().unwrap_or_default()))?;

        let (mut modules, dependent) = (HashMap::new(), Target::new(self.gpu.clone()).arch() >= 90);
        let mut loaded = Vec::new();
        for (launch, binary) in launches.iter().zip(binaries) {
            if !modules.contains_key(&launch.binary) {
                let (_, cubin) = cache::read(&launch.binary).ok_or_else(|| unbuilt("its binary has left the cache"))?;
                modules.insert(&launch.binary, Arc::new(Module::load(&cubin)?));
            }
            let module = modules[&launch.binary].clone();
            let geometry =
                Geometry { grid: [0; 3], threads: binary.threads, shared_bytes: binary.shared_bytes, dependent };
            let function = module.function(&binary.symbol, binary.shared_bytes)?;
            loaded.push(Loaded { function, geometry, launcher: self.launcher, _module: module });
        }
        Ok(loaded)
    }

    /// Loads a kernel for each entry of its table in `tables`, or of its defaults if there is none for this GPU.
    pub fn load_table<K: Kernel + Layout>(
        &self,
        kernel: &K,
        tables: &Catalog,
        build: impl Fn(&K::Config) -> Result<Build, Rejection>,
    ) -> Result<Table<(K::Config, Loaded)>, Error> {
        let table = self.table(kernel, tables)?;
        let builds = table.iter().map(|(_, config)| build(config)).collect::<Result<Vec<_>, _>>()?;
        let loaded = self.load(kernel.source(), builds)?;
        Ok(table.iter().zip(loaded).map(|((size, config), loaded)| (size, (config.clone(), loaded))).collect())
    }

    /// A kernel's table in `tables`, or its defaults if there is none for this GPU.
    pub fn table<K: Kernel + Layout>(&self, kernel: &K, tables: &Catalog) -> Result<Table<K::Config>, Error> {
        let defaults = || {
            kernel.standard_batch_sizes().into_iter().map(|size| (size, kernel.default_entry(size))).collect::<Table>()
        };
        let tuned = tables.table(&kernel.file_name(), Engine::Native, &self.gpu.name)?;
        Ok(tuned.map_or_else(|| defaults().to_typed(), Ok)?)
    }
}

impl Loaded {
    /// Enqueues the kernel; an empty grid is no launch. It never compiles, allocates or waits, so it can be captured.
    ///
    /// # Safety
    /// The kernel's context is current and owns `stream`. `values` are the kernel's parameters, and each address leads
    /// to as much device memory as the kernel uses there, which stays valid until it has run.
    pub unsafe fn launch<const N: usize>(
        &self,
        stream: Stream,
        grid: [u32; 3],
        values: [Value<u64>; N],
    ) -> Result<(), Error> {
        if grid.contains(&0) {
            return Ok(());
        }
        let mut slots = [Slot([0; 128]); N];
        for (slot, value) in slots.iter_mut().zip(values) {
            *slot = native_argument(value)?;
        }
        let mut pointers = slots.each_mut().map(|slot| std::ptr::from_mut(slot).cast());
        // SAFETY: the caller's promise.
        Ok(unsafe {
            self.launcher.launch(self.function, Geometry { grid, ..self.geometry }, stream.0.cast(), &mut pointers)
        }?)
    }
}

/// Refuses an address that a kernel's 16-byte accesses would fault on.
pub fn require_aligned(addresses: &[(&str, u64)]) -> Result<(), Error> {
    match addresses.iter().find(|(_, address)| *address == 0 || !address.is_multiple_of(16)) {
        Some((name, address)) => {
            Err(Error::Argument(format!("{name} is at {address:#x}, but must be a multiple of 16 and not null")))
        }
        None => Ok(()),
    }
}
