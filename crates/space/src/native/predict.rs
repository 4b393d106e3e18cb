//! A tile for a block-scaled product on one matrix that was never tuned, on Hopper.
//!
//! The search's cost model serves every family, and need only put good tiles among its first hundred. This one must put
//! the best first, so its constants, in cycles of one SM, were fitted to the order of tuning's times on an H100. They
//! make up for each other, and are no measurements of their own.

use super::tile::{BLOCK_MS, TOGETHER};
use super::{Cluster, NativeBlock, NativeGemm, NativePath, NativeTile};
use crate::GpuLimits;

/// A band's input stays in L2 up to this size.
const BAND_BYTES: u64 = 17 << 20;
/// A cluster of more than two blocks fills whole groups of this many SMs.
const GROUP_SMS: f64 = 16.0;

impl NativeGemm {
    /// The tile that should be fastest for so many tokens, if this is such a product and such a GPU.
    #[doc(hidden)]
    pub fn predicted_tile(&self, rows: u32, gpu: &GpuLimits) -> Option<NativeTile> {
        if self.path(gpu) != NativePath::Wgmma || self.gated || self.gathers {
            return None;
        }
        let scalings = f64::from(128_u32.div_ceil(self.scale_block?[1]));
        let timed = tiles().filter_map(|tile| {
            let block = self.block(&tile, gpu).ok()?;
            Some((self.cycles(&tile, &block, rows.max(1), scalings, gpu), tile))
        });
        let (_, tile) = timed.min_by(|a, b| a.0.total_cmp(&b.0))?;
        let holds_sixteen = 16 * u64::from(tile.cluster_rows()) * u64::from(self.k) <= BAND_BYTES;
        Some(NativeTile { group_m: if holds_sixteen { 16 } else { 8 }, ..tile })
    }

    fn cycles(&self, tile: &NativeTile, block: &NativeBlock, rows: u32, scalings: f64, gpu: &GpuLimits) -> f64 {
        let [m, n, k, sms] = [rows, self.n, self.k, gpu.sm_count].map(f64::from);
        let [cluster, split, resident] =
            [tile.cluster.blocks(), tile.cluster.split_k(), tile.blocks_per_sm].map(f64::from);
        let row_tiles = f64::from(rows.div_ceil(tile.cluster_rows()));
        let filled = m / (row_tiles * f64::from(tile.cluster_rows()));
        let blocks = row_tiles * f64::from(self.column_tiles(tile)) * cluster;
        let (usable_sms, slots) = match cluster > 2.0 {
            true => (0.91 * sms, 0.91 * sms / GROUP_SMS * (GROUP_SMS * resident / cluster).floor() * cluster),
            false => (sms, sms * resident),
        };
        let per_sm = (blocks / usable_sms).ceil();
        let together = per_sm.min(resident);
        let waves = match split > 1.0 {
            true => (blocks / slots).ceil(),
            false => (per_sm - self.saved_by_halves(tile, blocks, sms)) / together,
        };
        let busy = blocks / ((blocks / sms).ceil() * sms);

        let [p, whole_q, step] = [tile.sides().0, tile.sides().1, self.width_step(tile)].map(f64::from);
        let (slabs, q, scaling) = match tile.swap {
            true => {
                let q = (whole_q * filled / step).ceil() * step;
                (p / 64.0, q, 66.0 + 3.45 * q)
            }
            false => ((p * filled / 64.0).ceil(), whole_q, 66.0 * whole_q / step + 0.27 * whole_q),
        };
        let slab = f64::max(2.0 * q, 38.0 + q);
        let own_chain = (slabs / f64::from(block.warpgroups)).ceil() * (slab + scalings * scaling);
        let (weight_share, pairing) = match tile.cluster {
            Cluster::SharedWeights => (0.6, 325.0),
            Cluster::SharedInput => (1.0, 700.0),
            _ => (1.0, 0.0),
        };
        let loading = 1.7 * (f64::from(tile.block_m) + weight_share * f64::from(tile.block_n));
        let (throughput, latency) = (blend(11.0, [slabs * slab, loading]), 2400.0 / f64::from(block.stages));
        // What the loads draw lowers the clock.
        let stage = blend(3.9, [together * throughput, own_chain, latency]) + 0.77 * together * busy * loading;

        let output_bytes = f64::from(self.output_bits / 8);
        let staged = f64::from(block.staged_columns) / f64::from(tile.block_n);
        let storing = output_bytes * p * whole_q * filled * ((1.0 - staged) / 12.0 + staged / 44.0);
        let summing = if split > 1.0 { 90.0 + 0.28 * p * whole_q + 46.0 * split } else { 0.0 };
        let compute = waves * ((f64::from(self.k_tiles()) / split).ceil() * stage + 310.0 + storing + summing);
        let bytes = n * k + m * k + m * n * output_bytes;
        let memory = bytes * gpu.clock_hz / gpu.memory_bytes_per_s * (0.92 - 0.25 * busy);

        // The next kernel starts sooner where this one leaves it shared memory.
        let taken =
            blocks.min(slots) * f64::from(block.shared_bytes + 1024) / (sms * f64::from(gpu.shared_bytes_per_sm));
        blend(1.53, [compute, memory]) + 700.0 * (2.0 * taken - 1.0).clamp(0.0, 1.0) + pairing
    }
}

