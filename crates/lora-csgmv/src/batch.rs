//! A batch of requests on mixed adapters, grouped and cut as SGLang's backend does it.

/// The adapters that have weights. Slot 0, ahead of them, is the base model's, with rank 0.
pub const ADAPTERS: u32 = 3;
/// Each slot's scaling.
pub const SCALINGS: [u32; 4] = [0, 1, 2, 1];
/// The slot of each request in turn: most use the pool's full rank, some half of it, and a few no adapter.
const REQUESTS: [u32; 16] = [1, 3, 2, 0, 1, 2, 1, 2, 3, 1, 2, 1, 2, 1, 2, 1];
/// Below this a batch is a decode step, with one token for each request.
pub const LEAST_PREFILL: u32 = 256;

#[derive(Clone, Copy, Debug)]
pub struct Batch {
    pub tokens: u32,
    pub chunk_size: u32,
    pub rank: u32,
}

impl Batch {
    /// Each slot's rank.
    pub fn ranks(&self) -> [u32; 4] {
        [0, self.rank, self.rank, self.rank.div_ceil(2)]
    }

    /// The slot and the rows of each request. Prefill requests differ in length, so that segments are ragged.
    fn requests(&self) -> impl Iterator<Item = (u32, std::ops::Range<u32>)> {
        let (tokens, mut random, mut start) = (self.tokens, fastrand::Rng::with_seed(self.tokens.into()), 0_u32);
        let typical = (tokens / 16).min(1024);
        REQUESTS.into_iter().cycle().map_while(move |slot| {
            let length = if tokens < LEAST_PREFILL { 1 } else { random.u32(typical / 2..typical * 3 / 2) };
            let rows = start..tokens.min(start.saturating_add(length));
            start = rows.end;
            (!rows.is_empty()).then_some((slot, rows))
        })
    }

    /// The rows that use a slot, ascending.
    pub fn rows(&self, slot: u32) -> impl Iterator<Item = u32> {
        self.requests().filter(move |(used, _)| *used == slot).flat_map(|(_, rows)| rows)
    }

    /// The row at each grouped position.
    pub fn permutation(&self) -> Vec<u32> {
        (0..=ADAPTERS).flat_map(|slot| self.rows(slot)).collect()
    }

    /// Each slot's tokens.
    pub fn counts(&self) -> [u32; 4] {
        let mut counts = [0; 4];
        self.requests().for_each(|(slot, rows)| counts[slot as usize] += rows.len() as u32);
        counts
    }

    /// The slot of each segment, and the grouped position at which it ends.
    pub fn segments(&self) -> Vec<(u32, u32)> {
        let (mut segments, mut start) = (Vec::new(), 0);
        for (slot, count) in (0..).zip(self.counts()) {
            let ends = (1..=count.div_ceil(self.chunk_size)).map(|chunks| start + count.min(chunks * self.chunk_size));
            segments.extend(ends.map(|end| (slot, end)));
            start += count;
        }
        segments
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_token_lies_in_one_segment_of_its_adapter() {
        for (tokens, chunk_size) in [(1, 16), (48, 16), (255, 32), (2048, 16), (30720, 128)] {
            let batch = Batch { tokens, chunk_size, rank: 16 };
            let permutation = batch.permutation();
            let (mut seen, mut start) = (vec![false; tokens as usize], 0);
            for (slot, end) in batch.segments() {
                assert!(start < end && end - start <= chunk_size);
                let own: Vec<u32> = batch.rows(slot).collect();
                for row in &permutation[start as usize..end as usize] {
                    assert!(own.binary_search(row).is_ok() && !std::mem::replace(&mut seen[*row as usize], true));
                }
                start = end;
            }
            assert!(seen.into_iter().all(|seen| seen));
            assert_eq!(permutation.is_sorted(), tokens == 1, "adapters are mixed");
        }
    }
}
