//! vllm-omni's Mixture-of-Transformers product.
//!
//! `C[M, N] = A[M, K] x W^T + bias`, where each row takes either the text weights or the VAE weights. An image is one
//! text token, its VAE tokens, and one more text token. The weights are stored `[N, K]`, as the engine has them.

mod launch;

use tiletune_gpu_bench::{Dtype, Kernel, Plan, Source, Target, Work};
use tiletune_space::{Gemm, GemmTile, Space, TileAxes};
use tiletune_tunecfg::{self as tunecfg, Entry, FileName, Layout, Section};

/// The image counts that a table covers.
const STANDARD_IMAGES: [u32; 5] = [1, 2, 4, 8, 16];

/// One layer's shape.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Mot {
    /// The output width.
    pub n: u32,
    /// The input width.
    pub k: u32,
    /// Whether the layer has a bias.
    pub bias: bool,
    /// FP8 activations with a scale for each token and FP8 weights with one in all, in place of 16-bit ones.
    pub fp8: bool,
    /// The 16-bit type of the model.
    pub dtype: Dtype,
    /// The VAE tokens of one image.
    pub vae_tokens: u32,
    /// A note for the config file on where the shape comes from.
    pub comment: Option<String>,
}

impl Mot {
    /// An `n` by `k` bfloat16 layer with no bias, on images of 1024 VAE tokens.
    pub fn new(n: u32, k: u32) -> Self {
        Self { n, k, bias: false, fp8: false, dtype: Dtype::Bf16, vae_tokens: 1024, comment: None }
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

    fn bits(&self) -> u32 {
        if self.fp8 { 8 } else { 16 }
    }

    fn gemm(&self, rows: u32) -> Gemm {
        let text = self.text_rows(rows);
        Gemm::new(rows - text, self.n, self.k, self.bits(), self.bits()).extra_rows(text)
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
        Work::product(batch_size.into(), self.n, self.k, 2.0, self.bits(), self.bits())
    }
}

impl Layout for Mot {
    fn file_name(&self) -> FileName {
        FileName::Mot { dtype: if self.fp8 { tunecfg::Dtype::Fp8W8a8 } else { tunecfg::Dtype::W16a16 } }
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
    fn text_rows_are_counted_for_any_batch_size() {
        let shape = Mot { vae_tokens: 5, ..Mot::new(64, 64) };
        for rows in 1..40 {
            assert_eq!(shape.text_rows(rows) as usize, (0..rows).filter(|&row| shape.is_text(row)).count());
        }
        assert_eq!(Mot::new(64, 64).standard_batch_sizes(), [1026, 2052, 4104, 8208, 16416]);
    }
}
