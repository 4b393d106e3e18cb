//! A kernel that is no product: a residual sum and an RMS norm in Triton, each held to a formula in CUDA.

use std::path::Path;

use tiletune_gpu_bench::native::{Build, Value};
use tiletune_gpu_bench::{Call, Check, Compiler, Dtype, Kernel, Plan, Python, Source, Target, Tensor, Work};
use tiletune_launch::Formula;
use tiletune_space::Space;

const WIDTH: u32 = 1000;
/// Large enough to change the result.
pub const EPSILON: f32 = 0.25;

const TRITON: &str = "
import triton
import triton.language as tl

@triton.jit
def add_and_norm(x, residual, out, epsilon, WIDTH: tl.constexpr):
    columns = tl.arange(0, 1024)
    at, mask = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    total = tl.load(x + at, mask, 0.0) + tl.load(residual + at, mask, 0.0)
    tl.store(residual + at, total, mask)
    tl.store(out + at, (total * tl.rsqrt(tl.sum(total * total) / WIDTH + epsilon)).to(tl.bfloat16), mask)
";

const CUDA: &str = r#"
extern "C" __global__ void expect(const float* x, const float* residual, float epsilon, float* expected) {
  const int start = blockIdx.x * WIDTH;
  float squares = 0.f;
  for (int at = start; at < start + WIDTH; at++) squares += (x[at] + residual[at]) * (x[at] + residual[at]);
  for (int at = start + threadIdx.x; at < start + WIDTH; at += blockDim.x)
    expected[at] = (x[at] + residual[at]) / (NORMED ? sqrtf(squares / WIDTH + epsilon) : 1.f);
}
"#;

/// The reference always has [`EPSILON`], and the kernel has this.
pub struct Norm(pub f32);

impl Norm {
    /// Writes the kernel into `folder`, which then stands for an engine.
    pub fn compiler(folder: &Path) -> Compiler {
        std::fs::write(folder.join("norm.py"), TRITON).unwrap();
        let python = Python::probe(&crate::cases::variable("TILETUNE_TEST_PYTHON"), folder).unwrap();
        Compiler::new(Ok(python), folder, Some(1), None)
    }
}

impl Kernel for Norm {
    /// Warps.
    type Config = u32;

    fn source(&self) -> Source {
        Source::triton("norm.py", &["add_and_norm"])
    }

    fn space(&self, _: &Target) -> Space<u32> {
        Space::new(4).axis("num_warps", [2, 4], |warps| warps)
    }

    fn plan(&self, _: &Target, rows: u32, &warps: &u32) -> Plan {
        let len = u64::from(rows * WIDTH);
        let [x, residual] = ["x", "residual"].map(|name| Tensor::normal(name, Dtype::F32, len, 1.0));
        let out = Tensor::output("out", Dtype::Bf16, len);
        let mut call = Call::new("add_and_norm", [rows, 1, 1]).arg("x", &x).arg("residual", &residual).arg("out", &out);
        call.warps = warps;
        let check = |output: &Tensor, normed: bool| {
            let formula = Formula {
                source: Source::cuda(&[CUDA]),
                build: Build::new("expect", 128).define("WIDTH", WIDTH).define("NORMED", normed),
                grid: [rows, 1, 1],
                values: vec![Value::Pointer(x.clone()), Value::Pointer(residual.clone()), Value::float(EPSILON)],
            };
            Check::by_formula(format!("normed {normed} at {rows}"), output, [rows, WIDTH], formula)
        };
        let mut plan = Plan::new(call.arg("epsilon", self.0).arg("WIDTH", WIDTH), check(&out, true));
        plan.checks.push(check(&residual, false));
        plan
    }

    fn work(&self, rows: u32) -> Work {
        let mut work = Work::default();
        work.bytes = f64::from(14 * rows * WIDTH);
        work
    }
}
