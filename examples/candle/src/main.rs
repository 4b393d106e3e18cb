//! Generates text from a Granite MoE model in candle, with tiletune's CPU layer as its experts.
//!
//! ```sh
//! hf download ibm-granite/granite-3.1-1b-a400m-instruct --local-dir granite
//! RUSTFLAGS=-Ctarget-cpu=native cargo run --release -- granite 'Why is the sky blue?'
//! ```
//!
//! candle needs that flag to use vectors. tiletune finds them when it runs. Set `RAYON_NUM_THREADS` too, or candle
//! counts the cores again at every f32 product.

mod experts;
mod model;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use clap::Parser;
use tiletune_cpu_moe::{Checkpoint, Quant};
use tokenizers::Tokenizer;

use crate::model::Model;

/// The lengths that llama-bench times by default.
const PREFILL: usize = 512;
const DECODE: usize = 128;

#[derive(Parser)]
struct Arguments {
    /// The model's folder.
    folder: PathBuf,
    /// What to ask. Without it, prefill and decode are timed.
    question: Option<String>,
    /// The experts' weights, such as int8 or int4. By default, 4-bit ones are kept and others become int8.
    #[arg(long)]
    quant: Option<Quant>,
    /// A GGUF file of the same model to take the experts from.
    #[arg(long)]
    experts: Option<PathBuf>,
    /// Holds attention and the head in Q4_K and Q6_K, and not in Q8_0.
    #[arg(long)]
    small_rest: bool,
    /// The most tokens in the answer.
    #[arg(long, default_value_t = 200)]
    tokens: usize,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let checkpoint = Checkpoint::open(arguments.experts.as_ref().unwrap_or(&arguments.folder))?;
    let mut model = Model::load(&arguments.folder, &checkpoint, arguments.quant, arguments.small_rest)
        .with_context(|| format!("cannot load {}", arguments.folder.display()))?;
    let Some(question) = arguments.question else { return time(&mut model) };

    let tokenizer = Tokenizer::from_file(arguments.folder.join("tokenizer.json")).map_err(Error::msg)?;
    let turn = |role: &str| format!("<|start_of_role|>{role}<|end_of_role|>");
    let prompt = format!("{}{question}<|end_of_text|>\n{}", turn("user"), turn("assistant"));
    let mut token = model.next(tokenizer.encode(prompt, false).map_err(Error::msg)?.get_ids())?;
    let mut answer = Vec::new();
    while token != model.config.eos_token_id && answer.len() < arguments.tokens {
        answer.push(token);
        token = model.next(&[token])?;
    }
    println!("{}", tokenizer.decode(&answer, true).map_err(Error::msg)?);
    Ok(())
}

/// Prints the best of three rounds, each from an empty context.
fn time(model: &mut Model) -> Result<()> {
    // Varied tokens, so that every expert gets some.
    let tokens: Vec<u32> = (1..=PREFILL as u32).map(|at| at * 7919 % 40000).collect();
    for (name, tokens, step) in [("prefill", &tokens[..], PREFILL), ("decode", &tokens[..DECODE], 1)] {
        let mut best = (Duration::MAX, Duration::ZERO);
        for _ in 0..3 {
            model.forget();
            let start = Instant::now();
            tokens.chunks(step).try_for_each(|tokens| model.next(tokens).map(drop))?;
            best = best.min((start.elapsed(), model.in_experts));
        }
        let (rate, share) = (tokens.len() as f64 / best.0.as_secs_f64(), 100.0 * best.1.div_duration_f64(best.0));
        println!("{name}: {rate:.1} tokens/s, {share:.0}% of the time in the experts");
    }
    Ok(())
}
