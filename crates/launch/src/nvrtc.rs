//! NVRTC, loaded at run time from wherever pip, conda or the toolkit put it.
#![allow(unsafe_code, reason = "calls a C library")]

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, ptr};

use libloading::Library;

use crate::Error;
use crate::build::Build;
use crate::cache::{Answer, Binary};

/// `NVRTC_ERROR_COMPILATION`, the one failure that can be down to the source.
const FAULTY_SOURCE: c_int = 6;

/// Major and minor.
pub type Version = (c_int, c_int);

/// The version of CUDA that this machine's driver is for, if it has one.
pub fn driver_version() -> Option<Version> {
    let mut version = 0;
    // SAFETY: the library is NVIDIA's, the type is that of cuda.h, and the call needs no `cuInit`.
    let status = unsafe {
        let driver = Library::new("libcuda.so.1").ok()?;
        driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDriverGetVersion").ok()?(&mut version)
    };
    (status == 0 && version > 0).then_some((version / 1000, version % 1000 / 10))
}

/// A driver loads the binaries of any NVRTC up to its own major version.
pub fn suits(nvrtc_major: c_int, driver: Option<Version>) -> bool {
    driver.is_none_or(|(major, _)| nvrtc_major <= major)
}

/// The package on PyPI whose NVRTC suits the driver.
pub fn package(driver: Option<Version>) -> &'static str {
    if suits(13, driver) { "nvidia-cuda-nvrtc" } else { "nvidia-cuda-nvrtc-cu12" }
}

/// The first of some NVRTCs that suits the driver.
fn choose<T>(found: impl Iterator<Item = (Version, T)>, driver: Option<Version>) -> Result<T, Error> {
    let mut newer = None;
    for (version, nvrtc) in found {
        if suits(version.0, driver) {
            return Ok(nvrtc);
        }
        newer = Some(version);
    }
    let package = package(driver);
    let cause = match newer.zip(driver) {
        Some(((major, minor), driver)) => {
            format!("NVRTC {major}.{minor} is too new for this driver, which is for CUDA {}.{}", driver.0, driver.1)
        }
        None => "NVRTC was not found".into(),
    };
    Err(Error::Toolchain(format!("{cause}; run `pip install {package}`, or set TILETUNE_NVRTC to its folder")))
}

/// Why a compile gave no cubin.
pub struct Failure {
    pub log: String,
    /// Whether the same compile would fail again, and not for want of memory or of a library.
    is_lasting: bool,
}

impl Failure {
    fn new(status: c_int, log: String) -> Self {
        let is_short = ["out of memory", "memory allocation"].iter().any(|sign| log.to_lowercase().contains(sign));
        Self { is_lasting: status == FAULTY_SOURCE && !is_short, log }
    }
}

impl From<String> for Failure {
    fn from(log: String) -> Self {
        Self { log, is_lasting: false }
    }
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
        let files = folders.flat_map(|folder| ["libnvrtc.so.13", "libnvrtc.so.12"].map(|name| folder.join(name)));
        choose(files.filter_map(|file| Self::open(&file)).map(|nvrtc| (nvrtc.numbers(), nvrtc)), driver_version())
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
        let (major, minor) = self.numbers();
        format!("{major}.{minor}")
    }

    fn numbers(&self) -> Version {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the type is that of nvrtc.h, and it writes two integers.
        unsafe {
            self.symbol::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")
                .map(|get| get(&mut major, &mut minor))
                .ok()
        };
        (major, minor)
    }

    /// Compiles a native kernel. A failure keeps the log's first error.
    pub fn build(&self, source: &str, build: &Build, arch: u32) -> Answer {
        // Hopper's own instructions need the target that promises nothing to later GPUs.
        let target = format!("--gpu-architecture=sm_{arch}{}", if arch == 90 { "a" } else { "" });
        let start = Instant::now();
        match self.compile(&format!("{}{source}", build.defines), &[target, "--std=c++17".into()]) {
            Ok(cubin) => {
                let (symbol, compile_s) = (build.symbol.to_owned(), start.elapsed().as_secs_f64());
                Answer::Lasting(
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
            Err(Failure { log, is_lasting }) => {
                let reason = log.lines().find(|line| line.contains("error")).unwrap_or(&log).to_owned();
                if is_lasting { Answer::Lasting(Err(reason), Vec::new()) } else { Answer::Died(reason) }
            }
        }
    }

    pub fn compile(&self, source: &str, options: &[String]) -> Result<Vec<u8>, Failure> {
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
                return Err(String::from("it could not create a program").into());
            }
            let result = match compile(program, options.len() as c_int, options.as_ptr()) {
                0 => self.fetch(program, "nvrtcGetCUBIN").map_err(Failure::from),
                status => {
                    let log = self.fetch(program, "nvrtcGetProgramLog").unwrap_or_default();
                    let log = String::from_utf8_lossy(&log).trim_matches(['\0', '\n']).to_owned();
                    Err(Failure::new(
                        status,
                        if log.is_empty() { format!("NVRTC failed with code {status}") } else { log },
                    ))
                }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_nvrtc_that_is_newer_than_the_driver_is_passed_over() {
        let both = [((13, 0), "new"), ((12, 9), "old")];
        let chosen = |found: &[_], driver| choose(found.iter().copied(), driver).map_err(|error| error.to_string());
        assert_eq!([chosen(&both, None), chosen(&both, Some((13, 0)))], [Ok("new"), Ok("new")]);
        assert_eq!(chosen(&both, Some((12, 4))), Ok("old"));
        let error = chosen(&both[..1], Some((12, 4))).unwrap_err();
        assert!(error.contains("13.0 is too new") && error.contains("nvidia-cuda-nvrtc-cu12"), "{error}");
    }

    #[test]
    fn only_a_fault_in_the_source_lasts() {
        let lasts = |status, log: &str| Failure::new(status, log.into()).is_lasting;
        assert!(lasts(FAULTY_SOURCE, "error: static assertion failed"));
        assert!(!lasts(FAULTY_SOURCE, "catastrophic error: out of memory") && !lasts(1, "") && !lasts(7, "error"));
    }
}
