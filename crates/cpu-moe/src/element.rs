//! The number types that an engine may hold its activations and ids in.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::math::{narrow, widen, widen_half};

/// A type of activations: [`bf16`], [`f16`](struct@f16) or `f32`.
pub trait Element: Pod {
    #[doc(hidden)]
    const FLOAT: Float;
}

/// A type of expert ids: `i64`, `i32` or `u32`.
pub trait Id: Sized {
    #[doc(hidden)]
    fn ids(slice: &[Self]) -> Ids<'_>;
}

// No other crate can name this type or the next, which seals the traits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    Bf16,
    F16,
    F32,
}

#[derive(Clone, Copy, Debug)]
pub enum Ids<'a> {
    Wide(&'a [i64]),
    Narrow(&'a [i32]),
}

impl Element for bf16 {
    const FLOAT: Float = Float::Bf16;
}

impl Element for f16 {
    const FLOAT: Float = Float::F16;
}

impl Element for f32 {
    const FLOAT: Float = Float::F32;
}

impl Id for i64 {
    fn ids(slice: &[Self]) -> Ids<'_> {
        Ids::Wide(slice)
    }
}

impl Id for i32 {
    fn ids(slice: &[Self]) -> Ids<'_> {
        Ids::Narrow(slice)
    }
}

impl Id for u32 {
    /// An id that turns negative was too large to name a slot anyway.
    fn ids(slice: &[Self]) -> Ids<'_> {
        Ids::Narrow(bytemuck::cast_slice(slice))
    }
}

impl Ids<'_> {
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Wide(ids) => ids.len(),
            Self::Narrow(ids) => ids.len(),
        }
    }

    #[inline(always)]
    pub(crate) fn get(self, at: usize) -> i64 {
        match self {
            Self::Wide(ids) => ids[at],
            Self::Narrow(ids) => ids[at].into(),
        }
    }

    pub(crate) fn slice(self, range: std::ops::Range<usize>) -> Self {
        match self {
            Self::Wide(ids) => Self::Wide(&ids[range]),
            Self::Narrow(ids) => Self::Narrow(&ids[range]),
        }
    }
}

impl Float {
    #[inline(always)]
    pub(crate) fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Fills `values` from the start of `bytes`, which need no alignment.
    #[inline(always)]
    pub(crate) fn read(self, bytes: &[u8], values: &mut [f32]) {
        let bytes = &bytes[..values.len() * self.size()];
        match self {
            Self::Bf16 => {
                for (value, &bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
                    *value = widen(bf16::from_ne_bytes(bytes));
                }
            }
            Self::F16 => {
                for (value, &bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
                    *value = widen_half(u16::from_ne_bytes(bytes));
                }
            }
            Self::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
        }
    }

    /// `bytes` must be a slice of this type, as long as `values`.
    #[inline(always)]
    pub(crate) fn write(self, values: &[f32], bytes: &mut [u8]) {
        match self {
            Self::Bf16 => {
                for (output, &value) in bytemuck::cast_slice_mut(bytes).iter_mut().zip(values) {
                    *output = narrow(value);
                }
            }
            Self::F16 => bytemuck::cast_slice_mut::<_, f16>(bytes).convert_from_f32_slice(values),
            Self::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
        }
    }
}

/// A slice of any [`Element`].
#[derive(Clone, Copy)]
pub(crate) struct Values<'a> {
    pub(crate) float: Float,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Values<'a> {
    pub(crate) fn new<T: Element>(values: &'a [T]) -> Self {
        Self { float: T::FLOAT, bytes: bytemuck::cast_slice(values) }
    }

    pub(crate) fn len(self) -> usize {
        self.bytes.len() / self.float.size()
    }

    pub(crate) fn slice(self, range: std::ops::Range<usize>) -> Self {
        Self { bytes: &self.bytes[range.start * self.float.size()..range.end * self.float.size()], ..self }
    }

    /// Fills `values` from element `start` on.
    #[inline(always)]
    pub(crate) fn read(self, start: usize, values: &mut [f32]) {
        self.float.read(&self.bytes[start * self.float.size()..], values);
    }
}

impl std::fmt::Debug for Values<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "[{:?}; {}]", self.float, self.len())
    }
}
