//! Native kernels in a caller's own context: compiled and loaded once, then launched on the caller's stream.
#![allow(unsafe_code, reason = "launches on a caller's pointers")]

use std::collections::{HashMap, HashSet};
use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use serde::de::DeserializeOwned;
use tiletune_space::{GpuLimits, Rejection};
use tiletune_tunecfg::{Catalog, Engine, Entry, FileName, Layout, Table};

use crate::build::Build;
use crate::compile::CudaSource;
use crate::driver::chain::Chain;
use crate::driver::{self, Failure, Function, Geometry, Launcher, Module, Slot, fill_slots};
use crate::nvrtc::Nvrtc;
use crate::value::Value;
use crate::{Error, Kernel, Language, Source, Target};

/// A borrowed `CUstream` or `cudaStream_t`. It is never synchronised or destroyed.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub(crate) raw: *mut c_void,
    /// Where launches wait to be enqueued together, or null.
    pub(crate) chain: *mut Chain,
}

impl Stream {
    /// Wraps a raw stream; null is the default stream.
    pub fn from_raw<T>(stream: *mut T) -> Self {
        Self { raw: stream.cast(), chain: std::ptr::null_mut() }
    }
}

/// Compiles and loads native kernels for the calling thread's current CUDA context, which stays the caller's.
///
/// It is needed only while kernels are prepared, and can be dropped afterwards.
pub struct Runtime {
    gpu: GpuLimits,
    /// Or why there is none.
    nvrtc: OnceLock<Result<Arc<Nvrtc>, String>>,
    python_path: Vec<PathBuf>,
    cache_dir: PathBuf,
    launcher: Launcher,
    lender: OnceLock<&'static str>,
}

/// A kernel in a context. It must be dropped before that context is destroyed.
#[derive(Clone)]
pub struct Loaded {
    function: Function,
    geometry: Geometry,
    launcher: Launcher,
    _module: Arc<Module>,
}

