//! int4 by groups, eight levels to a 32-bit word: AWQ, GPTQ and compressed-tensors.

use super::files::{Kind, Module, Tensor};
use crate::element::Float;
use crate::shape::MAX_SIZE;
use crate::weights::{GROUP, Kept, KeptGroup};

/// Which way the words run.
#[derive(Clone, Copy, PartialEq)]
enum Packing {
    /// `[inputs][outputs / 8]`, with the even outputs of a word before the odd ones.
    Awq,
    /// `[inputs / 8][outputs]`. Zero points are stored less this.
    Gptq(u8),
    /// `[outputs][inputs / 8]`.
    Compressed,
}

pub(super) struct Int4<'a> {
    pub(super) sides: [usize; 2],
    packing: Packing,
    words: &'a [u8],
    zeros: Option<&'a [u8]>,
    steps: (Float, &'a [u8]),
    groups: usize,
    /// Each input's group, if they are not in order.
    shuffled: Option<Vec<usize>>,
}

fn nibble(words: &[u8], word: usize, place: usize) -> u8 {
    words[4 * word + place / 2] >> (place % 2 * 4) & 15
}

impl<'a> Int4<'a> {
    pub(super) fn read(module: &Module<'a>, weights: Tensor<'a>) -> Result<Self, String> {
        let steps = module.need(&[".scales", ".weight_scale"])?;
        let ([outer, inner], [first, second]) = (weights.sides()?, steps.sides()?);
        let (packing, sides, groups, zero_sides) = match weights.name.ends_with(".qweight") {
            true if inner == second => {
                (Packing::Gptq(module.gptq_offset), [second, 8 * outer], first, [first, second / 8])
            }
            true if 8 * inner == second => (Packing::Awq, [second, outer], first, [first, inner]),
            false if outer == first => (Packing::Compressed, [outer, 8 * inner], second, [outer.div_ceil(8), second]),
            _ => return Err(weights.misfit()),
        };
        let words = |tensor: Tensor<'a>, sizes: &[usize]| {
            if *tensor.kind == Kind::Words && tensor.sizes == sizes { Ok(tensor.bytes) } else { Err(tensor.misfit()) }
        };
        if !sides[1].is_multiple_of(groups) || !sides[0].is_multiple_of(8) {
            return Err(steps.misfit());
        }
        let zeros =
            module.get(&[".qzeros", ".weight_zero_point"])?.map(|zeros| words(zeros, &zero_sides)).transpose()?;

        let mut shuffled = None;
        if let Some(order) = module.get(&[".g_idx", ".weight_g_idx"])? {
            let numbers = words(order, &sides[1..])?.as_chunks().0.iter();
            let found: Vec<_> = numbers.map(|&bytes| u32::from_le_bytes(bytes) as usize).collect();
            if found.iter().any(|&group| group >= groups) {
                return Err(order.misfit());
            }
            shuffled = Some(found).filter(|found| (0..sides[1]).any(|k| found[k] != k / (sides[1] / groups)));
        }
        Ok(Self { sides, packing, words: weights.bytes, zeros, steps: (steps.float()?, steps.bytes), groups, shuffled })
    }

    pub(super) fn kept(&self) -> Option<Kept> {
        let size = if self.groups == 1 { MAX_SIZE } else { self.sides[1] / self.groups };
        let fits = self.shuffled.is_none() && size >= GROUP && size.is_power_of_two() && self.steps.0 != Float::F32;
        let shift = size.ilog2();
        fits.then_some(if self.zeros.is_some() { Kept::Zeroed { shift } } else { Kept::Centred { shift } })
    }

    pub(super) fn levels(&self, row: usize, levels: &mut [u8], groups: &mut [KeptGroup]) {
        levels.iter_mut().enumerate().for_each(|(k, level)| *level = self.level(row, k));
        for (at, group) in groups.iter_mut().enumerate() {
            *group = self.group(row, at * GROUP * self.groups / self.sides[1]);
        }
    }

    pub(super) fn values(&self, row: usize, values: &mut [f32]) {
        let groups: Vec<_> = (0..self.groups).map(|group| self.group(row, group)).collect();
        for (k, value) in values.iter_mut().enumerate() {
            let group = groups[self.shuffled.as_ref().map_or(k * self.groups / self.sides[1], |order| order[k])];
            *value = group.step * (f32::from(self.level(row, k)) - f32::from(group.zero));
        }
    }

    /// Entry `row` of line `line`, where words run along the outputs.
    fn across(&self, words: &[u8], line: usize, row: usize) -> u8 {
        let place = if self.packing == Packing::Awq { row % 8 / 2 + row % 2 * 4 } else { row % 8 };
        nibble(words, line * (self.sides[0] / 8) + row / 8, place)
    }

    fn level(&self, row: usize, k: usize) -> u8 {
        match self.packing {
            Packing::Awq => self.across(self.words, k, row),
            Packing::Gptq(_) => nibble(self.words, k / 8 * self.sides[0] + row, k % 8),
            Packing::Compressed => nibble(self.words, row * (self.sides[1] / 8) + k / 8, k % 8),
        }
    }

    fn group(&self, row: usize, group: usize) -> KeptGroup {
        let ((float, steps), mut step) = (self.steps, [0.0]);
        let at =
            if self.packing == Packing::Compressed { row * self.groups + group } else { group * self.sides[0] + row };
        float.read(&steps[at * float.size()..], &mut step);
        let zero = self.zeros.map_or(8, |zeros| match self.packing {
            Packing::Awq => self.across(zeros, group, row),
            Packing::Gptq(offset) => self.across(zeros, group, row) + offset,
            Packing::Compressed => nibble(zeros, row / 8 * self.groups + group, row % 8),
        });
        KeptGroup { step: step[0], zero, ..KeptGroup::default() }
    }
}
