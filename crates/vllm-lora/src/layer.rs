//! One of the two kernels for one layer, and its place in vLLM's files.

use tiletune_launch::Dtype;
use tiletune_tunecfg::{Entry, FileName, Layout, LoraKernel, STANDARD_BATCH_SIZES, Section, Table};

use crate::Config;

/// vLLM raises on a layer whose number of slices is no key of a file. No model that it serves has more than this.
pub(crate) const MOST_SLICES: u32 = 8;
/// The width under which a file keeps the untuned entries. It is nearer to a vocabulary than any other layer is.
const FALLBACK_WIDTH: u32 = 1 << 16;

#[derive(Clone, Debug)]
pub struct Layer {
    pub kernel: LoraKernel,
    /// Only shrink depends on it.
    pub input: u32,
    /// The widths of the projections fused in the layer's output. Shrink depends only on their count.
    pub slices: Vec<u32>,
    pub rank: u32,
    /// The server's `--max-loras`.
    pub adapters: u32,
    pub dtype: Dtype,
    /// Whether expand adds to the output.
    pub adds: bool,
    /// Whether shrink's launcher holds `split_k` to the number of K tiles.
    pub caps_split: bool,
    /// Whether expand's launcher ignores `num_stages` on Hopper.
    pub caps_stages: bool,
}

impl Layer {
    /// K and N as the files are keyed, where N is that of the widest slice.
    pub(crate) fn sides(&self) -> [u32; 2] {
        self.sides_at(match self.kernel {
            LoraKernel::Shrink => self.input,
            LoraKernel::Expand => self.slices.iter().copied().max().unwrap_or(1),
        })
    }

    fn sides_at(&self, width: u32) -> [u32; 2] {
        if self.kernel == LoraKernel::Shrink { [width, self.rank] } else { [self.rank, width] }
    }

    /// The columns that a token gets, over all slices.
    pub(crate) fn columns(&self) -> u32 {
        if self.kernel == LoraKernel::Shrink { self.rank * self.slices.len() as u32 } else { self.slices.iter().sum() }
    }

    pub(crate) fn untuned(&self, tokens: u32) -> Config {
        Config::untuned(self.kernel, self.slices.len(), tokens)
    }

    /// Tokens with no adapter have a slot too.
    fn place(&self, slices: u32, [k, n]: [u32; 2]) -> Section {
        Section::of_lora(self.adapters + 1, slices, k, n)
    }
}

fn entry(config: Config) -> Entry {
    Entry::from_typed(&config).expect("a config is a JSON object")
}

impl Layout for Layer {
    fn file_name(&self) -> FileName {
        FileName::VllmLora { kernel: self.kernel, adds: self.adds || self.kernel == LoraKernel::Shrink, experts: None }
    }

    fn section(&self) -> Option<Section> {
        Some(self.place(self.slices.len() as u32, self.sides()))
    }

    fn standard_batch_sizes(&self) -> Vec<u32> {
        STANDARD_BATCH_SIZES.into()
    }

    fn default_entry(&self, tokens: u32) -> Entry {
        entry(self.untuned(tokens))
    }

    fn fallbacks(&self) -> Vec<(Section, Table)> {
        let fallback = |slices: u32| {
            let row = |tokens| (tokens, entry(Config::untuned(self.kernel, slices as usize, tokens)));
            (self.place(slices, self.sides_at(FALLBACK_WIDTH)), STANDARD_BATCH_SIZES.into_iter().map(row).collect())
        };
        (1..=MOST_SLICES).map(fallback).collect()
    }
}
