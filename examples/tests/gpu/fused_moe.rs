use anyhow::Result;
use tiletune::native::Dtype;
use tiletune::native::fused_moe::{Activation, Layer, Operands, Order, Prepared, Routing, Scaling, Weights};

use crate::moe_rig::Rig;
use crate::numbers::one_tile;

/// On both sides of one routing block, and more than 32 tokens in each of many.
const BATCHES: [usize; 6] = [1, 7, 64, 65, 333, 2500];

fn is_right(layer: Layer, first: u32) -> Result<()> {
    let (dtype, all, last) = (layer.dtype, layer.global_experts as i32, (first + layer.experts - 1) as i32);
    let mut rig = Rig::new(layer, first)?;
    for (tokens, logits) in BATCHES.into_iter().zip([Dtype::F32, dtype].into_iter().cycle()) {
        rig.check_logits(tokens, logits)?;
        rig.check_chosen(tokens, |random| random.i32(-1..=all))?;
        rig.check_chosen(tokens, |_| last)?;
    }
    rig.check_chosen(65, |_| -1)
}

fn fp8(mut layer: Layer, scaling: Scaling) -> Layer {
    layer.weights = Weights::Fp8(scaling);
    layer
}

#[test]
#[ignore = "needs a GPU"]
fn a_ragged_bf16_layer_is_right_under_lopsided_routing() -> Result<()> {
    is_right(Layer::new(70, 6, 200, 72), 0)
}

#[test]
#[ignore = "needs a GPU"]
fn an_fp16_rank_adds_only_its_own_experts_without_renormalising() -> Result<()> {
    let mut layer = Layer::new(11, 3, 264, 136);
    (layer.global_experts, layer.renormalise, layer.dtype) = (44, false, Dtype::F16);
    is_right(layer, 22)
}

#[test]
#[ignore = "needs a GPU"]
fn fp8_is_right_with_a_scale_for_each_expert() -> Result<()> {
    is_right(fp8(Layer::new(5, 2, 272, 144), Scaling::Tensor), 0)
}

#[test]
#[ignore = "needs a GPU"]
fn fp8_is_right_with_a_scale_for_each_channel() -> Result<()> {
    is_right(fp8(Layer::new(6, 1, 272, 144), Scaling::Channel), 0)
}

#[test]
#[ignore = "needs a GPU"]
fn fp8_is_right_with_a_scale_for_each_block() -> Result<()> {
    let mut layer = fp8(Layer::new(8, 4, 336, 256), Scaling::Block([128, 128]));
    layer.global_experts = 16;
    is_right(layer, 0)
}

/// At a size for each kind of default tile.
fn is_right_at_some_sizes(mut rig: Rig) -> Result<()> {
    let all = rig.layer.global_experts as i32;
    [1, 40, 333].into_iter().try_for_each(|tokens| rig.check_chosen(tokens, |random| random.i32(-1..all)))
}

fn with(mut layer: Layer, dtype: Dtype, weights: Weights, activation: Activation, bias: bool) -> Layer {
    (layer.dtype, layer.weights, layer.bias) = (dtype, weights, bias);
    (layer.activation, layer.gated) = (activation, activation != Activation::ReluSquared);
    layer
}

const CLAMPED: Activation = Activation::ClampedSwiglu { limit: 1.0, alpha: 1.702, beta: 1.0 };

#[test]
#[ignore = "needs a GPU"]
fn every_activation_is_right_with_a_bias_in_16_bits_and_in_fp8() -> Result<()> {
    for activation in [Activation::Gelu, Activation::GeluTanh, CLAMPED, Activation::ReluSquared] {
        for weights in [Weights::Plain, Weights::Fp8(Scaling::Block([128, 128]))] {
            is_right_at_some_sizes(Rig::new(
                with(Layer::new(3, 2, 208, 128), Dtype::Bf16, weights, activation, true),
                0,
            )?)?;
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn fp4_is_right_at_ragged_sizes() -> Result<()> {
    for (dtype, weights, activation, interleaved) in [
        (Dtype::Bf16, Weights::Mxfp4, CLAMPED, true),
        (Dtype::F16, Weights::Mxfp4, Activation::Silu, false),
        (Dtype::Bf16, Weights::Nvfp4, Activation::ReluSquared, false),
        (Dtype::F16, Weights::Nvfp4, Activation::GeluTanh, false),
    ] {
        let layer = with(Layer::new(3, 2, 352, 160), dtype, weights, activation, interleaved);
        is_right_at_some_sizes(Rig::of_checkpoint(layer, 0, (Order::Rows, interleaved))?)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn int4_is_right_in_every_order() -> Result<()> {
    for (dtype, group, zero_points, order) in [
        (Dtype::Bf16, 32, false, Order::Rows),
        (Dtype::F16, 32, true, Order::Rows),
        (Dtype::F16, 128, false, Order::Gptq),
        (Dtype::Bf16, 64, true, Order::Gptq),
        (Dtype::Bf16, 128, true, Order::Awq),
        (Dtype::F16, 256, true, Order::Awq),
    ] {
        let weights = Weights::Grouped { bits: 4, group, zero_points };
        let layer = with(Layer::new(3, 2, 3 * group, group.max(128)), dtype, weights, Activation::Silu, false);
        is_right_at_some_sizes(Rig::of_checkpoint(layer, 0, (order, false))?)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs an H100"]
fn fp8_is_right_where_the_up_product_quantises_its_own_output() -> Result<()> {
    for tile in [(128, 256, false), (32, 256, true)] {
        let mut rig = Rig::new(fp8(Layer::new(4, 2, 336, 256), Scaling::Block([128, 128])), 0)?;
        let tables = one_tile(&rig.gpu, "fused-moe,E=4,N=256,H=336,top_k=2,fp8=128x128,out=bfloat16,product=up", tile)?;
        rig.prepared = Prepared::new(&rig.gpu.runtime, rig.layer.clone(), &tables)?;
        is_right_at_some_sizes(rig)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_that_cannot_be_right_is_refused() -> Result<()> {
    let rig = Rig::new(Layer::new(70, 6, 200, 72), 0)?;
    let good = rig.operands(1, 256, Routing::Logits(256, Dtype::F32), 256);
    type Spoil = fn(&mut Operands);
    let spoilers: [(Spoil, &str); 6] = [
        (|operands| operands.experts.biases = Some([256; 2]), "biases"),
        (|operands| operands.workspace += 8, "workspace"),
        (|operands| operands.experts.scales = Some([256; 2]), "scales"),
        (|operands| operands.experts.first = 1, "run past"),
        (|operands| operands.routing = Routing::Logits(256, Dtype::F16), "logits"),
        (|operands| operands.tokens = u32::MAX, "too many"),
    ];
    for (spoil, reason) in spoilers {
        let mut operands = good;
        spoil(&mut operands);
        // SAFETY: nothing is launched.
        let refusal = unsafe { rig.prepared.launch(rig.gpu.stream(), operands) }.unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
    Ok(())
}
