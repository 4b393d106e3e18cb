//! vLLM's launches of the kernel that does either shrink or expand, and what each must give.

use tiletune_launch::{Arg, Call, Check, Dtype, Matrix, Piece, Plan, SCRATCH, Target, Tensor};
use tiletune_tunecfg::{ExpertProduct, LoraKernel};

use super::routing::{Group, Operands, Routed};
use super::{ExpertConfig, Experts, Sides};

pub const KERNEL: &str = "_fused_moe_lora_kernel";
/// Room for the TMA descriptor that each block makes where there are two slices.
const SCRATCH_WORDS: u64 = 32;

/// What passes from shrink to expand: a row for each pair, or under TMA for each place of each adapter's list.
#[derive(Clone, Copy)]
struct Between {
    routed: Routed,
    is_sorted: bool,
    /// Of one slice.
    rows: u32,
}

impl Between {
    /// For each group and slice, what `piece` makes of the group, the slice, and each pair with its row here.
    fn pieces(self, slices: u32, piece: impl Fn(&Group, u32, Vec<(u32, u32)>) -> Piece) -> Vec<Piece> {
        let one = |group: &Group, slice: u32| {
            let first = group.adapter * self.routed.padded() + group.start;
            let row = |(place, &pair)| (pair, slice * self.rows + if self.is_sorted { place } else { pair });
            piece(group, slice, (first..).zip(&group.pairs).map(row).collect())
        };
        self.routed.groups().iter().flat_map(|group| (0..slices).map(|slice| one(group, slice))).collect()
    }
}

pub fn plan(
    layer: &Experts,
    target: &Target,
    routed: &Routed,
    part @ (product, kernel): (ExpertProduct, LoraKernel),
    config: &ExpertConfig,
) -> Plan {
    let (Sides { slices, fan, .. }, [k, n], routed) = (layer.sides(product), layer.depth_and_width(part), *routed);
    let Operands { name, x, a, b, tables: [a_table, b_table], output } = Operands::new(layer, &routed, product);
    let overlaps = target.gpu.compute_capability.0 >= 9 && layer.shards.is_none();
    let uses_tma = overlaps && layer.rank.is_multiple_of(8);
    let is_sorted = uses_tma && !routed.is_sparse;
    let rows = if is_sorted { layer.adapters * routed.padded() } else { routed.pairs() };
    let (between, shrinks, [experts, _]) =
        (Between { routed, is_sorted, rows }, kernel == LoraKernel::Shrink, layer.experts);
    let (name, is_weighted) = (format!("{kernel} of {name} in {rows} rows"), !shrinks && product == ExpertProduct::W2);

    let (check, table) = if shrinks {
        // The launcher zeroes it first.
        let narrow =
            Tensor::normal(format!("output in {name}"), layer.dtype, u64::from(slices * rows) * u64::from(n), 0.0);
        let matrices = layer.adapters * experts;
        let piece = move |group: &Group, slice, rows: Vec<(u32, u32)>| {
            let mut piece = Piece::new(rows.into_iter().map(|(pair, row)| (pair / fan, row)), n, k);
            piece.group = slice * matrices + routed.matrix(group);
            piece
        };
        let pieces = move || between.pieces(slices, piece);
        (Check::new(format!("expected in {name}"), &narrow, [slices * rows, n], x, vec![a], pieces), a_table)
    } else {
        let narrow = Matrix::plain(&format!("x in {name}"), layer.dtype, [1, slices * rows, k], 1.0);
        let piece = move |group: &Group, slice, rows: Vec<(u32, u32)>| {
            let mut piece = Piece::new(rows.into_iter().map(|(pair, row)| (row, pair)), n, k);
            (piece.group, piece.column) = (routed.matrix(group), slice * n);
            piece
        };
        let (shape, pieces) = ([routed.pairs(), slices * n], move || between.pieces(slices, piece));
        let mut check = Check::new(format!("expected in {name}"), &output, shape, narrow, vec![b], pieces);
        check.row_factors = is_weighted.then(|| routed.router_weights());
        (check, b_table)
    };

    let descriptor = |tensor: &Tensor, shape: &[u32], block: &[u32]| Arg::Descriptor {
        tensor: tensor.clone(),
        shape: shape.into(),
        block: block.into(),
    };
    let (input, weights, &ExpertConfig { block_m, block_n, block_k, .. }) =
        (check.input.values(), check.weights[0].values(), config);
    let by_rows = (is_sorted && !shrinks).then(|| descriptor(input, &[slices * rows, k], &[block_m, block_k]));
    let by_matrices = (uses_tma && slices == 1)
        .then(|| descriptor(weights, &[layer.adapters, experts, n, k], &[1, 1, block_n, block_k]));
    let grid = [routed.padded().div_ceil(block_m) * n.div_ceil(block_n), slices, routed.slots()];
    let (matrix_len, slice_lens) = match shrinks {
        true => (n * k, [u64::from(routed.pairs() / fan) * u64::from(k), u64::from(rows) * u64::from(n)]),
        false => (slices * n * k, [u64::from(rows) * u64::from(k), n.into()]),
    };
    let mut call = routed
        .arguments(Call::new(KERNEL, grid).tile(&config.tile()), ["lora_ids", "stride_tl"])
        .arg("a_ptr", input)
        .arg("a_desc", by_rows)
        .arg("b_ptr", &table)
        .arg("b_desc", by_matrices)
        .arg("c_ptr", &check.output)
        .arg("N", n)
        .each(&["K", "stride_am", "stride_bn"], k)
        .arg("EM", Arg::varying(routed.padded()))
        .arg("num_experts", experts)
        .arg("stride_bl", u64::from(experts) * u64::from(matrix_len))
        .arg("stride_be", matrix_len)
        .arg("stride_cm", check.width)
        .each(&["stride_ak", "stride_bk", "stride_cn", "SPLIT_K"], 1_u32)
        .arg("slice_a_size", slice_lens[0])
        .arg("slice_c_size", slice_lens[1])
        .arg("num_slice_a", if shrinks { 1 } else { slices })
        .arg("num_slice_c", slices)
        .arg("token_mapping_factor", if shrinks { fan } else { 1 })
        .arg("MUL_ROUTED_WEIGHT", is_weighted)
        .arg("ADD_INPUTS", !shrinks && layer.adds)
        .arg("USE_B_L2_CACHE", true)
        .each(&["USE_GDC", "launch_pdl"], overlaps)
        .arg("IS_PRIMARY", shrinks)
        .arg("USE_TMA", uses_tma)
        .arg("sort_c", shrinks && is_sorted)
        .each(&["FP32_ADD_INPUTS", "REMAP_A", "REMAP_C"], false);
    // A shrink follows the zeroing of its output, which lets nothing start early.
    call.dependent = overlaps && !shrinks;
    if uses_tma && slices > 1 {
        let words = (SCRATCH_WORDS * grid.iter().map(|&blocks| u64::from(blocks)).product::<u64>()).next_power_of_two();
        call = call.arg(SCRATCH, &Tensor::output(format!("scratch of {words}"), Dtype::F32, words));
    }
    Plan::new(call, check)
}
