//! W8A8 at four of DeepSeek-V3's shapes, and MoT at BAGEL's two.

use anyhow::Result;
use serde_json::json;
use tiletune::Engine;
use tiletune_tunecfg::{Layout, STANDARD_BATCH_SIZES};
use {tiletune_mot as mot, tiletune_w8a8_block as w8a8};

use crate::race::{Track, lead, print};

pub fn w8a8(track: &mut Track) -> Result<()> {
    let mut all = Vec::new();
    for [n, k] in [[4608, 7168], [7168, 2048], [4096, 512], [576, 7168]] {
        let native = track.side(
            w8a8::Native::new(w8a8::W8a8::new(Engine::Native, n, k), track.gpu(), None)?,
            Engine::Native,
            None,
        )?;
        let engine = track.side(w8a8::W8a8::new(Engine::Vllm, n, k), Engine::Vllm, Some("vllm-0.35.0"))?;
        let cells = track.race(&native, &engine, &STANDARD_BATCH_SIZES, |m| {
            Some(json!({"call": "scaled_mm", "m": m, "n": n, "k": k}))
        })?;
        print(&format!("W8A8 {n}x{k}"), ["vLLM", "cuBLAS"], &cells);
        all.extend(cells);
    }
    println!(
        "\nW8A8: {} times vLLM, {} times cuBLAS",
        lead(&all, |cell| Some(cell.engine_us)),
        lead(&all, |cell| cell.library_us)
    );
    Ok(())
}

pub fn mot(track: &mut Track) -> Result<()> {
    let mut all = Vec::new();
    for (n, bias) in [(4608, true), (3584, false)] {
        let mut shape = mot::Mot::new(n, 3584);
        shape.bias = bias;
        let native = track.side(mot::Native::new(shape.clone(), track.gpu(), None)?, Engine::Native, None)?;
        let engine = track.side(shape.clone(), Engine::VllmOmni, Some("vllm_omni-0.30.0"))?;
        let library = |m| Some(json!({"call": "mm", "m": m, "n": n, "k": shape.k}));
        let cells = track.race(&native, &engine, &shape.standard_batch_sizes(), library)?;
        print(&format!("MoT {n}x{}", shape.k), ["vllm-omni", "cuBLAS, no routing"], &cells);
        all.extend(cells);
    }
    println!(
        "\nMoT: {} times vllm-omni, {} times cuBLAS",
        lead(&all, |cell| Some(cell.engine_us)),
        lead(&all, |cell| cell.library_us)
    );
    Ok(())
}
