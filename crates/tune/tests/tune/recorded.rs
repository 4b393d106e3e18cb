//! The recorded landscapes, each with a space whose cost model follows from the file's name.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use tiletune_space::{Estimate, Gemm, GemmTile, GpuLimits, Point, Space, TileAxes};
use tiletune_tune::{Landscape, Replay, Settings};

pub const NAMES: [&str; 9] = [
    "w8a8-block_N4608_K7168",
    "w8a8-block_N576_K7168",
    "w8a8-block_N4096_K512",
    "fused-moe_E8_N7168_hidden4096_topk2",
    "fused-moe_E128_N384_hidden2048_topk8",
    "mot_K3584_N3584",
    "mot_K1792_N3584",
    "lora-shrink_K1024_R64_S3",
    "lora-expand_K4096_R64_S3",
];

/// The LoRA kernels were recorded on this many tokens; their batch size is the tile's height.
const LORA_ROWS: u32 = 30720;
/// A MoT image has this many tokens, two of them text.
const IMAGE_TOKENS: u32 = 1026;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub tile: GemmTile,
    pub maxnreg: u32,
}

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../testdata/landscapes/{name}.csv"))
}

pub fn landscape(name: &str) -> Landscape {
    Landscape::read(path(name)).unwrap()
}

/// The configs that were not skipped, each with the batch sizes at which it ran. Read without [`Landscape`].
pub fn rows(name: &'static str) -> Vec<(Point, Vec<u32>)> {
    let space = space(name);
    let base = space.point(space.base());
    let mut reader = csv::Reader::from_path(path(name)).unwrap();
    let rows = reader.deserialize::<BTreeMap<String, String>>().map(Result::unwrap);
    let row = |row: BTreeMap<String, String>| {
        let value = |(axis, &base): (&str, &u32)| row.get(axis).map_or(base, |cell| cell.parse().unwrap());
        let filled = row.iter().filter(|(_, cell)| !cell.is_empty());
        let ran = filled.filter_map(|(column, _)| column.strip_prefix("quick_")?.parse().ok());
        (Point(space.names().zip(&base.0).map(value).collect()), ran.collect())
    };
    rows.filter(|row| !row["status"].starts_with("skipped_")).map(row).collect()
}

/// One replay for each seed, on the space that `space` gives for it.
pub fn replays(name: &str, budget: usize, seeds: Range<u64>, space: impl Fn(u64) -> Space<Config>) -> Vec<Replay> {
    let landscape = landscape(name);
    let replay = |seed| {
        let mut settings = Settings::default();
        (settings.seed, settings.budget) = (seed, budget);
        landscape.replay(&space(seed), &settings).unwrap()
    };
    seeds.map(replay).collect()
}

/// The products that the kernel of a landscape launches at batch size `m`.
fn launches(family: &str, sizes: &[u32], m: u32) -> [Option<Gemm>; 2] {
    let only = |gemm| [Some(gemm), None];
    match (family, sizes) {
        ("w8a8-block", &[n, k]) => only(Gemm::new(m, n, k, 8, 8).block_scaled(true)),
        ("fused-moe", &[experts, n, hidden, top_k]) => {
            [(2 * n, hidden), (hidden, n)].map(|(n, k)| Some(Gemm::new(m * top_k, n, k, 16, 16).groups(experts)))
        }
        ("mot", &[k, n]) => {
            let text = m / IMAGE_TOKENS * 2;
            only(Gemm::new(m - text, n, k, 16, 16).extra_rows(text))
        }
        ("lora-shrink", &[k, rank, slices]) => only(Gemm::new(LORA_ROWS, slices * rank, k, 16, 16).segments(1)),
        ("lora-expand", &[n, rank, _]) => only(Gemm::new(LORA_ROWS, n, rank, 16, 16).segments(1).accumulates(true)),
        _ => panic!("no kernel is called {family} with sizes {sizes:?}"),
    }
}

/// The space of a landscape. Its grid is one point, since a replay takes the grid from the file.
pub fn space(name: &'static str) -> Space<Config> {
    let mut parts = name.split('_');
    let family = parts.next().unwrap();
    let sizes: Vec<u32> = parts.map(|part| part.trim_start_matches(char::is_alphabetic).parse().unwrap()).collect();
    let lora = family.starts_with("lora");

    let space = Space::new(Config { tile: GemmTile::new(16, 64, 64, 1, 4, 3), maxnreg: 0 });
    let space = match lora {
        false => space.tile_axes(TileAxes::default(), |c| &mut c.tile),
        true => space
            .axis("BLOCK_N", [], |c| &mut c.tile.block_n)
            .axis("BLOCK_K", [], |c| &mut c.tile.block_k)
            .axis("num_warps", [], |c| &mut c.tile.warps)
            .axis("num_stages", [], |c| &mut c.tile.stages)
            .axis("maxnreg", [], |c| &mut c.maxnreg),
    };
    let tile = move |c: &Config, m| GemmTile { block_m: if lora { m } else { c.tile.block_m }, ..c.tile };
    let gemms = move |m| launches(family, &sizes, m).into_iter().flatten();
    let (fit_gemms, fit_gpu, gpu) = (gemms.clone(), GpuLimits::h100(), GpuLimits::h100());
    space
        .require(move |c, m| fit_gemms(m).try_for_each(|gemm| gemm.fits(&tile(c, m), &fit_gpu)))
        .estimate(move |c, m| gemms(m).fold(Estimate::new(0.0), |sum, gemm| sum + gemm.estimate(&tile(c, m), &gpu)))
}

/// `space` with each tile's estimate off by a seeded factor between `1 / factor` and `factor`.
pub fn distorted(space: &Space<Config>, factor: f64, seed: u64) -> Space<Config> {
    let exact = space.clone();
    space.clone().estimate(move |c, m| {
        let estimate = exact.predict(&exact.point(c), m).unwrap().unwrap();
        let sides = [c.tile.block_m, c.tile.block_n, c.tile.block_k, c.tile.warps];
        let key = sides.into_iter().fold(seed, |key, side| key * 1009 + u64::from(side));
        let off = factor.powf(2.0 * fastrand::Rng::with_seed(key).f64() - 1.0);
        let wrong = Estimate::new(estimate.us() * off).with_build_cost(estimate.build_cost());
        estimate.features().iter().fold(wrong, |wrong, &feature| wrong.with_feature(feature.into()))
    })
}

/// `space` with its constraints and no cost model.
pub fn without_cost_model(space: &Space<Config>) -> Space<Config> {
    space.clone().estimate(|_, _| Estimate::new(1.0))
}

/// The kernel of a landscape on a grid of 19,200 points, with a switch that the cost model does not know.
pub fn wide_space(name: &'static str) -> Space<Config> {
    let sides = vec![16, 32, 64, 128, 256];
    let axes = TileAxes {
        block_m: sides.clone(),
        block_n: sides,
        block_k: vec![32, 64, 128, 256],
        group_m: vec![1, 8, 32],
        warps: vec![2, 4, 8, 16],
        stages: (1..=8).collect(),
    };
    space(name).tile_axes(axes, |c| &mut c.tile).axis("maxnreg", [0, 128], |c| &mut c.maxnreg)
}
