//! The expert layer's kernels that no task launches, having nothing to tune.

use tiletune_fused_moe::{Layer, Native, Scaling, Weights};
use tiletune_gpu_bench::{Call, Compiler, Dtype, Plan, Python};
use tiletune_space::GpuLimits;

#[test]
#[ignore = "needs NVRTC"]
fn routing_and_summing_compile_for_each_architecture() {
    let cache = tempfile::tempdir().unwrap();
    let python = Python::probe(&crate::cases::variable("TILETUNE_TEST_PYTHON"), cache.path()).unwrap();
    let compiler = Compiler::new(Ok(python), cache.path(), None, None);
    let mut odd = Layer::new(33, 5, 264, 128);
    (odd.global_experts, odd.renormalise, odd.dtype) = (99, false, Dtype::F16);
    let mut quantising = Layer::new(1024, 32, 2048, 256);
    quantising.weights = Weights::Fp8(Scaling::Block([128; 2]));
    for layer in [Layer::new(256, 8, 7168, 256), odd, quantising] {
        for (source, build) in Native::new(layer, &GpuLimits::h100(), None, 0).unwrap().other_kernels() {
            let mut plans = [Plan::default()];
            plans[0].calls.push(Call::native(build, [1; 3], []));
            for (name, capability, _) in crate::GPUS {
                let mut gpu = GpuLimits::h100();
                gpu.compute_capability = capability;
                let program = compiler.program(None, source, &gpu).unwrap();
                assert_eq!(compiler.fill(&program, &plans).unwrap(), [None], "{name}");
            }
        }
    }
}