impl std::fmt::Debug for Loaded {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Loaded").field("geometry", &self.geometry).finish_non_exhaustive()
    }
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
        let device = driver::current_device()
            .map_err(|cause| Error::Driver(format!("this thread has no current CUDA context ({cause})")))?;
        let (gpu, cache_dir) = (driver::limits(device)?, cache_dir.as_ref().to_owned());
        let (nvrtc, python_path, lender) = Default::default();
        Ok(Self { gpu, nvrtc, python_path, cache_dir, launcher: Launcher::new()?, lender })
    }

    /// Seeks NVRTC among an interpreter's packages too, as the tuner does, so that both use one cache.
    #[doc(hidden)]
    pub fn with_python_path(self, python_path: Vec<PathBuf>) -> Self {
        Self { python_path, ..self }
    }

    /// The context's device.
    pub fn gpu(&self) -> &GpuLimits {
        &self.gpu
    }

    /// The other card whose table a kernel has taken, if one has. A Hopper card with no table of its own for a shape
    /// takes the nearest card's.
    pub fn lender(&self) -> Option<&'static str> {
        self.lender.get().copied()
    }

    /// Compiles these builds of one source, in parallel, and loads them in order.
    pub fn load(&self, source: Source, builds: impl IntoIterator<Item = Build>) -> Result<Vec<Loaded>, Error> {
        let Language::Cuda(parts) = source.language() else {
            return Err(Error::Kernel("only a native kernel can be loaded, and this is an engine's".into()));
        };
        let nvrtc =
            self.nvrtc.get_or_init(|| Nvrtc::find(&self.python_path).map(Arc::new).map_err(|cause| cause.to_string()));
        let arch = Target::new(self.gpu.clone()).arch();
        let source = CudaSource::new(nvrtc.clone().map_err(Error::Toolchain)?, parts, arch, &self.cache_dir);

        let builds: Vec<_> = builds.into_iter().collect();
        let distinct = Vec::from_iter(builds.iter().collect::<HashSet<_>>());
        let mut loaded = HashMap::new();
        for (&build, (binary, cubin)) in distinct.iter().zip(source.binaries(&distinct)?) {
            let module = Arc::new(Module::load(cubin)?);
            let (threads, shared_bytes) = (binary.threads, binary.shared_bytes);
            let geometry = Geometry { grid: [0; 3], threads, shared_bytes, dependent: arch >= 90 };
            let function = module.function(&binary.symbol, shared_bytes)?;
            loaded.insert(build, Loaded { function, geometry, launcher: self.launcher, _module: module });
        }
        Ok(builds.iter().map(|build| loaded[build].clone()).collect())
    }

    /// Loads a kernel for each entry of its table in `tables`, or of its defaults if there is none for this GPU.
    pub fn load_table<K: Kernel + Layout>(
        &self,
        kernel: &K,
        tables: &Catalog,
        build: impl Fn(&K::Config) -> Result<Build, Rejection>,
    ) -> Result<Table<(K::Config, Loaded)>, Error> {
        let (source, table) = (kernel.source(), self.table(kernel, tables)?);
        let builds = table.iter().map(|(_, config)| build(config)).collect::<Result<Vec<_>, _>>()?;
        let loaded = self.load(source, builds)?;
        Ok(table.iter().zip(loaded).map(|((size, config), loaded)| (size, (config.clone(), loaded))).collect())
    }

    /// Whether `tables` has a table for a kernel on this GPU.
    #[doc(hidden)]
    pub fn has_table(&self, kernel: &impl Layout, tables: &Catalog) -> Result<bool, Error> {
        Ok(self.find::<Entry>(&kernel.file_name(), tables)?.is_some())
    }

    fn find<T: DeserializeOwned>(&self, name: &FileName, tables: &Catalog) -> Result<Option<Table<T>>, Error> {
        if let Some(own) = tables.table(name, Engine::Native, &self.gpu.name)? {
            return Ok(Some(own));
        }
        for lender in self.gpu.lenders() {
            if let Some(table) = tables.table(name, Engine::Native, lender)? {
                self.lender.get_or_init(|| lender);
                return Ok(Some(table));
            }
        }
        Ok(None)
    }

    /// A kernel's table in `tables`, or its defaults if there is none for this GPU.
    pub fn table<K: Kernel + Layout>(&self, kernel: &K, tables: &Catalog) -> Result<Table<K::Config>, Error> {
        let defaults = || {
            kernel.standard_batch_sizes().into_iter().map(|size| (size, kernel.default_entry(size))).collect::<Table>()
        };
        Ok(self.find(&kernel.file_name(), tables)?.map_or_else(|| defaults().to_typed(), Ok)?)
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
        let geometry = Geometry { grid, ..self.geometry };
        // SAFETY: a chain is there only during `Together::launch`, whose caller has made the same promise.
        if let Some(chain) = unsafe { stream.chain.as_mut() } {
            return Ok(chain.push(self.function, geometry, &values)?);
        }
        let mut slots = [Slot::ZERO; N];
        fill_slots(&mut slots, &values)?;
        let mut pointers = slots.each_mut().map(|slot| std::ptr::from_mut(slot).cast());
        // SAFETY: the caller's promise.
        Ok(unsafe { self.launcher.launch(self.function, geometry, stream.raw.cast(), &mut pointers) }?)
    }
}

/// Refuses a launch for this reason, unless something holds.
#[doc(hidden)]
pub fn require(holds: bool, reason: &str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::Argument(reason.into())) }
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

/// Refuses the address of a list of 4-byte values, where one is given, that is null or that a kernel would fault on.
#[doc(hidden)]
pub fn require_words(addresses: &[(&str, Option<u64>)]) -> Result<(), Error> {
    for &(name, address) in addresses {
        if let Some(address) = address.filter(|&address| address == 0 || !address.is_multiple_of(4)) {
            return Err(Error::Argument(format!(
                "{name} is at {address:#x}, but must be a multiple of 4 and not null"
            )));
        }
    }
    Ok(())
}
