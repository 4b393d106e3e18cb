//! Turns a row of activations into int8, in the way that a matrix's form calls for.

use std::array::from_fn;

use crate::fold::fold_activations;
use crate::kernel::{Kernel, RowScale, fetch};
use crate::math::Scale;
use crate::rotate::rotate;
use crate::weights::{DEPTH_STEP, Form, Format, GROUP};

/// Where one quantised row goes.
pub(crate) struct Target<'a> {
    /// Every `stride`th line of these is the row's.
    pub(crate) values: &'a mut [i8],
    pub(crate) stride: usize,
    /// [`Format::row_scales`] of them.
    pub(crate) scales: &'a mut [RowScale],
}

/// Quantises the first `len` values of `row`, which is as long as the format's depth, and spoils it.
pub(crate) fn quantise(kernel: Kernel, format: &Format, row: &mut [f32], len: usize, target: Target<'_>) {
    let Target { values, stride, scales } = target;
    let lines = values.as_chunks_mut::<DEPTH_STEP>().0;
    let finish = |scale: Scale, sum: i32| RowScale {
        scale: scale.step,
        centre: scale.centre,
        excess: kernel.bias() * sum,
        total: scale.step * sum as f32,
    };
    row[len..].fill(0.0);
    kernel.vectorise(
        #[inline(always)]
        || {
            if format.is_kept() {
                for (index, (group, out)) in row.as_chunks::<GROUP>().0.iter().zip(scales).enumerate() {
                    let (group, line, mut sum) = (*group, &mut lines[index / 2 * stride][index % 2 * GROUP..], 0);
                    let scale = Scale::symmetric(&group);
                    for (int8, value) in line[..GROUP].iter_mut().zip(group) {
                        *int8 = scale.quantise(value);
                        sum += i32::from(*int8);
                    }
                    *out = finish(scale, sum);
                }
                return;
            }
            for index in 0..row.len() / DEPTH_STEP {
                fetch::<false>(lines[index * stride].as_ptr().cast());
            }
            let (scale, mut sums) = (ready(format.form, row), [0; DEPTH_STEP / 4]);
            for (index, source) in row.as_chunks::<DEPTH_STEP>().0.iter().enumerate() {
                for (source, out) in source.as_chunks::<16>().0.iter().zip(lines[index * stride].as_chunks_mut().0) {
                    // The caller's next row most likely follows this one.
                    fetch::<false>(source.as_ptr().wrapping_add(row.len()).cast());
                    *out = source.map(|value| scale.quantise(value));
                    sums = from_fn(|lane| sums[lane] + i32::from(out[lane]));
                }
            }
            scales[0] = finish(scale, sums.iter().sum());
        },
    );
}

/// Readies a padded row of activations for rotated weights. Beside int4's error, a centre would gain nothing.
#[inline(always)]
pub(crate) fn ready(form: Form, row: &mut [f32]) -> Scale {
    let own = row.len() - form.spare();
    rotate(&mut row[..own]);
    if form != Form::Int8 {
        return Scale::symmetric(row).fitted(row);
    }
    fold_activations(row);
    Scale::centred(row).fitted(row)
}
