//! The launches that the engines make for an entry.

use tiletune_launch::{Arg, Call, Check, Dtype, Matrix, Piece, Plan, Source, Target, Tensor};
use tiletune_tunecfg::Engine;

use crate::{Config, W8a8};

const VLLM_KERNEL: &str = "_w8a8_triton_block_scaled_mm";
const SGLANG_PLAIN: &str = "_w8a8_block_fp8_matmul";
const SGLANG_HOPPER: &str = "_w8a8_block_fp8_matmul_hopper";
const SGLANG_REDUCE: &str = "_reduce_block_fp8_split_k";
const REDUCE_BLOCK: u32 = 256;

pub const VLLM: Source = Source::triton("fp8_utils.py", &[VLLM_KERNEL]);
pub const SGLANG: Source = Source::triton("fp8_kernel.py", &[SGLANG_PLAIN, SGLANG_HOPPER, SGLANG_REDUCE]);

/// Whether this release, on this GPU, reads `SWAP_AB` and `SPLIT_K`.
pub fn has_switches(target: &Target) -> bool {
    target.is_hopper() && target.takes(SGLANG_HOPPER, "SPLIT_K")
}

/// A, B and C.
pub fn operands(shape: &W8a8, m: u32) -> (Matrix, Matrix, Tensor) {
    let &W8a8 { n, k, block, output, .. } = shape;
    let a = Matrix::scaled("a", Dtype::Fp8, [1, m, k], [1, block[1]], 1.0);
    let b = Matrix::scaled("b", Dtype::Fp8, [1, n, k], block, (k as f32).sqrt().recip()).cold();
    (a, b, Tensor::output("c", output, u64::from(m) * u64::from(n)))
}

pub fn check(&W8a8 { n, k, .. }: &W8a8, m: u32, a: Matrix, b: Matrix, c: &Tensor) -> Check {
    let pieces = move || vec![Piece::new((0..m).map(|row| (row, row)), n, k)];
    Check::new(format!("c at {m}"), c, [m, n], a, vec![b], pieces)
}

pub fn plan(shape: &W8a8, m: u32, config: &Config) -> Plan {
    let &W8a8 { n, k, block: [block_n, block_k], .. } = shape;
    let Config { tile, swap_ab, split_k } = *config;
    let (a, b, c) = operands(shape, m);
    let (inputs, outputs) = (u64::from(m) * u64::from(k), u64::from(m) * u64::from(n));
    let partials = Tensor::output("partial sums", Dtype::F32, u64::from(split_k) * outputs);

    let function = match shape.engine {
        Engine::Sglang if swap_ab || split_k > 1 => SGLANG_HOPPER,
        Engine::Sglang => SGLANG_PLAIN,
        _ => VLLM_KERNEL,
    };
    let product = Call::new(function, [m.div_ceil(tile.block_m) * n.div_ceil(tile.block_n), split_k, 1])
        .tile(&tile)
        .arg("A", a.values())
        .arg("B", b.values())
        .arg("C", if split_k > 1 { &partials } else { &c })
        .arg("As", a.scales())
        .arg("Bs", b.scales())
        .arg("M", Arg::varying(m))
        .each(&["N", "stride_cm"], n)
        .each(&["K", "stride_am", "stride_bn"], k)
        .arg("group_n", block_n)
        .arg("group_k", block_k)
        .each(&["stride_ak", "stride_bk", "stride_cn", "stride_As_k", "stride_Bs_k"], 1_u32)
        .each(&["stride_As_m", "stride_Bs_n"], Arg::varying(k.div_ceil(block_k)))
        .arg("A_LARGE", inputs > 1 << 31)
        .arg("B_LARGE", u64::from(n) * u64::from(k) > 1 << 31)
        .arg("C_LARGE", outputs > 1 << 31)
        .arg("needs_masking", !k.is_multiple_of(tile.block_k))
        .arg("USE_INT64_OFFSETS", inputs.max(u64::from(split_k) * outputs) >= 1 << 31)
        .arg("SWAP_AB", swap_ab)
        .arg("SPLIT_K", split_k);

    let mut plan = Plan::new(product, check(shape, m, a, b, &c));
    if split_k > 1 {
        let reduce = Call::new(SGLANG_REDUCE, [outputs.div_ceil(REDUCE_BLOCK.into()) as u32, 1, 1])
            .arg("Parts", &partials)
            .arg("Out", &c)
            .arg("ELEMENTS", outputs)
            .arg("SPLITS", split_k)
            .arg("BLOCK", REDUCE_BLOCK);
        plan.calls.push(reduce);
    }
    plan
}
