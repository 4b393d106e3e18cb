//! The products as the tuner launches them: on lists made by the host, the same that `kernels/moe/route.cu` would write.

use std::sync::Arc;

use tiletune_launch::native::Destination;
use tiletune_launch::{Call, Check, Dtype, Formula, Matrix, Piece, Plan, Tensor};
use tiletune_space::NativeTile;

use super::product::{Buffers, Handover, Product};
use super::repack::{self, Order, Repack, Stored};
use crate::routing::{self, Routing, Routings};
use crate::{Scaling, data};

/// Each busy expert of this rank, with its first row in the sorted list and its slots.
fn segments(routing: &Routing) -> impl Iterator<Item = (u32, u32, Vec<u32>)> {
    let own = routing::groups(routing).into_iter().filter_map(|(expert, slots)| Some((expert.try_into().ok()?, slots)));
    own.scan(0, |rows, (expert, slots)| Some((expert, std::mem::replace(rows, *rows + slots.len() as u32), slots)))
}

/// Those of other ranks leave -1 at the end.
fn sorted_slots(routing: &Routing) -> Vec<i32> {
    let own = segments(routing).flat_map(|(.., slots)| slots).map(u32::cast_signed);
    own.chain(std::iter::repeat(-1)).take(routing.len()).collect()
}

/// The number of row tiles, then the segment of each.
fn tile_table(routing: &Routing, tile_rows: u32) -> Vec<i32> {
    let mut table = vec![[0; 4]];
    for (expert, first_row, slots) in segments(routing) {
        let (rows, first_tile) = (slots.len() as u32, table[0][0]);
        table[0][0] += rows.div_ceil(tile_rows);
        table.resize(1 + table[0][0] as usize, [expert, first_row, rows, first_tile]);
    }
    table.into_iter().flatten().map(u32::cast_signed).collect()
}

/// The weights that a product reads, and what makes them from a checkpoint's.
fn repacked(repack: Repack, weights: &Matrix) -> (Tensor, Formula) {
    let packed = Tensor::prepared(format!("{} packed", weights.values().spec.name), repack.packed_bytes).cold();
    let scales = weights.scales().expect("4-bit weights have scales");
    let mut stored = Stored::new(Order::Rows, weights.values().clone(), scales.clone());
    (stored.zero_points, stored.factors) = (weights.zeros().cloned(), weights.factors.clone());
    let values = repack::values(stored, packed.clone()).into();
    (packed, Formula { source: repack::SOURCE, build: repack.build, grid: repack.grid, values })
}

/// Up, then down.
pub fn plan(products: &[Product; 2], routings: &Arc<Routings>, tokens: u32, tiles: [&NativeTile; 2]) -> Plan {
    let list = |name: String, tile_rows: u32, make: fn(&Routing, u32) -> Vec<i32>| {
        let routings = routings.clone();
        Tensor::indices(name, Dtype::I32, move || routings.at(tokens).iter().map(|one| make(one, tile_rows)).collect())
    };
    let slots = list(format!("sorted slots of {tokens}"), 0, |routing, _| sorted_slots(routing));
    // The products run side by side, so they cannot share a table's counters.
    let tables = [0, 1].map(|index| {
        let rows = tiles[index].cluster_rows();
        list(format!("{} tiles of {tokens} by {rows}", products[index].name()), rows, tile_table)
    });
    let handover = products[0].handover(tiles, tokens, &tables[1]);
    let [up, down] = [0, 1].map(|index| {
        let lists = Lists { slots: &slots, tiles: &tables[index], handover };
        product_plan(&products[index], routings, tokens, tiles[index], lists)
    });
    up.then(down)
}

struct Lists<'a> {
    slots: &'a Tensor,
    tiles: &'a Tensor,
    handover: Handover<&'a Tensor>,
}

fn product_plan(product: &Product, routings: &Arc<Routings>, tokens: u32, tile: &NativeTile, lists: Lists) -> Plan {
    let (layer, down, shape) = (&product.layer, product.down, product.gemm.shape);
    let (rows, top_k) = (tokens * layer.top_k, layer.top_k);
    let (mut input, weights) = data::stored(layer, down, tokens, shape.scale_block, true);
    let (packed, preparation) = Repack::new(&product.gemm, layer.experts).map(|own| repacked(own, &weights)).unzip();
    let weights = if packed.is_some() { weights } else { weights.cold() };
    let weights = if layer.bias { weights.each_biased(layer.dtype, layer.experts) } else { weights };
    if layer.weights.scaling() == Some(Scaling::Tensor) {
        // The layer quantises row by row, whatever the weights' scales.
        let name = format!("{} input", product.name());
        input = Matrix::scaled(&name, Dtype::Fp8, [1, product.input_rows(tokens), shape.k], [1, Matrix::WHOLE], 1.0);
    }
    let input = if down { input.scales_by_column() } else { input };
    let name = format!("{} output", product.name());
    let to = Destination::new(&product.gemm, tile, &name, rows);

    let buffers = Buffers {
        input: input.values(),
        input_scales: input.scales(),
        weights: packed.as_ref().unwrap_or(weights.values()),
        weight_scales: weights.scales(),
        bias: weights.bias(),
        output: &to.output,
        output_scales: to.scales.as_ref(),
        tiles: lists.tiles,
        slots: lists.slots,
        handover: lists.handover,
        is_routed: false,
    };
    let (grid, values) = product.launch(tile, tokens, buffers);
    let call = Call::native(product.build(tile).expect("the space admitted the tile"), grid, values);

    // Expected rows are in the order of the sorted list.
    let routings = routings.clone();
    let pieces = move || {
        let piece = |(expert, first_row, slots): (u32, u32, Vec<u32>)| {
            let pairs = (first_row..).zip(slots).map(|(row, slot)| (if down { row } else { slot / top_k }, row));
            let mut piece = Piece::new(pairs, shape.n, shape.k);
            piece.group = expert;
            piece
        };
        segments(&routings.at(tokens)[0]).map(piece).collect()
    };
    let mut check =
        Check::new(format!("{name} of {tokens}"), &to.output, [rows, shape.n], input, vec![weights], pieces);
    (check.gated, check.activation) = (shape.gated, (!down).then_some(layer.activation));
    check.places = down.then(|| lists.slots.clone());
    let mut plan = to.plan(call, check);
    plan.preparations.extend(preparation);
    plan
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lists_leave_out_idle_experts_and_other_ranks() {
        let routing = vec![2, -1, 0, 2, 2];
        assert_eq!(sorted_slots(&routing), [2, 0, 3, 4, -1]);
        assert_eq!(tile_table(&routing, 2), [[3, 0, 0, 0], [0, 0, 1, 0], [2, 1, 3, 1], [2, 1, 3, 1]].as_flattened());
        assert_eq!(tile_table(&vec![-1; 4], 8), [0; 4]);
    }
}
