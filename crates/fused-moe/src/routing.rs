//! Which experts the tokens choose, and the sorted, padded lists that the kernel reads.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use crate::Layer;

/// The spread of the experts' log popularity. Trained routers are balanced only roughly: with this, the busiest expert
/// of a hundred gets about twice the mean.
const SKEW: f32 = 0.3;

/// The local expert of each slot (token times top-k plus choice), or -1 for an expert on another rank.
pub type Routing = Vec<i32>;

/// Several routings for each batch size, as successive layers would have. They are drawn when first needed.
#[derive(Debug)]
pub struct Routings {
    layer: Layer,
    seed: u64,
    drawn: Mutex<HashMap<u32, Arc<Vec<Routing>>>>,
}

impl Routings {
    pub fn new(layer: &Layer, seed: u64) -> Self {
        Self { layer: layer.clone(), seed, drawn: Mutex::default() }
    }

    pub fn at(&self, tokens: u32) -> Arc<Vec<Routing>> {
        let mut drawn = self.drawn.lock().unwrap_or_else(PoisonError::into_inner);
        let draw_all = || {
            let mut random = fastrand::Rng::with_seed(self.seed ^ u64::from(tokens) << 32);
            // The first is the checked one, so it must give this rank some work.
            let draws = std::iter::repeat_with(|| self.draw(tokens, &mut random));
            let draws = draws.skip_while(|routing| routing.iter().all(|&expert| expert < 0));
            // Small batches vary the most, and have time for the most launches.
            Arc::new(draws.take(if tokens <= 128 { 16 } else { 2 }).collect())
        };
        drawn.entry(tokens).or_insert_with(draw_all).clone()
    }

    /// Top-k of noisy scores, which samples experts by popularity without replacement.
    fn draw(&self, tokens: u32, random: &mut fastrand::Rng) -> Routing {
        let layer = &self.layer;
        let (routed, local) = (layer.global_experts - layer.fused_shared, layer.experts - layer.fused_shared);
        let chosen = (layer.top_k - layer.fused_shared) as usize;
        let bell = |random: &mut fastrand::Rng| 2.0 * (random.f32() + random.f32() + random.f32()) - 3.0;
        let rarity: Vec<f32> = (0..routed).map(|_| (SKEW * bell(random)).exp()).collect();
        let (mut routing, mut waits) = (Vec::new(), Vec::new());
        for _ in 0..tokens {
            waits.clear();
            waits
                .extend((0..routed).zip(&rarity).map(|(expert, rarity)| (-(1.0 - random.f32()).ln() * rarity, expert)));
            waits.select_nth_unstable_by(chosen - 1, |a, b| a.0.total_cmp(&b.0));
            routing.extend(
                waits[..chosen].iter().map(|&(_, expert)| if expert < local { expert.cast_signed() } else { -1 }),
            );
            routing.extend((local..layer.experts).map(u32::cast_signed));
        }
        routing
    }
}

/// The slots of each expert that has any, by ascending expert; those of other ranks come first, under -1.
pub fn groups(routing: &Routing) -> Vec<(i32, Vec<u32>)> {
    let mut slots: Vec<u32> = (0..routing.len() as u32).collect();
    slots.sort_by_key(|&slot| routing[slot as usize]);
    let groups = slots.chunk_by(|&a, &b| routing[a as usize] == routing[b as usize]);
    groups.map(|slots| (routing[slots[0] as usize], slots.to_vec())).collect()
}

/// What the engines' `moe_align_block_size` gives.
pub struct Aligned {
    /// Slots grouped by expert. Each group is padded to whole blocks with the slot count.
    pub slots: Vec<i32>,
    /// The expert of each block.
    pub experts: Vec<i32>,
}

impl Aligned {
    /// `keep_remote` is whether slots of other ranks get blocks too.
    pub fn new(routing: &Routing, block_m: u32, keep_remote: bool) -> Self {
        let (mut slots, mut experts) = (Vec::new(), Vec::new());
        for (expert, own) in groups(routing).into_iter().filter(|(expert, _)| keep_remote || *expert >= 0) {
            slots.extend(own.into_iter().map(u32::cast_signed));
            slots.resize(slots.len().next_multiple_of(block_m as usize), routing.len() as i32);
            experts.resize(slots.len() / block_m as usize, expert);
        }
        Self { slots, experts }
    }

    /// Where each slot stands in the sorted list; -1 for those of other ranks.
    pub fn places(&self, routing: &Routing) -> Vec<i32> {
        let mut places = vec![-1; routing.len()];
        for (place, &slot) in (0..).zip(&self.slots) {
            if routing.get(slot as usize).is_some_and(|&expert| expert >= 0) {
                places[slot as usize] = place;
            }
        }
        places
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_expert_parallelism_tokens_choose_among_all_experts() {
        let layer = Layer { global_experts: 256, ..Layer::new(32, 8, 64, 64) };
        let routings = Routings::new(&layer, 0);
        let large = routings.at(4096);
        let local = large[0].iter().filter(|&&expert| expert >= 0).count() as f64;
        assert!((0.8..1.2).contains(&(local / layer.local_slots(4096))), "{local}");
        assert_ne!(large[0], large[1]);
        assert!((0..50).all(|seed| Routings::new(&layer, seed).at(1)[0].iter().any(|&expert| expert >= 0)));
    }

    #[test]
    fn a_token_takes_distinct_experts_and_every_shared_one() {
        let layer = Layer { fused_shared: 1, ..Layer::new(9, 4, 64, 64) };
        for choices in Routings::new(&layer, 1).at(100)[0].chunks(4) {
            assert_eq!(choices.iter().collect::<std::collections::HashSet<_>>().len(), 4);
            assert_eq!(choices[3], 8);
        }
    }

    #[test]
    fn groups_are_padded_to_whole_blocks() {
        let routing = vec![2, -1, 0, 2, 2];
        let aligned = Aligned::new(&routing, 2, true);
        assert_eq!(aligned.slots, [1, 5, 2, 5, 0, 3, 4, 5]);
        assert_eq!(aligned.experts, [-1, 0, 2, 2]);
        assert_eq!(aligned.places(&routing), [4, -1, 2, 5, 6]);
        assert_eq!(Aligned::new(&routing, 2, false).experts, [0, 2, 2]);
    }
}
