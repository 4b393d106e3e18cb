//! NVRTC, loaded at run time from wherever pip, conda or the toolkit put it.
#![allow(unsafe_code, reason = "calls a C library")]

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;
use std::{env, ptr};

use libloading::Library;

use crate::Error;
use crate::cache::{self, Binary, Compiled};
use crate::native::Build;

const HARNESS: &str = concat!(
    include_str!("../kernels/harness/elements.cuh"),
    include_str!("../kernels/harness/data.cu"),
    include_str!("../kernels/harness/reference.cu"),
);

/// The cache file that holds the harness for this architecture, compiled now if need be.
pub fn harness(
    cache_dir: &Path,
    arch: u32,
    nvrtc: impl FnOnce() -> Result<Arc<Nvrtc>, Error>,
) -> Result<PathBuf, Error> {
    let path = cache_dir.join(format!("harness/sm{arch}-{}.bin", cache::digest(HARNESS.as_bytes())));
    if cache::read(&path).is_none() {
        let cubin = nvrtc()?.compile(HARNESS, &[format!("--gpu-architecture=sm_{arch}")]);
        let cubin = cubin.map_err(|log| Error::Toolchain(format!("NVRTC cannot compile for sm_{arch}: {log}")))?;
        cache::write(&path, &Ok(Binary::default()), &cubin)?;
    }
    Ok(path)
}

pub struct Nvrtc {
    pub file: PathBuf,
    library: Library,
    /// NVRTC opens this by name, which outside the loader's path works only if it is already loaded.
    _builtins: Option<Library>,
}

type Program = *mut c_void;

impl Nvrtc {
    /// `python_path` is where an interpreter finds its packages.
    pub fn find(python_path: &[PathBuf]) -> Result<Self, Error> {
        let named = |variable, below| env::var_os(variable).map(|root| Path::new(&root).join(below));
        let wheels =
            python_path.iter().flat_map(|site| ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"].map(|at| site.join(at)));
        // A conda environment keeps it in `lib`, above `lib/python3.x`.
        let conda = python_path
            .iter()
            .filter_map(|site| Some(site.parent()?.to_owned()).filter(|above| above.ends_with("lib")));
        let folders = named("TILETUNE_NVRTC", "")
            .into_iter()
            .chain(wheels)
            .chain(conda)
            .chain(
                [named("CONDA_PREFIX", "lib"), named("CUDA_HOME", "lib64"), named("CUDA_PATH", "lib64")]
                    .into_iter()
                    .flatten(),
            )
            .chain(["/usr/local/cuda/lib64".into(), PathBuf::new()]);
        let mut files = folders.flat_map(|folder| ["libnvrtc.so.13", "libnvrtc.so.12"].map(|name| folder.join(name)));
        files.find_map(|file| Self::open(&file)).ok_or_else(|| {
            Error::Toolchain(
                "NVRTC was not found; run `pip install nvidia-cuda-nvrtc`, or set TILETUNE_NVRTC to its folder".into(),
            )
        })
    }

    fn open(file: &Path) -> Option<Self> {
        // SAFETY: these are NVIDIA's libraries, which have no initialisers with demands on the caller.
        let load = |path: &Path| unsafe { Library::new(path) }.ok();
        let library = load(file)?;
        let beside = file.parent()?.read_dir().into_iter().flatten().flatten();
        let mut builtins =
            beside.filter(|entry| entry.file_name().to_string_lossy().starts_with("libnvrtc-builtins.so."));
        Some(Self { file: file.to_owned(), library, _builtins: builtins.find_map(|entry| load(&entry.path())) })
    }

    /// Such as `13.0`.
    pub fn version(&self) -> String {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the type is that of nvrtc.h, and it writes two integers.
        unsafe {
            self.symbol::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")
                .map(|get| get(&mut major, &mut minor))
                .ok()
        };
        format!("{major}.{minor}")
    }

    /// Compiles a native kernel. A failure keeps the log's first error.
    pub fn build(&self, source: &str, build: &Build, arch: u32) -> (Compiled, Vec<u8>) {
        // Hopper's own instructions need the target that promises nothing to later GPUs.
        let target = format!("--gpu-architecture=sm_{arch}{}", if arch == 90 { "a" } else { "" });
        let start = Instant::now();
        match self.compile(&format!("{}{source}", build.defines), &[target, "--std=c++17".into()]) {
            Ok(cubin) => {
                let (symbol, compile_s) = (build.symbol.to_owned(), start.elapsed().as_secs_f64());
                (
                    Ok(Binary {
                        symbol,
                        threads: build.threads,
                        shared_bytes: build.shared_bytes,
                        compile_s,
                        ..Binary::default()
                    }),
                    cubin,
                )
            }
            Err(log) => (Err(log.lines().find(|line| line.contains("error")).unwrap_or(&log).to_owned()), Vec::new()),
        }
    }

    /// The cubin, or the compiler's log.
    fn compile(&self, source: &str, options: &[String]) -> Result<Vec<u8>, String> {
        let text = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let source = text(source)?;
        let options = options.iter().map(|option| text(option)).collect::<Result<Vec<_>, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        type Texts = *const *const c_char;
        type Create = unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;

        // SAFETY: the types are those of nvrtc.h, the strings outlive the calls, and the program is destroyed once.
        unsafe {
            let create = self.symbol::<Create>("nvrtcCreateProgram")?;
            let compile = self.symbol::<unsafe extern "C" fn(Program, c_int, Texts) -> c_int>("nvrtcCompileProgram")?;
            let destroy = self.symbol::<unsafe extern "C" fn(*mut Program) -> c_int>("nvrtcDestroyProgram")?;
            let mut program = ptr::null_mut();
            if create(&mut program, source.as_ptr(), c"tiletune.cu".as_ptr(), 0, ptr::null(), ptr::null()) != 0 {
                return Err("it could not create a program".into());
            }
            let result = match compile(program, options.len() as c_int, options.as_ptr()) {
                0 => self.fetch(program, "nvrtcGetCUBIN"),
                _ => self
                    .fetch(program, "nvrtcGetProgramLog")
                    .and_then(|log| Err(String::from_utf8_lossy(&log).trim_matches(['\0', '\n']).to_owned())),
            };
            destroy(&mut program);
            result
        }
    }

    /// # Safety
    /// `program` is live, and `getter` is one of NVRTC's getters that has a `Size` twin.
    unsafe fn fetch(&self, program: Program, getter: &str) -> Result<Vec<u8>, String> {
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe {
            let mut size = 0;
            self.symbol::<unsafe extern "C" fn(Program, *mut usize) -> c_int>(&format!("{getter}Size"))?(
                program, &mut size,
            );
            let mut bytes = vec![0; size];
            match self.symbol::<unsafe extern "C" fn(Program, *mut u8) -> c_int>(getter)?(program, bytes.as_mut_ptr()) {
                0 => Ok(bytes),
                code => Err(format!("{getter} failed with code {code}")),
            }
        }
    }

    /// # Safety
    /// `F` is the function's type, and it is not called after `self` is dropped.
    unsafe fn symbol<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller's promise.
        unsafe { self.library.get::<F>(name.as_bytes()) }.map(|symbol| *symbol).map_err(|error| error.to_string())
    }
}
