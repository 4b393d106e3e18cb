//! Shrink and expand for every adapted layer of two models, on a long prefill at each chunk size and on decode steps.
//!
//! SGLang's tables have one entry for a chunk size, whatever the batch. Here it gets two: one tuned on the prefill, and
//! one on a decode step.

use anyhow::{Context, Result};
use tiletune::{ConfigFile, Engine};
use tiletune_gpu_bench::{Kernel, Plan, Source, Target, Work};
use tiletune_lora_csgmv::{Config, Lora, LoraKernel, NativeExpand, NativeShrink};
use tiletune_space::Space;
use tiletune_tunecfg::Layout;

use crate::race::{Cell, Side, Track, lead};

const PREFILL: u32 = 30720;
const CHUNK_SIZES: [u32; 4] = [16, 32, 64, 128];
/// A server with its default cap cuts all of these into chunks of 16.
const DECODE: [u32; 4] = [1, 8, 32, 64];

/// Each with the pool's rank, the hidden size, the widths of Q, K and V, and the MLP's.
const MODELS: [(&str, u32, u32, [u32; 3], u32); 2] =
    [("Qwen3-0.6B", 64, 1024, [2048, 1024, 1024], 3072), ("Llama-3.1-8B", 16, 4096, [4096, 1024, 1024], 14336)];

/// SGLang's kernel at one chunk size, with tokens for its batch size.
struct AtChunk(Lora, u32);

impl AtChunk {
    fn of(&self, tokens: u32) -> Lora {
        let mut layer = self.0.clone();
        layer.total_tokens = Some(tokens);
        layer
    }
}

impl Kernel for AtChunk {
    type Config = Config;

    fn source(&self) -> Source {
        self.0.source()
    }

    fn space(&self, target: &Target) -> Space<Config> {
        self.0.space(target)
    }

    fn plan(&self, target: &Target, tokens: u32, config: &Config) -> Plan {
        self.of(tokens).plan(target, self.1, config)
    }

    fn work(&self, tokens: u32) -> Work {
        self.of(tokens).work(self.1)
    }
}

fn race(track: &mut Track, layer: &Lora, chunk_size: u32, tuned_on: &str, tokens: &[u32]) -> Result<Vec<Cell>> {
    let (gpu, folder) = (track.gpu().clone(), track.options.sglang_lora_tables.join(tuned_on));
    let untuned = || format!("{} has no entry for {layer:?} at {chunk_size}", folder.display());
    let file =
        ConfigFile::read(layer.file_name().find_in(Engine::Sglang, &gpu.name, None, &folder)?.with_context(untuned)?)?;
    let config = file.table(None).and_then(|table| table.get(chunk_size)).with_context(untuned)?.to_typed()?;
    let (kernel, table) = (AtChunk(layer.clone(), chunk_size), [(chunk_size, config)].into_iter().collect());
    let engine = Side { kernel, release: Some("sglang-1.0.1"), table };
    match layer.kernel {
        LoraKernel::Shrink => {
            let native = track.side(NativeShrink::new(layer.clone(), chunk_size, &gpu, None)?, Engine::Native, None)?;
            track.race(&native, &engine, tokens, |_| None)
        }
        LoraKernel::Expand => {
            let native = track.side(NativeExpand::new(layer.clone(), chunk_size, &gpu)?, Engine::Native, None)?;
            track.race(&native, &engine, tokens, |_| None)
        }
    }
}

fn show(cell @ Cell { native_us, engine_us, .. }: &Cell) -> String {
    format!("{native_us:.1} / {engine_us:.1}, {:.0}%", 100.0 * cell.floor_us() / native_us)
}

pub fn lora(track: &mut Track) -> Result<()> {
    for (model, rank, hidden, qkv, mlp) in MODELS {
        println!(
            "\n### LoRA, {model} at rank {rank}\n\nNative us / SGLang us, and the native kernel's share of the floor.\n"
        );
        let heads = CHUNK_SIZES
            .map(|size| format!("{PREFILL} in {size}s"))
            .into_iter()
            .chain(DECODE.map(|tokens| tokens.to_string()));
        println!(
            "| Tokens | {} |\n{}|",
            heads.collect::<Vec<_>>().join(" | "),
            "|---".repeat(1 + CHUNK_SIZES.len() + DECODE.len())
        );
        let layers = [
            ("qkv", hidden, qkv.to_vec()),
            ("o", qkv[0], vec![hidden]),
            ("gate_up", hidden, vec![mlp; 2]),
            ("down", mlp, vec![hidden]),
        ];
        let mut all = Vec::new();
        for kernel in [LoraKernel::Shrink, LoraKernel::Expand] {
            // The expand of `down` is that of `o`.
            for (name, input, slices) in &layers[..if kernel == LoraKernel::Shrink { 4 } else { 3 }] {
                let (layer, mut cells) = (Lora::new(kernel, *input, slices.clone(), rank), Vec::new());
                for chunk_size in CHUNK_SIZES {
                    cells.extend(race(track, &layer, chunk_size, "prefill", &[PREFILL])?);
                }
                cells.extend(race(track, &layer, CHUNK_SIZES[0], "decode", &DECODE)?);
                let shown: Vec<_> = cells.iter().map(show).collect();
                println!("| {kernel} {name} | {} |", shown.join(" | "));
                all.extend(cells.into_iter().map(|cell| (kernel, cell)));
            }
        }
        for (title, prefill) in [("the prefill", true), ("decode steps", false)] {
            let [shrink, expand, both] = [Some(LoraKernel::Shrink), Some(LoraKernel::Expand), None].map(|wanted| {
                let own = all.iter().filter(|(kernel, cell)| {
                    wanted.is_none_or(|wanted| wanted == *kernel) && (cell.batch_size == PREFILL) == prefill
                });
                lead(own.map(|(_, cell)| cell), |cell| Some(cell.engine_us))
            });
            println!("\nOn {title}: {both} times SGLang; shrink {shrink}, expand {expand}");
        }
    }
    Ok(())
}
