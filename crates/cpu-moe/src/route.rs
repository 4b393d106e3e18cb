//! Sorts the (token, expert) pairs of a chunk by expert, and cuts each expert's share into blocks.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;

use crate::Batch;
use crate::memory::pieces;

/// One token's visit to one expert.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pair {
    pub(crate) token: u32,
    pub(crate) weight: f32,
}

/// At most `m_block` pairs of one expert.
pub(crate) struct Block {
    /// The expert's place among the packed ones.
    pub(crate) home: usize,
    pub(crate) pairs: Range<usize>,
    /// Gate-and-up tasks that have finished.
    pub(crate) finished: AtomicUsize,
}

#[derive(Default)]
pub(crate) struct Routes {
    pub(crate) pairs: Vec<Pair>,
    /// In order of slot, which is the order in which a token's results are added.
    pub(crate) blocks: Vec<Block>,
    /// How many chunks have been sorted, this one included.
    pub(crate) serial: u64,
    cursors: Vec<usize>,
}

impl Routes {
    /// Makes sure that `sort` will not allocate.
    pub(crate) fn reserve(&mut self, slots: usize, pairs: usize) {
        self.pairs.reserve(pairs.saturating_sub(self.pairs.len()));
        self.blocks.reserve(pairs.saturating_sub(self.blocks.len()));
        self.cursors.reserve(slots.saturating_sub(self.cursors.len()));
    }

    /// A counting sort. An id that names no slot with a home is skipped.
    pub(crate) fn sort(&mut self, batch: &Batch<'_>, top_k: usize, homes: &[Option<usize>], m_block: usize) {
        let slot_of = |at: usize| {
            usize::try_from(batch.ids.get(at)).ok().filter(|&slot| slot < homes.len() && homes[slot].is_some())
        };
        self.serial += 1;
        self.cursors.clear();
        self.cursors.resize(homes.len(), 0);
        for slot in (0..batch.weights.len()).filter_map(slot_of) {
            self.cursors[slot] += 1;
        }

        self.blocks.clear();
        let mut start = 0;
        for (home, cursor) in homes.iter().zip(&mut self.cursors).filter(|(_, count)| **count > 0) {
            let count = std::mem::replace(cursor, start);
            // Even blocks: a last block of a few tokens would read all the weights again for little work.
            for pairs in pieces(start..start + count, count.div_ceil(count.div_ceil(m_block))) {
                self.blocks.push(Block { home: home.unwrap_or_default(), pairs, finished: AtomicUsize::new(0) });
            }
            start += count;
        }

        self.pairs.resize(start, Pair::default());
        for (token, weights) in (0..).zip(batch.weights.chunks_exact(top_k)) {
            for (place, &weight) in weights.iter().enumerate() {
                if let Some(slot) = slot_of(token as usize * top_k + place) {
                    self.pairs[self.cursors[slot]] = Pair { token, weight };
                    self.cursors[slot] += 1;
                }
            }
        }
    }
}
