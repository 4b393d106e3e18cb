//! Spaces and the cost model, through their public interface.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tiletune_space::{AxisValue, Estimate, Gemm, GemmTile, GpuLimits, Point, Rejection, Space, TileAxes};
use tiletune_space::{Cluster, NativeGemm, NativePath, NativeTile};

fn spaces() -> impl Strategy<Value = Space<[u32; 4]>> {
    prop::collection::vec(prop::collection::vec(0..12u32, 0..5), 0..=4).prop_map(|axes| {
        let axes = axes.into_iter().enumerate();
        axes.fold(Space::new([5; 4]), |space, (i, values)| space.axis(format!("axis {i}"), values, move |c| &mut c[i]))
    })
}

/// Mostly plausible sizes, and now and then any.
fn sizes() -> impl Strategy<Value = u32> {
    prop_oneof![12 => (0..9u32).prop_map(|power| 1 << power), 1 => Just(0), 1 => Just(1 << 31), 1 => any::<u32>()]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_grid_is_ascending_and_survives_the_trip_through_configs(space in spaces()) {
        let points: Vec<Point> = space.points().collect();
        prop_assert_eq!(points.len(), space.axes().iter().map(|axis| axis.values().len()).product::<usize>());
        prop_assert!(points.is_sorted_by(|a, b| a < b));
        for point in &points {
            prop_assert_eq!(&space.point(&space.config(point)), point);
        }
        let respanned = space.clone().spanning(&points);
        prop_assert_eq!(respanned.axes(), space.axes());
    }

    #[test]
    fn neighbours_are_mutual_and_differ_on_one_axis(space in spaces()) {
        for point in space.points() {
            for neighbour in space.neighbours(&point) {
                prop_assert_eq!(point.0.iter().zip(&neighbour.0).filter(|(a, b)| a != b).count(), 1);
                prop_assert!(space.neighbours(&neighbour).contains(&point));
            }
        }
    }

    #[test]
    fn any_sizes_give_a_positive_estimate(
        [rows, n, k, groups, split, bits] in prop::array::uniform6(sizes()),
        [block_m, block_n, block_k, group_m, warps, stages] in prop::array::uniform6(sizes()),
        [scaled, swapped] in any::<[bool; 2]>(),
    ) {
        let gemm = Gemm::new(rows, n, k, 16, bits).groups(groups).split_k(split).block_scaled(scaled).swapped(swapped);
        let (tile, gpu) = (GemmTile::new(block_m, block_n, block_k, group_m, warps, stages), GpuLimits::h100());
        let estimate = gemm.estimate(&tile, &gpu);
        prop_assert!(estimate.us() > 0.0 && estimate.build_cost() >= 1.0);
        prop_assert!(gemm.fits(&tile, &gpu).is_err() || estimate.features().iter().all(|feature| feature.is_finite()));
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Order {
    Rows,
    Columns,
}

impl AxisValue for Order {
    fn to_u32(self) -> u32 {
        self as u32
    }

    fn from_u32(number: u32) -> Option<Self> {
        [Self::Rows, Self::Columns].get(number as usize).copied()
    }
}

#[test]
fn admission_gives_reasons_and_allows_points_off_the_grid() {
    let space = Space::new((8, Order::Rows))
        .axis("block", [8, 32], |c| &mut c.0)
        .axis("order", [Order::Rows, Order::Columns], |c| &mut c.1)
        .require(|c, batch_size| if c.0 <= batch_size { Ok(()) } else { Err(Rejection::new("too tall")) })
        .estimate(|c, _| Estimate::new(c.0.into()));
    let reason = |values: &[u32]| space.admit(&Point(values.to_vec()), 16).unwrap_err().to_string();
    assert_eq!(reason(&[32, 0]), "too tall");
    assert_eq!(reason(&[8, 2]), "order cannot be 2");
    assert_eq!(reason(&[8]), "the point has 1 values for 2 axes");

    let between = Point(vec![12, 1]);
    assert_eq!(space.config(&between), (12, Order::Columns));
    assert_eq!(space.predict(&between, 16), Ok(Some(Estimate::new(12.0))));
    assert_eq!(space.neighbours(&between), [[8, 1], [32, 1], [12, 0]].map(|values| Point(values.to_vec())));
}

#[test]
fn a_tile_has_the_engines_names_and_defaults() {
    let tile: GemmTile = serde_json::from_str(r#"{"BLOCK_SIZE_K":128,"BLOCK_SIZE_M":16,"BLOCK_SIZE_N":32}"#).unwrap();
    assert_eq!(tile, GemmTile::new(16, 32, 128, 1, 4, 3));
    let space = Space::new(tile).tile_axes(TileAxes::default(), |tile| tile);
    let entries: Vec<_> = space.names().zip(space.point(&tile).0).map(|(name, n)| format!("{name:?}:{n}")).collect();
    assert_eq!(serde_json::to_string(&tile).unwrap(), format!("{{{}}}", entries.join(",")));
}

#[test]
fn the_cost_model_knows_the_usual_tradeoffs() {
    let faster = |gemm: Gemm, [a, b]: [[u32; 6]; 2]| {
        let us =
            |[m, n, k, g, w, s]: [u32; 6]| gemm.estimate(&GemmTile::new(m, n, k, g, w, s), &GpuLimits::h100()).us();
        us(a) < us(b)
    };
    let (thin, square) = (Gemm::new(1, 1024, 8192, 16, 16), Gemm::new(8192, 16384, 8192, 16, 16));
    assert!(faster(thin, [[16, 32, 128, 1, 4, 4], [16, 256, 128, 1, 4, 4]]), "narrow tiles fill the GPU");
    assert!(faster(thin, [[16, 32, 128, 1, 4, 4], [16, 32, 128, 1, 4, 2]]), "stages hide latency");
    assert!(faster(square, [[128, 128, 64, 8, 8, 3], [32, 32, 64, 8, 4, 3]]), "large tiles reuse operands");
    assert!(faster(square, [[128, 256, 64, 8, 8, 3], [128, 256, 64, 1, 8, 3]]), "groups reuse L2");
    assert!(faster(square, [[128, 256, 64, 8, 8, 3], [256, 256, 64, 8, 4, 3]]), "spills are slow");
    let experts = Gemm::new(512, 2048, 2048, 16, 16).groups(256);
    assert!(faster(experts, [[16, 64, 64, 1, 4, 3], [256, 64, 64, 1, 8, 3]]), "padding is wasted");

    let tile = GemmTile::new(16, 64, 128, 1, 4, 4);
    let [whole, split] = [thin, thin.split_k(8)].map(|gemm| gemm.estimate(&tile, &GpuLimits::h100()));
    assert!(split.us() < whole.us());
    assert_eq!((whole + split).us(), whole.us() + split.us());
}

#[test]
fn native_tiles_that_only_just_fitted_in_the_first_release_still_run() {
    let [mut scaled, mut gated] = [NativeGemm::new(4096, 128, 8); 2];
    (scaled.scale_block, gated.gated, gated.gathers) = (Some([128, 128]), true, true);
    let cases = [
        ((9, 0), 228, NativeGemm::new(4096, 256, 16), [192, 64], NativePath::Wgmma, Cluster::SplitK(3)),
        ((8, 0), 164, gated, [192, 128], NativePath::Mma, Cluster::Alone),
        ((8, 9), 100, scaled, [64, 128], NativePath::MmaFp8, Cluster::Alone),
    ];
    for (capability, kib, gemm, [block_m, block_n], path, cluster) in cases {
        let mut gpu = GpuLimits::h100();
        (gpu.compute_capability, gpu.shared_bytes_per_sm) = (capability, kib << 10);
        gpu.shared_bytes_per_block = (kib - 1) << 10;
        let mut tile = NativeTile::new(block_m, block_n);
        (tile.path, tile.cluster, tile.swap, tile.blocks_per_sm) = (path, cluster, true, 2);
        assert_eq!(gemm.block(&tile, &gpu).map(|block| block.stages), Ok(2), "{tile:?}");
        tile.block_m += 8;
        assert!(gemm.block(&tile, &gpu).is_err(), "{tile:?}");
    }
}
