//! A kernel's code, ready to be compiled for one kind of GPU.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tiletune_launch::cache;
use tiletune_launch::compile::CudaSource;
use tiletune_launch::nvrtc::Nvrtc;
use tiletune_space::GpuLimits;

use crate::native::Build;
use crate::protocol::{Launch, Value};
use crate::triton::{Job, Lifted, bind};
use crate::{Arg, Call, Error, Target};

/// An engine's kernel or one of ours, with the compiler that builds it.
#[derive(Clone)]
pub struct Program {
    target: Target,
    code: Code,
    digest: String,
    compiler_version: String,
    cache_dir: PathBuf,
}

#[derive(Clone)]
enum Code {
    Triton(Arc<Lifted>),
    Cuda(Arc<CudaSource>),
}

/// One compile.
pub(crate) enum Order {
    Triton(Arc<Lifted>, Job),
    Cuda(Arc<CudaSource>, Build),
}

impl Program {
    pub(crate) fn triton(lifted: Arc<Lifted>, version: &str, gpu: &GpuLimits, cache_dir: &Path) -> Self {
        let target = lifted.target(gpu);
        let (digest, compiler_version) = (cache::digest(lifted.source.as_bytes()), version.to_owned());
        Self { target, code: Code::Triton(lifted), digest, compiler_version, cache_dir: cache_dir.to_owned() }
    }

    pub(crate) fn cuda(nvrtc: Arc<Nvrtc>, parts: &[&str], gpu: &GpuLimits, cache_dir: &Path) -> Self {
        let target = Target::new(gpu.clone());
        let source = Arc::new(CudaSource::new(nvrtc, parts, target.arch(), cache_dir));
        let (digest, compiler_version) = (source.digest.clone(), source.nvrtc_version.clone());
        Self { target, code: Code::Cuda(source), digest, compiler_version, cache_dir: cache_dir.to_owned() }
    }

    /// The device and the kernel's signature.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// A hash of the kernel's source.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    /// `triton` or `nvrtc`, and its version.
    pub fn compiler(&self) -> (&'static str, &str) {
        (if matches!(self.code, Code::Triton(_)) { "triton" } else { "nvrtc" }, &self.compiler_version)
    }

    /// A call's launch, and the compile that it needs. Unless `exact`, varying arguments do not shape the binary.
    pub(crate) fn order(&self, call: &Call, exact: bool) -> Result<(Launch, Order), Error> {
        let arch = self.target.arch();
        let (binary, values, order) = match (&self.code, &call.build) {
            (Code::Triton(lifted), None) => {
                let (job, values) = bind(&self.target, call, exact)?;
                let binary = cache::path(&self.cache_dir, self.compiler(), &self.digest, &serde_json::json!(job));
                (binary, values, Order::Triton(lifted.clone(), job))
            }
            (Code::Cuda(source), Some(build)) => {
                let value = |(_, arg): &(_, Arg)| match arg {
                    Arg::Native(value) => Some(Value::Native(value.map(|tensor| tensor.spec.name.clone()))),
                    _ => None,
                };
                let order = Order::Cuda(source.clone(), build.clone());
                (source.path(build), call.args.iter().filter_map(value).collect(), order)
            }
            _ => return Err(Error::Kernel(format!("{} is not a kernel of this source", call.function))),
        };
        Ok((Launch { binary, grid: call.grid, dependent: call.dependent && arch >= 90, values }, order))
    }
}