/// Those of the search's space, but for `group_m`.
fn tiles() -> impl Iterator<Item = NativeTile> {
    let sizes = BLOCK_MS.into_iter().flat_map(|m| (32..=256).step_by(16).map(move |n| NativeTile::new(m, n)));
    let turned = sizes.flat_map(|tile| [false, true].map(|swap| NativeTile { swap, ..tile }));
    turned
        .filter(|tile| matches!(tile.sides().0, 64 | 128 | 256))
        .flat_map(|tile| {
            TOGETHER.into_iter().chain([Cluster::Alone]).map(move |cluster| NativeTile { cluster, ..tile })
        })
        .flat_map(|tile| [1, 2, 3].map(|blocks_per_sm| NativeTile { blocks_per_sm, ..tile }))
        .flat_map(|tile| [false, true].map(|async_store| NativeTile { async_store, ..tile }))
}

/// The largest of some limits, and more where they are close: the more so, the lower the `power`.
fn blend<const COUNT: usize>(power: f64, limits: [f64; COUNT]) -> f64 {
    limits.into_iter().map(|limit| limit.powf(power)).sum::<f64>().powf(power.recip())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scaled(n: u32, k: u32) -> NativeGemm {
        NativeGemm { scale_block: Some([128, 128]), has_output_map: true, ..NativeGemm::new(n, k, 8) }
    }

    #[test]
    fn the_tile_follows_the_batch_size_and_the_shape() {
        let tile = |n, k, rows| scaled(n, k).predicted_tile(rows, &GpuLimits::h100()).unwrap();
        assert_eq!((tile(4096, 4096, 1).block_m, tile(4096, 4096, 1).swap), (8, true));
        assert_eq!(tile(4096, 4096, 4096).block_m * tile(4096, 4096, 4096).block_n, 128 * 256);
        assert!(tile(576, 7168, 16).cluster.split_k() >= 6, "few columns leave K to share");
        assert_eq!([4096, 12288].map(|k| tile(4096, k, 4096).group_m), [16, 8]);
    }

    #[test]
    fn it_runs_at_any_size_and_only_hopper_has_one() {
        let gpu = GpuLimits::h100();
        for (n, k, rows) in [(1, 16, 0), (200, 336, 7), (1 << 24, 128, 1 << 20), (16, 1 << 24, 65)] {
            assert!(scaled(n, k).block(&scaled(n, k).predicted_tile(rows, &gpu).unwrap(), &gpu).is_ok());
        }
        assert_eq!(scaled(64, 64).predicted_tile(1, &GpuLimits { compute_capability: (8, 9), ..gpu }), None);
    }
}
