//! Where the layer's intermediate results lie in the caller's workspace.

use super::around::MOST_CHUNKS;
use super::product::Product;

/// The fewest tokens in a row tile.
const LEAST_TILE_ROWS: u64 = 8;
const ALIGNMENT: u64 = 256;

/// Addresses. Every part grows with the tokens, so a workspace also serves any smaller batch.
pub struct Workspace {
    pub ids: u64,
    pub weights: u64,
    pub counts: u64,
    pub slots: u64,
    /// For each product: its table of row tiles, and its output.
    pub tiles: [u64; 2],
    pub outputs: [u64; 2],
    /// For each product in FP8: its quantised input, and the scales of that.
    pub quantised: [[u64; 2]; 2],
    pub end: u64,
}

impl Workspace {
    pub fn at(start: u64, products: &[Product; 2], tokens: u32) -> Self {
        let layer = &products[0].layer;
        let (slots, experts) = (u64::from(tokens) * u64::from(layer.top_k), u64::from(layer.experts));
        let mut end = start;
        let mut take = |bytes: u64| {
            let next = end.saturating_add(bytes.next_multiple_of(ALIGNMENT));
            std::mem::replace(&mut end, next)
        };
        let [ids, weights, sorted] = [(); 3].map(|()| take(4 * slots));
        let counts = take(4 * u64::from(MOST_CHUNKS) * experts);
        let tiles = [(); 2].map(|()| take(16 * (1 + slots / LEAST_TILE_ROWS + experts)));
        let outputs = products.each_ref().map(|product| take(2 * slots * u64::from(product.gemm.shape.n)));
        let quantised = products.each_ref().map(|product| {
            let rows = if product.down { slots } else { tokens.into() };
            let (rows, k) = (if layer.weights.is_fp8() { rows } else { 0 }, product.gemm.shape.k);
            [k, 4 * k.div_ceil(product.scale_depth())].map(|row_bytes| take(rows * u64::from(row_bytes)))
        });
        Self { ids, weights, counts, slots: sorted, tiles, outputs, quantised, end }
    }
}
