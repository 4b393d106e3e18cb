//! A spare line that takes the peaks off a row of int8 weights.
//!
//! A row's step is set by its largest weight, which among a thousand is 3.4 deviations out. So the row is seen as 64
//! strands, each with one value from every line, under fixed signs. A strand with a peak is shifted as a whole, and the
//! shift goes into one more line. There it meets the sum of the same strand of activations, so the product stays the
//! same. The largest weight falls to 2.7 deviations, and the row still has one scale.

use crate::rotate::SIGNS;
use crate::weights::DEPTH_STEP;

type Line = [f32; DEPTH_STEP];

/// The lines of a row with their signs, its spare line, and the square root of a strand's length.
#[inline(always)]
fn split(row: &mut [f32]) -> (&mut [Line], impl Iterator<Item = &'static Line> + Clone, &mut Line, f32) {
    let (spare, lines) = row.as_chunks_mut().0.split_last_mut().expect("a row ends in its spare line");
    let root = (lines.len() as f32).sqrt();
    (lines, SIGNS.as_chunks().0.iter().cycle(), spare, root)
}

/// Fills the last line of a rotated row of activations.
#[inline(always)]
pub(crate) fn fold_activations(row: &mut [f32]) {
    let ((lines, signs, spare, root), mut sums) = (split(row), [0.0; DEPTH_STEP]);
    for (line, signs) in lines.iter().zip(signs) {
        for lane in 0..DEPTH_STEP {
            sums[lane] += line[lane] * signs[lane];
        }
    }
    for lane in 0..DEPTH_STEP {
        spare[lane] = sums[lane] * (1.0 / root);
    }
}

/// Lowers the peaks of a rotated row of weights, and fills its last line.
#[inline(always)]
pub(crate) fn fold_weights(row: &mut [f32]) {
    let (lines, signs, spare, root) = split(row);
    let (mut low, mut high) = ([f32::MAX; DEPTH_STEP], [f32::MIN; DEPTH_STEP]);
    for (line, signs) in lines.iter().zip(signs.clone()) {
        for lane in 0..DEPTH_STEP {
            let value = line[lane] * signs[lane];
            low[lane] = if value < low[lane] { value } else { low[lane] };
            high[lane] = if value > high[lane] { value } else { high[lane] };
        }
    }
    // The least that holds each strand, and also the shift that it needs.
    let needs = |lane: usize| (0.5 * (high[lane] - low[lane])).max(high[lane].max(-low[lane]) * root / (root + 1.0));
    let peak = (0..DEPTH_STEP).map(needs).fold(0.0, f32::max);
    let shifts: Line = std::array::from_fn(|lane| (high[lane] - peak).max(0.0) + (low[lane] + peak).min(0.0));
    for (line, signs) in lines.iter_mut().zip(signs) {
        for lane in 0..DEPTH_STEP {
            line[lane] -= shifts[lane] * signs[lane];
        }
    }
    *spare = shifts.map(|shift| shift * root);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_survive_and_peaks_fall() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let peak = |row: &[f32]| row.iter().fold(0.0, |peak, value| value.abs().max(peak));
        for len in [64, 512, 7168] {
            let mut normal = || (0..12).map(|_| rng.f32() - 0.5).sum::<f32>();
            let [mut a, mut w] = [(); 2].map(|()| (0..len).map(|_| normal()).chain([0.0; 64]).collect::<Vec<_>>());
            let before = (dot(&a, &w), peak(&w));
            fold_activations(&mut a);
            fold_weights(&mut w);
            assert!((dot(&a, &w) - before.0).abs() < 1e-3 && peak(&w) < 0.95 * before.1, "{len}");
        }
    }
}
