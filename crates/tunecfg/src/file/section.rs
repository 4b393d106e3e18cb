//! One table's place in a file that holds several.

use std::fmt;

use serde::{Deserialize, Serialize};

const COMMENT_SEPARATOR: &str = " / ";

/// The part of a MoT file that holds one shape's table. It displays as its key, `K_N`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Section {
    /// The input width.
    pub k: u32,
    /// The output width.
    pub n: u32,
    /// A note for people on where the shape comes from. It plays no part in finding a section.
    pub comment: Option<String>,
    /// In vLLM's LoRA files: the keys for the adapter slots and for the layer's slices.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lora: Option<[u32; 2]>,
    /// In its files for experts: the key for their width.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub width: Option<u32>,
}

impl Section {
    /// The section for input width `k` and output width `n`, in the order of the key.
    pub fn new(k: u32, n: u32) -> Self {
        Self { k, n, comment: None, lora: None, width: None }
    }

    #[doc(hidden)]
    pub fn of_lora(slots: u32, slices: u32, k: u32, n: u32) -> Self {
        Self { lora: Some([slots, slices]), ..Self::new(k, n) }
    }

    #[doc(hidden)]
    #[must_use]
    pub fn of_experts(self, width: u32) -> Self {
        Self { width: Some(width), ..self }
    }

    /// This section with a comment.
    #[must_use]
    pub fn with_comment(self, comment: impl Into<String>) -> Self {
        Self { comment: Some(comment.into()), ..self }
    }

    /// All that tells it from another.
    pub(super) fn shape(&self) -> (Option<[u32; 2]>, u32, u32, Option<u32>) {
        (self.lora, self.k, self.n, self.width)
    }

    /// Adds the parts of `comment` that are not there yet, so that saving again changes nothing.
    pub(super) fn add_comment(&mut self, comment: &str) {
        for part in comment.split(COMMENT_SEPARATOR) {
            match &mut self.comment {
                None => self.comment = Some(part.to_owned()),
                Some(known) if known.split(COMMENT_SEPARATOR).any(|known| known == part) => {}
                Some(known) => known.extend([COMMENT_SEPARATOR, part]),
            }
        }
    }
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.lora {
            None => write!(f, "{}_{}", self.k, self.n),
            Some([slots, slices]) => write!(f, "slots={slots},slices={slices},K={},N={}", self.k, self.n),
        }?;
        self.width.map_or(Ok(()), |width| write!(f, ",width={width}"))
    }
}
