//! Choosing among the core's tiles: by a rule, or as a space for the search.

use super::{Cluster, NativeGemm, NativePath, NativeTile, Segments, time};
use crate::{Estimate, GpuLimits, Space};

impl NativeGemm {
    /// The tile to use where none has been tuned. `path` is by default the best that the GPU has.
    pub fn default_tile(&self, segments: Segments, gpu: &GpuLimits, path: Option<NativePath>) -> NativeTile {
        let (rows, matrices) = time::typical(segments);
        let path = path.unwrap_or_else(|| self.path(gpu));
        let plain = NativeTile { path, swap: self.packing.is_some(), ..NativeTile::new(128, 128) };
        let tiles =
            |tile: &NativeTile| (matrices * rows.div_ceil(tile.block_m)).saturating_mul(self.column_tiles(tile));
        let wide = NativeTile { block_n: 256, async_store: path == NativePath::Wgmma && !self.gathers, ..plain };
        let wanted = if self.packing.is_some() && tiles(&wide) >= gpu.sm_count {
            let block_m = (2 * rows).next_power_of_two().clamp(8, 128);
            NativeTile { block_m, blocks_per_sm: if block_m <= 16 { 2 } else { 1 }, ..wide }
        } else if rows <= 64 {
            let block_n = if self.gated { 128 } else { 64 };
            let tile =
                NativeTile { block_m: rows.next_power_of_two().max(8), block_n, swap: true, blocks_per_sm: 2, ..plain };
            let split = (2 * gpu.sm_count / tiles(&tile).max(1)).min(self.k_tiles() / 4).min(8);
            let split = [8, 6, 4, 3, 2].into_iter().find(|&parts| parts <= split && path == NativePath::Wgmma);
            NativeTile { cluster: split.map_or(Cluster::Alone, Cluster::SplitK), ..tile }
        } else if tiles(&plain) < gpu.sm_count / 2 {
            NativeTile { block_m: 64, ..plain }
        } else {
            plain
        };
        let fits = |tile: &NativeTile| self.block(tile, gpu).is_ok();
        [wanted, NativeTile { blocks_per_sm: 1, ..wanted }].into_iter().find(fits).unwrap_or(NativeTile {
            block_m: 64,
            block_n: if plain.swap && self.gated { 128 } else { 64 },
            ..plain
        })
    }

    /// Predicts the time of one launch whose weights come from memory.
    pub fn estimate(&self, tile: &NativeTile, segments: Segments, gpu: &GpuLimits) -> Estimate {
        self.block(tile, gpu)
            .map_or(Estimate::new(f64::INFINITY), |block| time::estimate(self, tile, &block, segments, gpu))
    }

    /// The values of `group_m` that are worth trying. Where all the weights stay in L2, a band of one reads the input once.
    fn bands(&self, gpu: &GpuLimits) -> &'static [u32] {
        let weight_bytes = u64::from(self.n) * u64::from(self.k) * u64::from(self.weight_bits) / 8;
        if self.gathers_runs && weight_bytes <= gpu.l2_bytes * 2 / 3 { &[1] } else { &[8, 16] }
    }

    /// Every tile of one path, with the constraints and the cost model. `segments` describes a batch size.
    pub fn space(
        self,
        gpu: &GpuLimits,
        path: Option<NativePath>,
        segments: impl Fn(u32) -> Segments + Send + Sync + 'static,
    ) -> Space<NativeTile> {
        let (path, gpu, model_gpu) = (path.unwrap_or_else(|| self.path(gpu)), gpu.clone(), gpu.clone());
        Space::new(NativeTile::new(128, 128))
            .native_axes(path, self.bands(&gpu), |tile| tile)
            .require(move |tile, _| self.block(tile, &gpu).map(drop))
            .estimate(move |tile, batch_size| self.estimate(tile, segments(batch_size), &model_gpu))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Packing;

    #[test]
    fn the_default_tile_runs_on_every_gpu() {
        let mut small = GpuLimits::h100();
        (small.compute_capability, small.shared_bytes_per_block, small.shared_bytes_per_sm) =
            ((8, 6), 99 << 10, 100 << 10);
        let plain = NativeGemm::new(1024, 7168, 16);
        let scaled = NativeGemm { scale_block: Some([32, 32]), ..NativeGemm::new(1024, 32, 8) };
        let packed = NativeGemm { weight_bits: 4, packing: Some(Packing::Nvfp4), ..plain };
        let gemms = [
            plain,
            scaled,
            NativeGemm { weight_bits: 8, ..plain },
            NativeGemm { gated: true, gathers: true, ..scaled },
            packed,
            NativeGemm { gated: true, gathers: true, ..packed },
        ];
        for (gemm, gpu) in gemms.iter().flat_map(|gemm| [(gemm, GpuLimits::h100()), (gemm, small.clone())]) {
            gemm.supported(&gpu).unwrap();
            for rows in [1, 9, 64, 65, 1000, 1 << 20] {
                let tile = gemm.default_tile(Segments::One(rows), &gpu, None);
                assert!(
                    gemm.block(&tile, &gpu).unwrap().shared_bytes <= gpu.shared_bytes_per_block,
                    "{gemm:?} {tile:?}"
                );
            }
        }
    }

    #[test]
    fn weights_that_stay_in_l2_need_no_bands() {
        let bands = |n| NativeGemm { gathers_runs: true, ..NativeGemm::new(n, 3584, 16) }.bands(&GpuLimits::h100());
        assert_eq!((bands(4608), bands(18944)), (&[1][..], &[8, 16][..]));
    }

    #[test]
    fn a_shape_that_cannot_run_is_refused_with_the_reason() {
        let reason = |gemm: NativeGemm| gemm.supported(&GpuLimits::h100()).unwrap_err().to_string();
        assert!(reason(NativeGemm::new(64, 100, 8)).contains("multiple of 16"));
        assert!(reason(NativeGemm { scale_block: Some([128, 96]), ..NativeGemm::new(64, 96, 8) }).contains("32, 64"));
    }
}
