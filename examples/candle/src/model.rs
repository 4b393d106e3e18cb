//! Granite MoE in candle, for one sequence.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::ops::softmax_last_dim;
use candle_nn::{Linear, RmsNorm};
use serde::Deserialize;
use tiletune_cpu_moe::{Checkpoint, Options, Quant};

use crate::experts::{self, Experts};

#[derive(Deserialize)]
pub struct Config {
    hidden_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    rms_norm_eps: f64,
    rope_theta: f32,
    attention_multiplier: f64,
    embedding_multiplier: f64,
    residual_multiplier: f64,
    pub eos_token_id: u32,
}

struct Block {
    norms: [RmsNorm; 2],
    /// Queries, keys and values.
    inputs: QMatMul,
    output: QMatMul,
    cache: KvCache,
    experts: Experts,
}

pub struct Model {
    pub config: Config,
    /// The time in routers and experts since the context was empty.
    pub in_experts: Duration,
    embedding: Tensor,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: QMatMul,
}

impl Model {
    /// The experts come from `experts`, and all else from `folder`. With a 4-bit `rest`, attention is Q4_K and the
    /// head Q6_K, as in llama.cpp's Q4_K mixes; otherwise both are Q8_0.
    pub fn load(folder: &Path, experts: &Checkpoint, quant: Option<Quant>, small_rest: bool) -> Result<Self> {
        let config: Config = serde_json::from_slice(&std::fs::read(folder.join("config.json"))?)?;
        let tensors: HashMap<_, _> = candle_core::safetensors::load(folder.join("model.safetensors"), &Device::Cpu)?;
        let weight = |name: &str| -> Result<Tensor> {
            let found = tensors.get(&format!("model.{name}.weight"));
            Ok(found.with_context(|| format!("the model has no {name}"))?.to_dtype(DType::F32)?)
        };
        let norm = |name: &str| Ok::<_, anyhow::Error>(RmsNorm::new(weight(name)?, config.rms_norm_eps));
        let product = |matrix: &Tensor, small: GgmlDType| {
            QMatMul::from_qtensor(QTensor::quantize(matrix, if small_rest { small } else { GgmlDType::Q8_0 })?)
        };

        let (pool, mut blocks) = (experts::pool()?, Vec::new());
        for number in experts.layers() {
            let attention = |part: &str| weight(&format!("layers.{number}.self_attn.{part}_proj"));
            let router = Linear::new(weight(&format!("layers.{number}.block_sparse_moe.router.layer"))?, None);
            let layer = experts::lend(|| experts.load(number, quant, &pool, &Options::default()))?;
            blocks.push(Block {
                norms: [
                    norm(&format!("layers.{number}.input_layernorm"))?,
                    norm(&format!("layers.{number}.post_attention_layernorm"))?,
                ],
                inputs: product(
                    &Tensor::cat(&[attention("q")?, attention("k")?, attention("v")?], 0)?,
                    GgmlDType::Q4K,
                )?,
                output: product(&attention("o")?, GgmlDType::Q4K)?,
                cache: KvCache::new(1, 1024),
                experts: Experts { router, layer },
            });
        }
        let embedding = weight("embed_tokens")?;
        let head = product(&embedding, GgmlDType::Q6K)?;
        Ok(Self { head, norm: norm("norm")?, embedding, blocks, config, in_experts: Duration::ZERO })
    }

    pub fn forget(&mut self) {
        self.blocks.iter_mut().for_each(|block| block.cache.reset());
        self.in_experts = Duration::ZERO;
    }

    /// Takes more tokens, and gives the likeliest next one.
    pub fn next(&mut self, tokens: &[u32]) -> Result<u32> {
        let Config { num_attention_heads: heads, num_key_value_heads: groups, .. } = self.config;
        let (count, size) = (tokens.len(), self.config.hidden_size / heads);
        let start = self.blocks.first().map_or(0, |block| block.cache.current_seq_len());
        let table = |rows: usize, columns: usize, entry: &dyn Fn(usize, usize) -> f32| {
            Tensor::from_iter((0..rows * columns).map(|at| entry(at / columns, at % columns)), &Device::Cpu)?
                .reshape((rows, columns))
        };
        let rate = |pair: usize| self.config.rope_theta.powf(-2.0 * pair as f32 / size as f32);
        let angles = table(count, size / 2, &|row, pair| (start + row) as f32 * rate(pair))?;
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        // The query heads of a group are the rows of one product with its keys.
        let rows = heads / groups * count;
        let mask =
            table(rows, start + count, &|row, at| if at > start + row % count { f32::NEG_INFINITY } else { 0.0 })?;

        let ids = Tensor::new(tokens, &Device::Cpu)?;
        let mut state = (self.embedding.index_select(&ids, 0)? * self.config.embedding_multiplier)?;
        for block in &mut self.blocks {
            let all = block.inputs.forward(&block.norms[0].forward(&state)?)?;
            let all = all.reshape((count, heads + 2 * groups, size))?.transpose(0, 1)?.contiguous()?;
            let turned = candle_nn::rotary_emb::rope(&all.narrow(0, 0, heads + groups)?.unsqueeze(0)?, &cos, &sin)?
                .squeeze(0)?;
            let queries =
                (turned.narrow(0, 0, heads)? * self.config.attention_multiplier)?.reshape((groups, rows, size))?;
            let (keys, values) =
                block.cache.append(&turned.narrow(0, heads, groups)?, &all.narrow(0, heads + groups, groups)?)?;
            let shares = softmax_last_dim(&queries.matmul(&keys.t()?)?.broadcast_add(&mask)?)?;
            let mixed =
                shares.matmul(&values)?.reshape((heads, count, size))?.transpose(0, 1)?.reshape(state.shape())?;
            state = (&state + (block.output.forward(&mixed)? * self.config.residual_multiplier)?)?;
            let (input, entered) = (block.norms[1].forward(&state)?, Instant::now());
            let output = block.experts.forward(&input)?;
            self.in_experts += entered.elapsed();
            state = (&state + (output * self.config.residual_multiplier)?)?;
        }
        let logits = self.head.forward(&self.norm.forward(&state.narrow(0, count - 1, 1)?)?)?;
        Ok(logits.squeeze(0)?.argmax(0)?.to_scalar()?)
    }
}
