//! The adapters of a layer's experts. They have four files: shrink and expand, for each of the two products.
//!
//! vLLM sorts the tokens into blocks once, by the first file's `block_m`, and reads those blocks by each other file's.
//! If they differ, its results are wrong. So the first task tunes `block_m` for the whole layer, and the others follow.
//!
//! Each file has one table, under keys of 1, since vLLM takes the nearest. Mostly one kernel does both shrink and
//! expand, and reads only `block_m`. The other keys count with `--fully-sharded-loras`, and from 0.34.0 up to 64
//! tokens. K is not split, since its parts would be added in 16 bits.
//!
//! The entry to beat is the one that a server with no file derives from its default MoE tile. Where vLLM ships a 16-bit
//! MoE file for the layer, the server would derive it from that.

mod apart;
mod fused;
mod routing;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tiletune_launch::{Dtype, Kernel, Plan, Source, Target, Work};
use tiletune_space::{Gemm, GemmTile, Rejection, Space};
use tiletune_tunecfg::{Entry, ExpertProduct, FileName, Layout, LoraKernel, STANDARD_BATCH_SIZES, Section, Table};

use routing::Routed;

/// Each file's kernel, the leading one first.
pub const PARTS: [(ExpertProduct, LoraKernel); 4] = [
    (ExpertProduct::W13, LoraKernel::Shrink),
    (ExpertProduct::W13, LoraKernel::Expand),
    (ExpertProduct::W2, LoraKernel::Shrink),
    (ExpertProduct::W2, LoraKernel::Expand),
];
const MOST_FUSED_RANK: u32 = 128;

/// One of the four tables of one rank's expert layer.
#[derive(Clone, Debug)]
pub struct Experts {
    pub part: (ExpertProduct, LoraKernel),
    /// Those on this rank, and on all.
    pub experts: [u32; 2],
    pub top_k: u32,
    pub hidden: u32,
    pub width: u32,
    pub gated: bool,
    pub rank: u32,
    /// The server's `--max-loras`.
    pub adapters: u32,
    pub dtype: Dtype,
    /// Whether the result is added to the product's.
    pub adds: bool,
    /// The ranks that `--fully-sharded-loras` splits over, if it is given.
    pub shards: Option<u32>,
    /// Up to so many tokens, this release launches shrink and expand apart.
    pub most_apart: u32,
    /// The first file's table, for the others.
    pub leader: Option<Table<ExpertConfig>>,
}

/// An entry of one of the four files. K is not split, since its parts would be added in 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpertConfig {
    pub block_m: u32,
    pub block_n: u32,
    pub block_k: u32,
    pub num_warps: u32,
    pub num_stages: u32,
    pub group_size_m: u32,
}

impl ExpertConfig {
    pub(crate) fn tile(&self) -> GemmTile {
        GemmTile::new(self.block_m, self.block_n, self.block_k, self.group_size_m, self.num_warps, self.num_stages)
    }
}

/// The sizes of one product's adapter: `k` to `narrow` columns, and `rank` to `n`, for each slice.
#[derive(Clone, Copy)]
struct Sides {
    k: u32,
    narrow: u32,
    n: u32,
    slices: u32,
    /// The pairs of token and expert that share a row of the input.
    fan: u32,
}

impl Experts {
    fn sides(&self, product: ExpertProduct) -> Sides {
        let shards = self.shards.unwrap_or(1);
        match product {
            ExpertProduct::W13 => {
                let slices = 1 + u32::from(self.gated);
                Sides { k: self.hidden, narrow: self.rank / shards, n: self.width, slices, fan: self.top_k }
            }
            ExpertProduct::W2 => Sides { k: self.width, narrow: self.rank, n: self.hidden / shards, slices: 1, fan: 1 },
        }
    }

    /// The depth and the width of a kernel's product.
    fn depth_and_width(&self, (product, kernel): (ExpertProduct, LoraKernel)) -> [u32; 2] {
        let Sides { k, narrow, n, .. } = self.sides(product);
        if kernel == LoraKernel::Shrink { [k, narrow] } else { [self.rank, n] }
    }

