//! The launch that vllm-omni makes for an entry.

use tiletune_gpu_bench::{Arg, Call, Check, Dtype, Matrix, Piece, Plan, Source, Tensor};
use tiletune_space::GemmTile;

use crate::Mot;

const KERNEL: &str = "mot_unified_gemm_kernel";
pub const SOURCE: Source = Source::triton("mot_gemm.py", &[KERNEL]);

pub fn plan(shape: &Mot, m: u32, tile: &GemmTile) -> Plan {
    let &Mot { n, k, dtype, .. } = shape;
    let matrix = |name, rows, scale_rows, deviation| match shape.fp8 {
        true => Matrix::scaled(name, Dtype::Fp8, [1, rows, k], [scale_rows, Matrix::WHOLE], deviation),
        false => Matrix::plain(name, dtype, [1, rows, k], deviation),
    };
    let a = matrix("a", m, 1, 1.0);
    let [text, vae] = ["text weights", "vae weights"].map(|name| {
        let weights = matrix(name, n, Matrix::WHOLE, (k as f32).sqrt().recip()).cold();
        if shape.bias { weights.biased(dtype) } else { weights }
    });
    let c = Tensor::output("c", dtype, u64::from(m) * u64::from(n));

    let layer = shape.clone();
    let rows_of = move |is_text| (0..m).filter(|&row| layer.is_text(row) == is_text).collect::<Vec<u32>>();
    let indices = |is_text| {
        let rows_of = rows_of.clone();
        let lists = move || vec![rows_of(is_text).into_iter().map(u32::cast_signed).collect()];
        Tensor::indices(format!("rows at {m}, text {is_text}"), Dtype::I64, lists)
    };
    // The launcher passes the integer 0, not `None`, for a tensor that it lacks.
    let or_zero = |tensor: Option<&Tensor>| tensor.map_or(Arg::Int(0), Arg::from);
    let (m_text, m_vae) = (shape.text_rows(m), m - shape.text_rows(m));
    let blocks = (m_text.div_ceil(tile.block_m) + m_vae.div_ceil(tile.block_m)) * n.div_ceil(tile.block_n);
    let call = Call::new(KERNEL, [blocks, 1, 1])
        .tile(tile)
        .arg("a_ptr", a.values())
        .arg("b_text_ptr", text.values())
        .arg("b_vae_ptr", vae.values())
        .arg("c_ptr", &c)
        .arg("bias_text_ptr", or_zero(text.bias()))
        .arg("bias_vae_ptr", or_zero(vae.bias()))
        .arg("scale_a_ptr", or_zero(a.scales()))
        .arg("scale_b_text_ptr", or_zero(text.scales()))
        .arg("scale_b_vae_ptr", or_zero(vae.scales()))
        .arg("stride_scale_a", u32::from(shape.fp8))
        .arg("stride_scale_b", 0_u32)
        .arg("text_indices_ptr", &indices(true))
        .arg("vae_indices_ptr", &indices(false))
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
        .arg("QUANT_TYPE", u32::from(shape.fp8))
        .arg("HAS_BIAS", shape.bias);

    let pieces = move || {
        let piece = |(weights, is_text)| {
            let mut piece = Piece::new(rows_of(is_text).into_iter().map(|row| (row, row)), n, k);
            piece.weights = weights;
            piece
        };
        [(0, true), (1, false)].map(piece).into()
    };
    Plan::new(call, Check::new(format!("c at {m}"), &c, [m, n], a, vec![text, vae], pieces))
}
