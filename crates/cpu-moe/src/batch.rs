//! The inputs of a forward call.

use std::ops::Range;

use half::bf16;

use crate::element::{Ids, Values};
use crate::error::{Error, check_length};
use crate::{Element, Id, Shape};

/// Tokens and their routing.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    pub(crate) input: Values<'a>,
    pub(crate) ids: Ids<'a>,
    pub(crate) weights: &'a [f32],
    pub(crate) incremental: bool,
}

impl<'a> Batch<'a> {
    /// `input` is `[tokens][hidden]`; `ids` and `weights` are `[tokens][top_k]`.
    ///
    /// An id names a slot of the layer. One that is negative, too large or [skipped](crate::Options::skipped) adds
    /// nothing. Weights are used as they are, without normalising.
    pub fn new(input: &'a [bf16], ids: &'a [i64], weights: &'a [f32]) -> Self {
        Self::of(input, ids, weights)
    }

    /// As [`new`](Self::new), for any type of activations and of ids.
    pub fn of<T: Element, I: Id>(input: &'a [T], ids: &'a [I], weights: &'a [f32]) -> Self {
        Self { input: Values::new(input), ids: I::ids(ids), weights, incremental: false }
    }

    /// Whether to add to the output rather than overwrite it.
    #[must_use]
    pub fn incremental(self, incremental: bool) -> Self {
        Self { incremental, ..self }
    }

    /// The number of tokens, if all the lengths agree on one.
    pub(crate) fn tokens(&self, shape: Shape, output_len: usize) -> Result<usize, Error> {
        let tokens = self.input.len().div_ceil(shape.hidden);
        check_length("input", self.input.len(), tokens * shape.hidden)?;
        check_length("ids", self.ids.len(), tokens * shape.top_k)?;
        check_length("weights", self.weights.len(), tokens * shape.top_k)?;
        check_length("output", output_len, tokens * shape.hidden)?;
        Ok(tokens)
    }

    pub(crate) fn slice(&self, shape: Shape, tokens: Range<usize>) -> Self {
        let span = |width: usize| tokens.start * width..tokens.end * width;
        Self {
            input: self.input.slice(span(shape.hidden)),
            ids: self.ids.slice(span(shape.top_k)),
            weights: &self.weights[span(shape.top_k)],
            incremental: self.incremental,
        }
    }
}
