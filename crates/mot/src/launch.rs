//! The launch that vllm-omni makes for an entry.

use tiletune_launch::{Arg, Call, Dtype, Plan, Source, Tensor};
use tiletune_space::GemmTile;

use crate::data::Data;
use crate::{Mot, Weights};

const KERNEL: &str = "mot_unified_gemm_kernel";
pub const SOURCE: Source = Source::triton("mot_gemm.py", &[KERNEL]);

pub fn plan(shape: &Mot, m: u32, tile: &GemmTile) -> Plan {
    let &Mot { n, k, dtype, .. } = shape;
    let data = Data::new(shape, m);
    let (a, text, vae, fp8) = (&data.a, &data.text.weights, &data.vae.weights, shape.weights == Weights::Fp8);
    // The launcher passes the integer 0, not `None`, for a tensor that it lacks.
    let or_zero = |tensor: Option<&Tensor>| tensor.map_or(Arg::Int(0), Arg::from);
    let (m_text, m_vae) = (data.text.count, data.vae.count);
    let blocks = (m_text.div_ceil(tile.block_m) + m_vae.div_ceil(tile.block_m)) * n.div_ceil(tile.block_n);
    let call = Call::new(KERNEL, [blocks, 1, 1])
        .tile(tile)
        .arg("a_ptr", a.values())
        .arg("b_text_ptr", text.values())
        .arg("b_vae_ptr", vae.values())
        .arg("c_ptr", &data.c)
        .arg("bias_text_ptr", or_zero(text.bias()))
        .arg("bias_vae_ptr", or_zero(vae.bias()))
        .arg("scale_a_ptr", or_zero(a.scales()))
        .arg("scale_b_text_ptr", or_zero(text.scales()))
        .arg("scale_b_vae_ptr", or_zero(vae.scales()))
        .arg("stride_scale_a", u32::from(fp8))
        .arg("stride_scale_b", 0_u32)
        .arg("text_indices_ptr", &data.text.rows)
        .arg("vae_indices_ptr", &data.vae.rows)
        .arg("M_text", Arg::varying(m_text))
        .arg("M_vae", m_vae)
        .each(&["N", "stride_cm"], n)
        .each(&["K", "stride_am", "stride_bn_text", "stride_bn_vae"], k)
        .each(&["stride_ak", "stride_bk_text", "stride_bk_vae", "stride_cn"], 1_u32)
        .arg("EVEN_K", k.is_multiple_of(tile.block_k))
        .arg("EVEN_N", n.is_multiple_of(tile.block_n))
        .each(&["STRIDE_AK_IS_1", "STRIDE_BK_IS_1"], true)
        .arg("STRIDE_BN_IS_1", false)
        .arg("ACCUMULATOR_DTYPE", Dtype::F32)
        .arg("COMPUTE_DTYPE", a.values().dtype())
        .arg("OUTPUT_DTYPE", dtype)
        .arg("QUANT_TYPE", u32::from(fp8))
        .arg("HAS_BIAS", shape.bias);
    Plan::new(call, data.check())
}