    fn leads(&self) -> bool {
        self.part == PARTS[0]
    }

    /// Whether one kernel does both shrink and expand. Of an entry it reads `block_m` alone.
    pub fn is_fused(&self, tokens: u32) -> bool {
        self.shards.is_none() && self.rank <= MOST_FUSED_RANK && tokens > self.most_apart
    }

    /// Whether there are so few pairs that each gets a block, and none is sorted.
    pub fn is_sparse(&self, tokens: u32) -> bool {
        let ([own, all], pairs) = (self.experts, u64::from(tokens) * u64::from(self.top_k));
        self.shards.is_none() && own == all && 8 * pairs <= u64::from(own) * u64::from(self.adapters)
    }

    /// Whether any key of an entry is read.
    pub fn reads_entry(&self, tokens: u32) -> bool {
        !(self.is_fused(tokens) && self.is_sparse(tokens))
    }

    /// What a server without these files takes: the default tile of its 16-bit experts, cut to the rank.
    fn untouched(&self, part: (ExpertProduct, LoraKernel), tokens: u32) -> ExpertConfig {
        let block_m = [(32, 16), (96, 32), (512, 64)].iter().find(|(most, _)| tokens <= *most).map_or(128, |row| row.1);
        let rank = self.sides(part.0).narrow.next_power_of_two();
        let (block_n, block_k) = match (part.1, if tokens <= 64 { (64, 128) } else { (128, 64) }) {
            (LoraKernel::Shrink, (n, k)) => (rank.min(n), k),
            (LoraKernel::Expand, (n, k)) => (n, rank.clamp(16, k)),
        };
        let (num_warps, num_stages) = (if tokens <= 128 { 4 } else { 8 }, if tokens <= 32 { 4 } else { 3 });
        ExpertConfig { block_m, block_n, block_k, num_warps, num_stages, group_size_m: 1 }
    }

    fn gemm(&self, part: (ExpertProduct, LoraKernel), tokens: u32) -> Gemm {
        let ([rows, matrices], [k, n]) = (Routed::busy(self, tokens), self.depth_and_width(part));
        let adds = part.1 == LoraKernel::Expand && self.adds;
        Gemm::new(rows, n * self.sides(part.0).slices, k, 16, 16).groups(matrices).accumulates(adds)
    }

    /// The kernels that are timed for this table, each with its entry.
    fn timed(&self, tokens: u32, config: &ExpertConfig) -> Vec<((ExpertProduct, LoraKernel), ExpertConfig)> {
        let own = self.entry(tokens, config);
        let beside = |part| ExpertConfig { block_m: own.block_m, ..self.untouched(part, tokens) };
        let is_timed = |part: &(ExpertProduct, _)| {
            self.leads() || *part == self.part || self.is_fused(tokens) && part.0 == self.part.0
        };
        PARTS
            .into_iter()
            .filter(is_timed)
            .map(|part| (part, if part == self.part { own } else { beside(part) }))
            .collect()
    }

    fn admits(&self, config: &ExpertConfig, tokens: u32, target: &Target) -> Result<(), Rejection> {
        let own = self.entry(tokens, config);
        if self.is_fused(tokens) {
            let untouched = ExpertConfig { block_m: own.block_m, ..self.untouched(self.part, tokens) };
            return Rejection::unless(own == untouched, "the fused kernel reads only block_m");
        }
        self.gemm(self.part, tokens).fits(&own.tile(), &target.gpu)
    }
}

impl Kernel for Experts {
    type Config = ExpertConfig;

    fn source(&self) -> Source {
        Source::triton("fused_moe_lora_op.py", &[apart::KERNEL, fused::KERNEL])
    }

