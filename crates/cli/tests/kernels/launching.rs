//! What an engine's runtime does before it meets the driver.

use std::path::Path;
use std::sync::Arc;

use tiletune::{Engine, LoraKernel};
use tiletune_gpu_bench::{Compiler, Python};
use tiletune_launch::compile::CudaSource;
use tiletune_launch::cubin::parameter_bytes;
use tiletune_launch::native::Build;
use tiletune_launch::nvrtc::Nvrtc;
use tiletune_launch::{Kernel, Language, Source, Target};
use tiletune_lora_csgmv::{Lora, NativeExpand, NativeShrink};
use tiletune_space::GpuLimits;
use tiletune_tunecfg::Layout;

pub struct Toolchain<'a> {
    cache: &'a Path,
    tuner: Compiler,
    pub nvrtc: Arc<Nvrtc>,
}

impl<'a> Toolchain<'a> {
    pub fn new(cache: &'a Path) -> Self {
        let python = Python::probe(&crate::cases::variable("TILETUNE_TEST_PYTHON"), cache).unwrap();
        let tuner = Compiler::new(Ok(python), cache, None, None);
        // It lies in the wheel's `nvidia/cu13/lib`.
        let site = tuner.nvrtc().unwrap().1.ancestors().nth(4).unwrap().to_owned();
        Self { cache, tuner, nvrtc: Arc::new(Nvrtc::find(&[site]).unwrap()) }
    }

    pub fn source(&self, source: Source, gpu: &GpuLimits) -> CudaSource {
        let Language::Cuda(parts) = source.language() else { panic!("{source:?} is not native") };
        CudaSource::new(self.nvrtc.clone(), parts, Target::new(gpu.clone()).arch(), self.cache)
    }

    fn check(&self, kernel: &(impl Kernel + Layout), gpu: &GpuLimits) {
        let config = kernel.default_entry(16).to_typed().unwrap();
        let plan = kernel.plan(&Target::new(gpu.clone()), 16, &config);
        let builds: Vec<_> = plan.calls.iter().map(|call| call.build.as_ref().unwrap()).collect();
        let binaries = self.source(kernel.source(), gpu).binaries(&builds).unwrap();
        for (call, (binary, cubin)) in plan.calls.iter().zip(binaries) {
            let parameters = parameter_bytes(&cubin, &binary.symbol).unwrap();
            assert_eq!(parameters.len(), call.args.len(), "{} on {}", call.function, gpu.name);
        }
        let program = self.tuner.program(None, kernel.source(), gpu).unwrap();
        assert_eq!(self.tuner.fill(&program, &[plan]).unwrap(), [None]);
        assert_eq!(self.tuner.totals().compiled, 0, "the tuner finds what an engine has compiled");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn each_launch_has_an_argument_for_each_parameter_and_shares_the_tuners_cache() {
    let (cache, gpu) = (tempfile::tempdir().unwrap(), &GpuLimits::h100());
    let (toolchain, lora) = (Toolchain::new(cache.path()), Lora::new(LoraKernel::Shrink, 256, vec![256], 16));
    let w8a8 = tiletune_w8a8_block::W8a8::new(Engine::Native, 256, 256);
    toolchain.check(&tiletune_w8a8_block::Native::new(w8a8, gpu, None).unwrap(), gpu);
    toolchain.check(&tiletune_mot::Native::new(tiletune_mot::Mot::new(256, 256), gpu, None).unwrap(), gpu);
    let layer = tiletune_fused_moe::Layer::new(4, 2, 256, 128);
    toolchain.check(&tiletune_fused_moe::Native::new(layer, gpu, None, 0).unwrap(), gpu);
    toolchain.check(&NativeShrink::new(lora.clone(), 16, gpu, None).unwrap(), gpu);
    toolchain.check(&NativeExpand::new(lora, 16, gpu).unwrap(), gpu);
}

#[test]
#[ignore = "needs NVRTC"]
fn a_cubin_tells_its_parameters_on_each_architecture() {
    const SOURCE: Source = Source::cuda(&[r#"
        template <int N> struct Bytes { char all[N]; };
        extern "C" __global__ void none() {}
        extern "C" __global__ void some(int, float*, Bytes<128>, short) {}
        extern "C" __global__ void large(int, Bytes<5000>) {}
    "#]);
    let cache = tempfile::tempdir().unwrap();
    let (toolchain, build) = (Toolchain::new(cache.path()), Build::new("some", 32));
    for gpu in crate::gpus() {
        let (_, cubin) = toolchain.source(SOURCE, &gpu).binaries(&[&build]).unwrap().remove(0);
        let found = ["none", "some", "large", "absent"].map(|symbol| parameter_bytes(&cubin, symbol));
        assert_eq!(found, [Some(vec![]), Some(vec![4, 8, 128, 2]), Some(vec![4, 5000]), None], "{}", gpu.name);
        for end in 0..cubin.len() {
            assert!(parameter_bytes(&cubin[..end], "some").is_none_or(|cut| Some(cut) == found[1]), "cut at {end}");
        }
    }
    let faulty = toolchain.source(Source::cuda(&["nonsense"]), &GpuLimits::h100()).binaries(&[&build]);
    assert!(faulty.unwrap_err().to_string().contains("does not compile"));
}
