//! A step of requests on mixed adapters, sorted as vLLM does it.

/// Below this a batch is a decode step, with one token for each request.
const LEAST_PREFILL: u32 = 256;
/// One request in so many has no adapter.
const PLAIN_PERIOD: u32 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Batch {
    pub tokens: u32,
    pub adapters: u32,
}

impl Batch {
    /// Each token's adapter, or -1. Prefill requests differ in length, so that the last tiles are ragged.
    pub fn mapping(self) -> Vec<i32> {
        let (mut random, typical) = (fastrand::Rng::with_seed(self.tokens.into()), (self.tokens / 16).min(1024));
        let tokens = |request: u32| {
            let is_plain = request % PLAIN_PERIOD == PLAIN_PERIOD - 1;
            let adapter = ((request - request / PLAIN_PERIOD) % self.adapters).cast_signed();
            let length = if self.tokens < LEAST_PREFILL { 1 } else { random.u32(typical / 2..typical * 3 / 2) };
            std::iter::repeat_n(if is_plain { -1 } else { adapter }, length as usize)
        };
        (0..).flat_map(tokens).take(self.tokens as usize).collect()
    }

    /// The adapters that occur, in ascending order, each with its tokens.
    pub fn groups(self) -> Vec<(i32, Vec<u32>)> {
        let mut groups: Vec<_> = (-1..self.adapters.cast_signed()).map(|adapter| (adapter, Vec::new())).collect();
        for (token, adapter) in (0..).zip(self.mapping()) {
            groups[(adapter + 1) as usize].1.push(token);
        }
        groups.retain(|(_, tokens)| !tokens.is_empty());
        groups
    }

    /// The adapter of each group, and -1 for each slot that is not in use.
    pub fn slots(self) -> Vec<i32> {
        let used = self.groups().into_iter().map(|(adapter, _)| adapter);
        used.chain(std::iter::repeat(-1)).take(self.adapters as usize + 1).collect()
    }

    /// About how many tokens have an adapter, and how many adapters they have.
    pub fn busy(self) -> [u32; 2] {
        let tokens = self.tokens - self.tokens / PLAIN_PERIOD;
        let requests = if self.tokens < LEAST_PREFILL { tokens } else { tokens / (self.tokens / 16).min(1024) };
        [tokens, self.adapters.min(requests)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_token_is_in_one_group_and_most_have_an_adapter() {
        for (tokens, adapters) in [(1, 1), (7, 64), (48, 3), (256, 1), (8192, 8)] {
            let batch = Batch { tokens, adapters };
            let (groups, [busy, used]) = (batch.groups(), batch.busy());
            let mut all: Vec<u32> = groups.iter().flat_map(|(_, tokens)| tokens.clone()).collect();
            all.sort_unstable();
            assert!(all.into_iter().eq(0..tokens));
            let adapted: Vec<_> = groups.iter().filter(|(adapter, _)| *adapter >= 0).collect();
            let found = adapted.iter().map(|(_, tokens)| tokens.len() as u32).sum::<u32>();
            assert!(adapted.len() as u32 == used && found.abs_diff(busy) <= tokens / 10, "{batch:?}");
        }
    }
}
