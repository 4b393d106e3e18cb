//! vLLM's launch of the kernel that does shrink and expand at once, and what it must give.

use tiletune_launch::native::{Build, TYPES, Value};
use tiletune_launch::{Call, Check, Formula, Plan, Source, Target};
use tiletune_tunecfg::ExpertProduct;

use super::routing::{Operands, Routed};
use super::{Experts, Sides};

pub const KERNEL: &str = "_fused_moe_lora_one_shot_kernel";
const REFERENCE: Source = Source::cuda(&[TYPES, include_str!("../../kernels/harness/adapters.cu")]);
const BLOCK_N: u32 = 128;

/// The blocks that share the columns of one row tile. Each repeats the shrink, so they are few, and only fill the GPU.
fn column_parts(tiles: u32, Sides { k, n, .. }: Sides, sm_count: u32) -> u32 {
    let affordable = (1.5 / (f64::from(k) / f64::from(k + n)).max(0.001)) as u32 + 1;
    let wanted = if tiles >= 3 * sm_count / 2 { 1 } else { (2 * sm_count).div_ceil(tiles).min(16) };
    wanted.min(affordable).min(n / BLOCK_N).max(1)
}

pub fn plan(layer: &Experts, target: &Target, routed: &Routed, product: ExpertProduct) -> Plan {
    let (sides @ Sides { k, n, slices, fan, .. }, rank, [experts, _]) =
        (layer.sides(product), layer.rank, layer.experts);
    let Operands { name, x, a, b, tables, output } = Operands::new(layer, routed, product);
    let (row_tiles, is_weighted) = (routed.padded().div_ceil(routed.block_m), product == ExpertProduct::W2);
    let parts = column_parts(row_tiles * slices * routed.slots(), sides, target.gpu.sm_count);
    let block_k: u32 = if k >= 256 || routed.pairs() >= 16 * experts { 128 } else { 64 };
    let mut call = routed
        .arguments(Call::new(KERNEL, [row_tiles * parts, slices, routed.slots()]), ["lora_ids_ptr", "stride_tl_"])
        .arg("x_ptr", x.values())
        .arg("A_ptrs", &tables[0])
        .arg("B_ptrs", &tables[1])
        .arg("out_ptr", &output)
        .each(&["N", "slice_n_offset"], n)
        .each(&["K", "stride_xm", "stride_A_r"], k)
        .arg("stride_A_lora", u64::from(experts) * u64::from(rank * k))
        .arg("stride_A_expert", rank * k)
        .arg("stride_B_lora", u64::from(experts) * u64::from(slices * n * rank))
        .arg("stride_B_expert", slices * n * rank)
        .each(&["stride_B_n", "actual_rank"], rank)
        .arg("stride_om", slices * n)
        .each(&["stride_xk", "stride_A_k", "stride_B_r", "stride_on"], 1_u32)
        .arg("token_mapping_factor", fan)
        .arg("MUL_ROUTED_WEIGHT", is_weighted)
        .arg("BLOCK_M", routed.block_m)
        .arg("BLOCK_R", rank.next_power_of_two().max(16))
        .arg("NPID_FACTOR", parts)
        .arg("BLOCK_N", BLOCK_N)
        .arg("BLOCK_K", block_k)
        .arg("EVEN_K", k.is_multiple_of(block_k))
        .arg("ADD_INPUTS", layer.adds)
        .arg("HAS_ROW_MAP", false);
    call.warps = if parts > 1 { 8 } else { 4 };

    let sizes =
        [("K", k), ("N", n), ("RANK", rank), ("SLICES", slices), ("MATRICES", layer.adapters * experts), ("FAN", fan)];
    let build = sizes.into_iter().fold(Build::new("adapted", 256), |build, (name, size)| build.define(name, size));
    let operands =
        [x.values(), a.values(), b.values(), &output, &routed.matrices()].map(|own| Value::Pointer(own.clone()));
    let formula = Formula {
        source: REFERENCE,
        build: build.define_type("INPUT", layer.dtype),
        grid: [routed.pairs(), 1, 1],
        values: operands.into_iter().chain([Value::optional(is_weighted.then(|| routed.router_weights()))]).collect(),
    };
    Plan::new(call, Check::by_formula(format!("expected in {name}"), &output, [routed.pairs(), slices * n], formula))
}
