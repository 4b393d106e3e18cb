//! A Triton kernel with a float among its parameters, as a norm has.

use tiletune_gpu_bench::{Call, Compiler, Dtype, Plan, Python, Source, Tensor};
use tiletune_launch::{cache, cubin};
use tiletune_space::GpuLimits;

const SCALE: &str = "
import triton
import triton.language as tl

@triton.jit
def scale(x, factor, BIAS: tl.constexpr):
    at = x + tl.arange(0, 32)
    tl.store(at, tl.load(at) * factor + BIAS)
";

#[test]
#[ignore = "needs Triton and NVRTC"]
fn a_float_argument_compiles_to_a_parameter_of_four_bytes() {
    let (package, cache) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    std::fs::write(package.path().join("scale.py"), SCALE).unwrap();
    let python = Python::probe(&crate::cases::variable("TILETUNE_TEST_PYTHON"), cache.path()).unwrap();
    let compiler = Compiler::new(Ok(python), cache.path(), Some(1), None);
    let source = Source::triton("scale.py", &["scale"]);
    let program = compiler.program(Some(package.path()), source, &GpuLimits::h100()).unwrap();

    let (mut plan, x) = (Plan::default(), Tensor::normal("x", Dtype::F32, 32, 1.0));
    plan.calls.push(Call::new("scale", [1; 3]).arg("x", &x).arg("factor", 1e-6_f32).arg("BIAS", 0.5_f32));
    assert_eq!(compiler.fill(&program, &[plan]).unwrap(), [None]);

    let folder = cache.path().join(format!("triton_{}", program.compiler().1.replace('.', "_")));
    let (binary, cubin) = cache::read(&folder.read_dir().unwrap().next().unwrap().unwrap().path()).unwrap();
    let scratch = vec![8; binary.unwrap().scratch_pointers as usize];
    assert_eq!(cubin::parameter_bytes(&cubin, "scale").unwrap(), [vec![8, 4], scratch].concat());
}
