//! The Mixture-of-Transformers product: vllm-omni's kernel, and a native one.
//!
//! `C[M, N] = A[M, K] x W^T + bias`, where each row takes either the text weights or the VAE weights. An image is one
//! text token, its VAE tokens, and one more text token. The weights are stored `[N, K]`, as the engine has them.

mod data;
#[cfg(feature = "family")]
mod family;
mod launch;
mod native;
#[cfg(feature = "cuda")]
mod prepared;

use tiletune_launch::{Dtype, Kernel, Plan, Source, Target, Work};
use tiletune_space::{Gemm, GemmTile, Segments, Space, TileAxes};
use tiletune_tunecfg::{self as tunecfg, Entry, FileName, Layout, Section};

#[cfg(feature = "family")]
#[doc(hidden)]
pub use family::MotFamily;
pub use native::{Native, Operands, Side};
#[cfg(feature = "cuda")]
pub use prepared::Prepared;

/// The image counts that a table covers.
const STANDARD_IMAGES: [u32; 5] = [1, 2, 4, 8, 16];

/// One layer's shape. As a [`Kernel`], it is vllm-omni's.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Mot {
    /// The output width.
    pub n: u32,
    /// The input width.
    pub k: u32,
    /// Whether the layer has a bias.
    pub bias: bool,
    /// How the weights are stored.
    pub weights: Weights,
    /// The 16-bit type of the model.
    pub dtype: Dtype,
    /// The VAE tokens of one image.
    pub vae_tokens: u32,
    /// A note for the config file on where the shape comes from.
    pub comment: Option<String>,
}

/// How the weights are stored, and with them the activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Weights {
    /// In the model's 16-bit type.
    Plain,
    /// FP8, with FP8 activations that have a scale for each token.
    Fp8,
    /// int8, with 16-bit activations. Only the native kernel has this.
    Int8,
}

impl Weights {
    /// The tag in file names.
    pub fn tag(self) -> tunecfg::Dtype {
        match self {
            Self::Plain => tunecfg::Dtype::W16a16,
            Self::Fp8 => tunecfg::Dtype::Fp8W8a8,
            Self::Int8 => tunecfg::Dtype::Int8W8a16,
        }
    }
}

impl Mot {
    /// An `n` by `k` bfloat16 layer with no bias, on images of 1024 VAE tokens.
    pub fn new(n: u32, k: u32) -> Self {
        Self { n, k, bias: false, weights: Weights::Plain, dtype: Dtype::Bf16, vae_tokens: 1024, comment: None }
    }

    /// The batch size, in tokens, of so many images.
    pub fn tokens(&self, images: u32) -> u32 {
        images.saturating_mul(self.vae_tokens.saturating_add(2))
    }

    fn is_text(&self, row: u32) -> bool {
        let place = row % self.tokens(1);
        place == 0 || place == self.vae_tokens + 1
    }

    fn text_rows(&self, rows: u32) -> u32 {
        rows.div_ceil(self.tokens(1)) + rows / self.tokens(1)
    }

    fn segments(&self, rows: u32) -> Segments {
        Segments::Two(rows - self.text_rows(rows), self.text_rows(rows))
    }

    /// Of an activation and of a weight.
    fn bits(&self) -> [u32; 2] {
        [if self.weights == Weights::Fp8 { 8 } else { 16 }, if self.weights == Weights::Plain { 16 } else { 8 }]
    }

    fn gemm(&self, rows: u32) -> Gemm {
        let text = self.text_rows(rows);
        Gemm::new(rows - text, self.n, self.k, self.bits()[0], self.bits()[1]).extra_rows(text)
    }
}

fn default_tile(rows: u32) -> GemmTile {
    GemmTile::new(
        if rows <= 16 {
            16
        } else if rows <= 64 {
            32
        } else {
            64
        },
        64,
        32,
        8,
        4,
        2,
    )
}

impl Kernel for Mot {
    type Config = GemmTile;

    fn source(&self) -> Source {
        launch::SOURCE
    }

    fn space(&self, target: &Target) -> Space<GemmTile> {
        let axes = TileAxes {
            block_m: vec![16, 32, 64, 128, 256],
            block_n: vec![32, 64, 128, 256],
            block_k: vec![32, 64, 128, 256],
            group_m: vec![1, 4, 8, 16, 32],
            warps: vec![4, 8],
            stages: vec![2, 3, 4, 5, 6, 8],
        };
        let (shape, gpu, model, model_gpu) = (self.clone(), target.gpu.clone(), self.clone(), target.gpu.clone());
        Space::new(default_tile(u32::MAX))
            .tile_axes(axes, |tile| tile)
            .require(move |tile, rows| shape.gemm(rows).fits(tile, &gpu))
            .estimate(move |tile, rows| model.gemm(rows).estimate(tile, &model_gpu))
    }

    fn plan(&self, _: &Target, batch_size: u32, tile: &GemmTile) -> Plan {
        launch::plan(self, batch_size, tile)
    }

    fn work(&self, batch_size: u32) -> Work {
        Work::product(batch_size.into(), self.n, self.k, 2.0, self.bits()[0], self.bits()[1])
    }
}

impl Layout for Mot {
    fn file_name(&self) -> FileName {
        FileName::Mot { dtype: self.weights.tag() }
    }

    fn section(&self) -> Option<Section> {
        Some(self.comment.iter().fold(Section::new(self.k, self.n), Section::with_comment))
    }

    fn standard_batch_sizes(&self) -> Vec<u32> {
        STANDARD_IMAGES.map(|images| self.tokens(images)).into()
    }

    fn default_entry(&self, batch_size: u32) -> Entry {
        Entry::from_typed(&default_tile(batch_size)).expect("a tile is a JSON object")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_native_kernel_refuses_types_that_it_cannot_read_or_write() {
        let takes = |weights, dtype, bias| {
            let shape = Mot { weights, dtype, bias, ..Mot::new(512, 512) };
            Native::new(shape, &tiletune_space::GpuLimits::h100(), None).is_ok()
        };
        for weights in [Weights::Plain, Weights::Fp8, Weights::Int8] {
            assert!(takes(weights, Dtype::Bf16, true) && takes(weights, Dtype::F16, true));
            assert_eq!(takes(weights, Dtype::F32, false), weights == Weights::Fp8);
            assert!(!takes(weights, Dtype::F32, true));
            for dtype in [Dtype::Fp8, Dtype::I8, Dtype::U8, Dtype::I32, Dtype::I64, Dtype::U64] {
                assert!(!takes(weights, dtype, false), "{dtype:?}");
            }
        }
    }

    #[test]
    fn text_rows_are_counted_for_any_batch_size() {
        let shape = Mot { vae_tokens: 5, ..Mot::new(64, 64) };
        for rows in 1..40 {
            assert_eq!(shape.text_rows(rows) as usize, (0..rows).filter(|&row| shape.is_text(row)).count());
        }
        assert_eq!(Mot::new(64, 64).standard_batch_sizes(), [1026, 2052, 4104, 8208, 16416]);
    }
}
