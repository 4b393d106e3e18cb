//! Working memory, sized when a layer is built or configured so that a forward call allocates nothing.

use std::sync::Mutex;

use crate::kernel::{ACTIVATION_SLACK, RowScale, TILE_ROWS};
use crate::memory::{Buffer, lock};
use crate::multiply::Workings;
use crate::route::Routes;
use crate::weights::{Formats, PANEL};
use crate::{Config, Error, Shape};

/// What the threads may share for one chunk of tokens. It gives an expert of DeepSeek-V3 about 90 tokens a chunk.
const SHARED_BYTES: usize = 256 << 20;
/// Past this many tokens a chunk, weights are reused enough and the down stage's totals only fall out of the cache.
const MAX_CHUNK: usize = 4096;

/// The sizes that scratch memory follows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub(crate) shape: Shape,
    pub(crate) formats: Formats,
    /// Tokens that go through the stages together.
    pub(crate) chunk: usize,
}

/// The lengths of the buffers of a [`Local`].
struct LocalLens {
    gathered: usize,
    gathered_scales: usize,
    sums: usize,
    expanded: usize,
    totals: usize,
}

impl Extent {
    pub(crate) fn new(shape: Shape, formats: Formats, max_len: usize) -> Self {
        let mut extent = Self { shape, formats, chunk: 1 };
        let most = (SHARED_BYTES / extent.shared_bytes()).clamp(1, MAX_CHUNK);
        extent.chunk = max_len.min(most);
        extent
    }

    fn pairs(&self) -> usize {
        self.chunk * self.shape.top_k
    }

    fn shared_bytes(&self) -> usize {
        self.chunk * self.formats.gate_up.depth + self.pairs() * 5 * self.formats.down.depth
    }

    fn local_lens(&self, config: &Config) -> LocalLens {
        let Formats { gate_up, down, .. } = self.formats;
        let rows = (config.m_block as usize).min(self.pairs());
        let down_panels = |decode| config.task_panels(decode).1.min(down.panels);
        LocalLens {
            gathered: rows * gate_up.depth + ACTIVATION_SLACK,
            gathered_scales: rows * gate_up.row_scales(),
            sums: rows.next_multiple_of(TILE_ROWS) * config.held_panels().min(gate_up.panels.max(down.panels)),
            expanded: gate_up.depth.max(down.depth) * PANEL,
            totals: down_panels(true).max(self.chunk * down_panels(false)),
        }
    }

    /// The scratch memory of `config`, leaving out lists of a few bytes for each pair.
    #[cfg(feature = "tune")]
    pub(crate) fn bytes(&self, config: &Config) -> usize {
        let LocalLens { gathered, sums, expanded, totals, .. } = self.local_lens(config);
        self.shared_bytes() + config.threads as usize * (gathered + expanded + (sums + totals) * 4 * PANEL)
    }
}

/// One thread's own memory.
#[derive(Default)]
pub(crate) struct Local {
    /// One token as floats.
    pub(crate) row: Buffer<f32>,
    /// The inputs of one block, in tiles.
    pub(crate) gathered: Buffer<i8>,
    pub(crate) gathered_scales: Buffer<RowScale>,
    /// Which block that is, by [`Routes::serial`] and index.
    pub(crate) gathered_block: (u64, usize),
    pub(crate) workings: Workings,
    /// The weighted sums of a down task: `[token][panel]`.
    pub(crate) totals: Buffer<[f32; PANEL]>,
}

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Padded(pub(crate) Mutex<Local>);

#[derive(Default)]
pub(crate) struct Scratch {
    pub(crate) routes: Routes,
    /// Quantised inputs: `[token][depth]`.
    pub(crate) inputs: Buffer<i8>,
    pub(crate) input_scales: Buffer<RowScale>,
    /// What the activation gives: `[pair][depth]`.
    pub(crate) gated: Buffer<f32>,
    /// The same quantised, each block in tiles.
    pub(crate) hidden: Buffer<i8>,
    pub(crate) hidden_scales: Buffer<RowScale>,
    pub(crate) locals: Vec<Padded>,
}

impl Scratch {
    pub(crate) fn new(threads: usize) -> Self {
        Self { locals: (0..threads).map(|_| Padded::default()).collect(), ..Self::default() }
    }

    /// Makes the system supply every page now, rather than during whichever call first needs it.
    #[cfg(feature = "tune")]
    pub(crate) fn touch(&mut self) {
        self.inputs.fill(0);
        self.gated.fill(0.0);
        self.hidden.fill(0);
        for local in &self.locals {
            let mut local = lock(&local.0);
            local.gathered.fill(0);
            local.workings.sums.fill([0; PANEL]);
            local.workings.expanded.fill(0);
            local.totals.fill([0.0; PANEL]);
        }
    }

    /// Grows to serve `config` too. It never shrinks, since other layers may share it.
    pub(crate) fn reserve(&mut self, extent: &Extent, config: &Config) -> Result<(), Error> {
        let pairs = extent.pairs();
        self.routes.reserve(extent.shape.experts, pairs);
        self.inputs.reserve(extent.chunk * extent.formats.gate_up.depth)?;
        self.input_scales.reserve(extent.chunk * extent.formats.gate_up.row_scales())?;
        self.gated.reserve(pairs * extent.formats.down.depth)?;
        self.hidden.reserve(pairs * extent.formats.down.depth + ACTIVATION_SLACK)?;
        self.hidden_scales.reserve(pairs * extent.formats.down.row_scales())?;
        let lens = extent.local_lens(config);
        for local in self.locals.iter().take(config.threads as usize) {
            let mut local = lock(&local.0);
            local.row.reserve(extent.formats.gate_up.depth)?;
            local.gathered.reserve(lens.gathered)?;
            local.gathered_scales.reserve(lens.gathered_scales)?;
            local.workings.steps.reserve(Workings::STEPS)?;
            local.workings.last_sums.reserve(2 * TILE_ROWS)?;
            local.workings.sums.reserve(lens.sums)?;
            local.workings.expanded.reserve(lens.expanded)?;
            local.totals.reserve(lens.totals)?;
        }
        Ok(())
    }
}
