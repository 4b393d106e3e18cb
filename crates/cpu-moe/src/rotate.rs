//! The rotation that spreads outliers before a row is quantised.
//!
//! Real activations have a few channels ten times as large as the rest, and one scale for a token would spend its
//! levels on them. So a row of activations and a row of weights both get the same orthogonal map, which leaves their
//! product alone: fixed signs, then a Hadamard transform. Each result is a sum of hundreds of values, so none stands
//! out, and a whole row still multiplies in integers with one scale.
//!
//! Saved layers hold rotated weights, so the signs and the blocks are part of their format.

use std::array::from_fn;

/// The most values that are mixed with each other. A row is cut into the largest powers of two that fit.
const BLOCK: usize = 4096;
const LANES: usize = 16;
type Lanes = [f32; LANES];

/// Without them, a row with a common offset would gather into one outlier.
pub(crate) static SIGNS: [f32; BLOCK] = {
    let (mut signs, mut state, mut at) = ([1.0; BLOCK], 1_u64, 0);
    while at < BLOCK {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        if state >> 63 == 1 {
            signs[at] = -1.0;
        }
        at += 1;
    }
    signs
};

/// For lanes that are 1, 2, 4 and 8 apart: 1 in the first of each pair, and -1 in the second.
const FLIPS: [Lanes; 4] = {
    let (mut flips, mut at) = ([[1.0; LANES]; 4], 0);
    while at < 4 * LANES {
        if ((at % LANES) >> (at / LANES)) & 1 == 1 {
            flips[at / LANES][at % LANES] = -1.0;
        }
        at += 1;
    }
    flips
};

/// Rotates a row whose length is a multiple of 64. The order of the additions is fixed, so all paths agree.
#[inline(always)]
pub(crate) fn rotate(mut row: &mut [f32]) {
    // If the compiler sees that these are signs, it makes each lane a sum or a difference of its own.
    let [one, two, four, eight] = std::hint::black_box(FLIPS);
    while !row.is_empty() {
        let (block, rest) = row.split_at_mut(BLOCK.min(1 << row.len().ilog2()));
        let shrink = 1.0 / (block.len() as f32).sqrt();
        let vectors = block.as_chunks_mut::<LANES>().0;
        for (vector, signs) in vectors.iter_mut().zip(SIGNS.as_chunks::<LANES>().0) {
            let signed = from_fn(|lane| vector[lane] * (signs[lane] * shrink));
            *vector = within::<8>(within::<4>(within::<2>(within::<1>(signed, one), two), four), eight);
            one_at_a_time();
        }
        let mut apart = 1;
        while 2 * apart < vectors.len() {
            for run in vectors.chunks_exact_mut(4 * apart) {
                let (low, high) = run.split_at_mut(2 * apart);
                let ((a, b), (c, d)) = (low.split_at_mut(apart), high.split_at_mut(apart));
                for ((a, b), (c, d)) in a.iter_mut().zip(b).zip(c.iter_mut().zip(d)) {
                    let ([w, x], [y, z]) = (across(*a, *b), across(*c, *d));
                    ([*a, *c], [*b, *d]) = (across(w, y), across(x, z));
                    one_at_a_time();
                }
            }
            apart *= 4;
        }
        let (firsts, seconds) = vectors.split_at_mut(apart);
        for (first, second) in firsts.iter_mut().zip(seconds) {
            [*first, *second] = across(*first, *second);
            one_at_a_time();
        }
        row = rest;
    }
}

/// The sums and differences of the lanes that are `APART` from each other.
#[inline(always)]
fn within<const APART: usize>(vector: Lanes, flips: Lanes) -> Lanes {
    from_fn(|lane| vector[lane ^ APART] + vector[lane] * flips[lane])
}

/// The sums and the differences of two vectors.
#[inline(always)]
fn across(a: Lanes, b: Lanes) -> [Lanes; 2] {
    [from_fn(|lane| a[lane] + b[lane]), from_fn(|lane| a[lane] - b[lane])]
}

/// Keeps the compiler from vectorising across the turns of a loop, with gathers, when each turn is a vector already.
#[inline(always)]
pub(crate) fn one_at_a_time() {
    std::hint::black_box(());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_survive_and_an_outlier_is_spread() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        for len in [64, 192, 512, 2880] {
            let [mut a, mut b] = [(); 2].map(|()| (0..len).map(|_| rng.f32() - 0.5).collect::<Vec<_>>());
            a[3] = 100.0;
            let before = dot(&a, &b);
            rotate(&mut a);
            rotate(&mut b);
            assert!((dot(&a, &b) - before).abs() < 1e-3, "{len}");
            assert!(a.iter().all(|value| value.abs() < 15.0), "{len}");
        }
    }
}
