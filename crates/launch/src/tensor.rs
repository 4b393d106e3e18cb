//! Descriptions of device buffers. The worker makes the buffers.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Dtype;

/// A flat device buffer that a [`Plan`](crate::Plan) uses.
///
/// Within a task, tensors of one name share memory. Asking again for the same contents, or fewer of them, is free.
#[derive(Clone)]
pub struct Tensor {
    #[doc(hidden)]
    pub spec: Spec,
    #[doc(hidden)]
    pub values: Option<Arc<dyn Fn() -> Vec<Vec<i32>> + Send + Sync>>,
    /// The tensor that orders its rows, or that it points into.
    pub(crate) source: Option<Box<Tensor>>,
}

/// What the worker is told about a tensor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub name: String,
    pub dtype: Dtype,
    pub len: u64,
    pub contents: Contents,
    pub cold: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Contents {
    Random(Random),
    /// Sent by the host, one list for each turn.
    Indices,
    /// Poisoned before a checked launch.
    Output,
    /// Written once by one of the plan's preparations.
    Prepared,
    /// Of these elements of another tensor, in the copy that each turn uses.
    Addresses {
        tensor: String,
        elements: Vec<u64>,
    },
}

/// The arguments of `fill` in `kernels/harness/data.cu`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Random {
    /// Tensors of one stream hold the same numbers.
    pub stream: String,
    pub bell: bool,
    pub offset: f32,
    pub spread: f32,
    /// The index tensor that reorders the rows, and their width.
    pub rows: Option<(String, u32)>,
}

impl Tensor {
    fn new(name: String, dtype: Dtype, len: u64, contents: Contents) -> Self {
        Self { spec: Spec { name, dtype, len, contents, cold: false }, values: None, source: None }
    }

    fn random(name: String, dtype: Dtype, len: u64, bell: bool, offset: f32, spread: f32) -> Self {
        let random = Random { stream: name.clone(), bell, offset, spread, rows: None };
        Self::new(name, dtype, len, Contents::Random(random))
    }

    /// Bell-shaped random numbers around zero. A kernel that adds to such a tensor finds it restored before each
    /// checked launch.
    pub fn normal(name: impl Into<String>, dtype: Dtype, len: u64, deviation: f32) -> Self {
        Self::random(name.into(), dtype, len, true, 0.0, deviation)
    }

    /// Random numbers from `low` up to `high`.
    pub fn uniform(name: impl Into<String>, dtype: Dtype, len: u64, low: f32, high: f32) -> Self {
        Self::random(name.into(), dtype, len, false, low, high - low)
    }

    /// A buffer that kernels write. It is filled with NaN before each checked launch.
    pub fn output(name: impl Into<String>, dtype: Dtype, len: u64) -> Self {
        Self::new(name.into(), dtype, len, Contents::Output)
    }

    /// Bytes that one of a plan's preparations writes.
    #[doc(hidden)]
    pub fn prepared(name: impl Into<String>, len: u64) -> Self {
        Self::new(name.into(), Dtype::U8, len, Contents::Prepared)
    }

    /// Whole numbers computed on the host, once for each name, as `I32`, `I64` or `F32`. Successive launches take the lists in turn, and the checked
    /// launch takes the first.
    pub fn indices(
        name: impl Into<String>,
        dtype: Dtype,
        lists: impl Fn() -> Vec<Vec<i32>> + Send + Sync + 'static,
    ) -> Self {
        Self { values: Some(Arc::new(lists)), ..Self::new(name.into(), dtype, 0, Contents::Indices) }
    }

    /// A table of the addresses of some elements, for a kernel that takes a list of tensors.
    #[doc(hidden)]
    pub fn addresses(&self, elements: Vec<u64>) -> Self {
        let (name, len) = (format!("addresses in {}", self.spec.name), elements.len() as u64);
        let contents = Contents::Addresses { tensor: self.spec.name.clone(), elements };
        Self { source: Some(Box::new(self.clone())), ..Self::new(name, Dtype::U64, len, contents) }
    }

    /// Marks weights: successive launches read different copies, so that they come from memory and not from L2.
    pub fn cold(mut self) -> Self {
        self.spec.cold = true;
        self
    }

    /// A random tensor of `rows` rows of `width`, in which row `r` is this tensor's row `order[r]`.
    pub(crate) fn reordered(&self, name: impl Into<String>, order: Tensor, rows: u32, width: u32) -> Self {
        let mut spec = Spec { name: name.into(), len: u64::from(rows) * u64::from(width), ..self.spec.clone() };
        if let Contents::Random(random) = &mut spec.contents {
            random.rows = Some((order.spec.name.clone(), width));
        }
        Self { spec, values: None, source: Some(Box::new(order)) }
    }

    /// The element type.
    pub fn dtype(&self) -> Dtype {
        self.spec.dtype
    }

    /// The number of elements; 0 for indices.
    pub(crate) fn elements(&self) -> u64 {
        self.spec.len
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.spec.fmt(f)
    }
}

/// The most launches in one timed sample. One more copy of the weights serves the launch that warms up.
pub const MOST_TURNS: u32 = 32;

impl Spec {
    pub fn bytes(&self) -> u64 {
        self.len.saturating_mul(self.dtype.bytes().into())
    }

    /// Enough copies that one has left L2 before its turn comes again, or never comes twice in a sample.
    pub fn copies(&self, l2_bytes: u64) -> u64 {
        if self.cold { (l2_bytes * 5 / 2).div_ceil(self.bytes().max(1)).clamp(1, u64::from(MOST_TURNS) + 1) } else { 1 }
    }

    /// Whether a buffer made for `self` already holds `wanted`.
    pub fn covers(&self, wanted: &Spec) -> bool {
        (self.dtype, self.cold) == (wanted.dtype, wanted.cold)
            && self.contents == wanted.contents
            && (self.len == wanted.len || self.len > wanted.len && !self.cold)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const L2: u64 = 50 << 20;

    #[test]
    fn cold_weights_never_meet_their_own_lines_in_l2() {
        for megabytes in [1, 4, 33, 200] {
            let spec = Tensor::normal("w", Dtype::Fp8, megabytes << 20, 1.0).cold().spec;
            let copies = spec.copies(L2);
            assert!(copies > u64::from(MOST_TURNS) || copies * spec.bytes() >= 2 * L2, "{megabytes} MiB");
        }
        assert_eq!(Tensor::normal("a", Dtype::Fp8, 1024, 1.0).spec.copies(L2), 1);
    }

    #[test]
    fn a_longer_tensor_covers_only_the_same_contents() {
        let make = |len, deviation| Tensor::normal("a", Dtype::Bf16, len, deviation).spec;
        assert!(make(64, 1.0).covers(&make(32, 1.0)));
        assert!(!make(32, 1.0).covers(&make(64, 1.0)));
        assert!(!make(64, 1.0).covers(&make(64, 2.0)));
    }
}