    fn space(&self, target: &Target) -> Space<ExpertConfig> {
        let ([k, n], mut space) = (self.depth_and_width(self.part), Space::new(self.untouched(self.part, 1)));
        if self.leads() {
            space = space.axis("block_m", [16, 32, 64, 128], |config| &mut config.block_m);
        }
        let least_n = n.next_power_of_two().min(16);
        let (layer, target, model, gpu) = (self.clone(), target.clone(), self.clone(), target.gpu.clone());
        space
            .axis("block_n", crate::kernel::sizes(least_n, 256, n), |config| &mut config.block_n)
            .axis("block_k", crate::kernel::sizes(16, 256, k), |config| &mut config.block_k)
            .axis("num_warps", [2, 4, 8], |config| &mut config.num_warps)
            .axis("num_stages", 2..=5, |config| &mut config.num_stages)
            .require(move |config, tokens| layer.admits(config, tokens, &target))
            .estimate(move |config, tokens| {
                let own = model.entry(tokens, config);
                model.gemm(model.part, tokens).estimate(&own.tile(), &gpu)
            })
    }

    fn plan(&self, target: &Target, tokens: u32, config: &ExpertConfig) -> Plan {
        let timed = self.timed(tokens, config);
        let routed = Routed::new(self, tokens, timed[0].1.block_m);
        let one = |(part @ (product, kernel), config): (_, ExpertConfig)| match (self.is_fused(tokens), kernel) {
            (true, LoraKernel::Shrink) => fused::plan(self, target, &routed, product),
            (true, LoraKernel::Expand) => Plan::default(),
            (false, _) => apart::plan(self, target, &routed, part, &config),
        };
        timed.into_iter().map(one).fold(Plan::default(), Plan::then)
    }

    fn work(&self, tokens: u32) -> Work {
        let [rows, matrices] = Routed::busy(self, tokens).map(f64::from);
        let one = |(part, _): ((ExpertProduct, LoraKernel), _)| {
            let ([k, n], Sides { slices, fan, .. }) = (self.depth_and_width(part), self.sides(part.0));
            let (k, n, mut work) = (f64::from(k), f64::from(n * slices), Work::default());
            let row_bytes = match part.1 {
                LoraKernel::Shrink => 2.0 * k / f64::from(fan),
                LoraKernel::Expand => n * if self.adds { 4.0 } else { 2.0 },
            };
            (work.bytes, work.operations) = (rows * row_bytes + 2.0 * matrices * n * k, 2.0 * rows * n * k);
            work
        };
        self.timed(tokens, &self.untouched(self.part, tokens)).into_iter().map(one).fold(Work::default(), |a, b| a + b)
    }

    fn entry(&self, tokens: u32, config: &ExpertConfig) -> ExpertConfig {
        let led = self.leader.as_ref().and_then(|table| table.lookup(tokens)).copied();
        let block_m = if self.leads() { *config } else { led.unwrap_or(self.untouched(self.part, tokens)) }.block_m;
        ExpertConfig { block_m, ..*config }
    }
}

pub fn file_name((product, kernel): (ExpertProduct, LoraKernel)) -> FileName {
    FileName::VllmLora { kernel, adds: true, experts: Some(product) }
}

/// vLLM takes the nearest key for all but the slices, and may ask the two products for different widths. With one
/// table in a file, every such lookup ends at the same `block_m`.
fn only_section(slices: u32) -> Section {
    Section::of_lora(1, slices, 1, 1).of_experts(1)
}

impl Layout for Experts {
    fn file_name(&self) -> FileName {
        file_name(self.part)
    }

    fn section(&self) -> Option<Section> {
        Some(only_section(self.sides(self.part.0).slices))
    }

    fn standard_batch_sizes(&self) -> Vec<u32> {
        let led = self.leader.iter().flat_map(Table::batch_sizes).copied();
        STANDARD_BATCH_SIZES.into_iter().chain(led).collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn default_entry(&self, tokens: u32) -> Entry {
        Entry::from_typed(&self.entry(tokens, &self.untouched(self.part, tokens))).expect("a config is a JSON object")
    }

    /// Some models keep the gate and up rows of an adapter as one slice.
    fn copies(&self) -> Vec<Section> {
        (self.part.0 == ExpertProduct::W13)
            .then(|| only_section(3 - self.sides(self.part.0).slices))
            .into_iter()
            .collect()
    }
}
