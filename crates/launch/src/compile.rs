//! A native kernel's source, compiled through the binary cache.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;

use crate::Error;
use crate::build::Build;
use crate::cache::{self, Answer, Binary};
use crate::nvrtc::Nvrtc;

/// As in the tuner, which bounds the memory of compiles that run at once.
const MOST_THREADS: usize = 24;

/// CUDA C++ for one architecture, with its compiler and its cache.
pub struct CudaSource {
    nvrtc: Arc<Nvrtc>,
    text: String,
    arch: u32,
    cache_dir: PathBuf,
    pub digest: String,
    pub nvrtc_version: String,
}

impl CudaSource {
    pub fn new(nvrtc: Arc<Nvrtc>, parts: &[&str], arch: u32, cache_dir: &Path) -> Self {
        let text = parts.concat();
        let (digest, nvrtc_version) = (cache::digest(text.as_bytes()), nvrtc.version());
        Self { nvrtc, text, arch, cache_dir: cache_dir.to_owned(), digest, nvrtc_version }
    }

    /// Where the cache keeps a build. The tuner and an engine share it.
    pub fn path(&self, build: &Build) -> PathBuf {
        let key = serde_json::json!((build, self.arch));
        cache::path(&self.cache_dir, ("nvrtc", &self.nvrtc_version), &self.digest, &key)
    }

    pub fn compile(&self, build: &Build) -> Answer {
        self.nvrtc.build(&self.text, build, self.arch)
    }

    /// The binary and the cubin of each build. Those that the cache lacks are compiled on all cores.
    pub fn binaries(&self, builds: &[&Build]) -> Result<Vec<(Binary, Vec<u8>)>, Error> {
        let (next, results) = (AtomicUsize::new(0), Vec::from_iter(builds.iter().map(|_| OnceLock::new())));
        let work = || {
            let mut indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            while let Some(index) = indices.next().filter(|&index| index < builds.len()) {
                results[index].get_or_init(|| self.binary(builds[index]));
            }
        };
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS).min(builds.len());
        thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    fn binary(&self, build: &Build) -> Result<(Binary, Vec<u8>), Error> {
        let unbuilt = |reason: &str| Error::Kernel(format!("a native kernel does not compile: {reason}"));
        let path = self.path(build);
        let (compiled, cubin) = match cache::read(&path) {
            Some(cached) => cached,
            None => match self.compile(build) {
                Answer::Lasting(compiled, cubin) => {
                    cache::write(&path, &compiled, &cubin).map(|()| (compiled, cubin))?
                }
                Answer::Died(reason) => return Err(unbuilt(&reason)),
                Answer::Late => return Err(unbuilt("it took too long")),
            },
        };
        Ok((compiled.map_err(|reason| unbuilt(&reason))?, cubin))
    }
}
