//! The native expert layer's cases: ragged widths, every number type, and experts on other ranks.

use serde_json::Value;
use tiletune_space::{NativeGemm, Packing};

/// Calls `$define!(name, "arguments")` for each case.
macro_rules! for_each_moe_case {
    ($define:ident) => {
        $define!(native_moe, "fused-moe --num-experts 5 --top-k 2 --hidden-size 1160 --intermediate-size 328");
        $define!(native_moe_fp16_ep, "MOE --dtype fp16 --tp-size 4 --ep-size 4");
        $define!(native_moe_fp8_tensor, "MOE --dtype fp8_w8a8 --tp-size 16");
        $define!(native_moe_fp8_channel, "MOE --dtype fp8_w8a8 --per-channel-quant --intermediate-size 336");
        $define!(native_moe_fp8_block, "MOE --dtype fp8_w8a8 --block-n 128 --block-k 128 --tp-size 2");
        $define!(native_moe_mxfp4, "SMALL --intermediate-size 160 --quantization mxfp4 --set model_type=gpt_oss");
        $define!(native_moe_nvfp4, "SMALL --intermediate-size 288 NVFP4 --dtype fp16 --set hidden_act=relu2");
        $define!(native_moe_int4, "SMALL --intermediate-size 256 --dtype int4_w4a16 --set expert_activation=gelu");
        $define!(native_moe_awq, "SMALL --intermediate-size 192 AWQ");
    };
}
pub(crate) use for_each_moe_case;

/// What the core sees of a task.
pub fn gemm(shape: &Value) -> NativeGemm {
    let size = |value: &Value| value.as_u64().unwrap() as u32;
    let ([width, hidden], up) = ([&shape["width"], &shape["hidden"]].map(size), shape["down"] == false);
    let (n, k) = if up { (width, hidden) } else { (hidden, width) };
    let mut gemm = NativeGemm::new(n, k, if shape["dtype"] == "fp8_w8a8" { 8 } else { 16 });
    (gemm.gated, gemm.gathers) = (up && shape["gated"] == true, up);
    let words: Vec<_> = shape["weights"].as_str().unwrap().split(' ').collect();
    gemm.packing = match words[0] {
        "mxfp4" => Some(Packing::Mxfp4),
        "nvfp4" => Some(Packing::Nvfp4),
        "int4_w4a16" => Some(Packing::Int4 { group: words[4].parse().unwrap(), zero_points: words.len() > 5 }),
        _ => None,
    };
    gemm.weight_bits = gemm.packing.map_or(gemm.weight_bits, |_| 4);
    gemm.is_quantised_next = up && shape["block_shape"].is_array();
    gemm.scale_block = shape["block_shape"].as_array().map(|block| [size(&block[0]), size(&block[1])]);
    gemm
}
