//! The native expert layer's cases: ragged widths, every number type, and experts on other ranks.

use serde_json::Value;
use tiletune_space::NativeGemm;

/// Calls `$define!(name, "arguments")` for each case.
macro_rules! for_each_moe_case {
    ($define:ident) => {
        $define!(native_moe, "fused-moe --num-experts 5 --top-k 2 --hidden-size 1160 --intermediate-size 328");
        $define!(native_moe_fp16_ep, "MOE --dtype fp16 --tp-size 4 --ep-size 4");
        $define!(native_moe_fp8_tensor, "MOE --dtype fp8_w8a8 --tp-size 16");
        $define!(native_moe_fp8_channel, "MOE --dtype fp8_w8a8 --per-channel-quant --intermediate-size 336");
        $define!(native_moe_fp8_block, "MOE --dtype fp8_w8a8 --block-n 128 --block-k 128 --tp-size 2");
    };
}
pub(crate) use for_each_moe_case;

/// What the core sees of a task.
pub fn gemm(shape: &Value) -> NativeGemm {
    let size = |value: &Value| value.as_u64().unwrap() as u32;
    let ([width, hidden], up) = ([&shape["width"], &shape["hidden"]].map(size), shape["down"] == false);
    let (n, k) = if up { (width, hidden) } else { (hidden, width) };
    let mut gemm = NativeGemm::new(n, k, if shape["dtype"].is_null() { 16 } else { 8 });
    (gemm.gated, gemm.gathers) = (up, up);
    gemm.scale_block = shape["block_shape"].as_array().map(|block| [size(&block[0]), size(&block[1])]);
    gemm
}
