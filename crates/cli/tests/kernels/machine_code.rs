//! What ptxas gets slow or wrong without a word, read from the machine code.

use std::process::Command;

use tiletune::Engine;
use tiletune_fused_moe::{Layer, Scaling, Weights};
use tiletune_launch::{Kernel, Target};
use tiletune_space::{Cluster, GpuLimits, NativeTile};

use crate::launching::Toolchain;

/// On an H100, a zero from `CS2R` had not landed after 5 cycles, and had after 8.
const ZERO_CYCLES: u64 = 8;

/// Each instruction of `nvdisasm -hex`, with the cycles until the next.
fn instructions(listing: &str) -> Vec<(&str, u64)> {
    let lines: Vec<_> = listing.lines().collect();
    let read = |&[first, second]: &[&'_ str; 2]| {
        let high = u64::from_str_radix(second.trim().strip_prefix("/* 0x")?.get(..16)?, 16).ok()?;
        Some((first.find("*/")? + 2..first.find(';')?, high >> 41 & 15))
    };
    lines.array_windows().filter_map(|pair| read(pair).map(|(text, stall)| (pair[0][text].trim(), stall))).collect()
}

/// The instructions that read such a zero too soon. ptxas counts from a later write, which may be predicated off.
fn early_readers<'a>(code: &[(&'a str, u64)]) -> Vec<&'a str> {
    let first_reader = |at: usize| {
        let low: u32 = code[at].0.strip_prefix("CS2R R")?.strip_suffix(", SRZ")?.parse().ok()?;
        let names = [low, low + 1].map(|number| format!("R{number}"));
        let has =
            |operands: &str| operands.split(|c: char| !c.is_alphanumeric()).any(|word| names.contains(&word.into()));
        let mut cycles = 0;
        code[at..].array_windows().find_map(|&[(_, stall), (text, _)]| {
            cycles += stall;
            (cycles < ZERO_CYCLES && has(text.split_once(',')?.1)).then_some(text)
        })
    };
    (0..code.len()).filter_map(first_reader).collect()
}

/// A descriptor takes an even register and the next. A copy with a cache hint can get an odd one, and is then illegal.
fn has_odd_descriptor(instruction: &str) -> bool {
    let register = instruction.split_once(" desc[UR").and_then(|(_, rest)| rest.split_once(']'));
    register.is_some_and(|(number, _)| number.ends_with(['1', '3', '5', '7', '9']))
}

#[test]
fn a_descriptor_in_an_odd_register_is_found() {
    assert!(has_odd_descriptor("@P2 LDGSTS.E.BYPASS.LTC256B.128 [R31+UR0], desc[UR1][R2.64]"));
    assert!(!has_odd_descriptor("@P3 LDGSTS.E.BYPASS.LTC256B.128 [R21], desc[UR14][R2.64]"));
}

#[test]
fn a_zero_that_is_read_too_soon_is_found() {
    let line =
        |text: &str, stall: u64| format!("/*0010*/ {text} ; /* 0x0000000000000000 */\n /* {:#018x} */\n", stall << 41);
    let test = "ISETP.EQ.U32.AND P3, PT, R24, RZ, PT";
    for (stall, found) in [(3, &[test][..]), (6, &[])] {
        let listing = line("CS2R R24, SRZ", 2) + &line("@P3 IMAD.WIDE R24, R35, 0x200, R30", stall) + &line(test, 1);
        assert_eq!(early_readers(&instructions(&listing)), found);
    }
}

fn check(toolchain: &Toolchain, kernel: &impl Kernel<Config = NativeTile>, size: u32, tile: NativeTile) {
    let (gpu, file) = (GpuLimits::h100(), tempfile::NamedTempFile::new().unwrap());
    let plan = kernel.plan(&Target::new(gpu.clone()), size, &tile);
    let build = plan.calls[0].build.as_ref().unwrap();
    std::fs::write(&file, toolchain.source(kernel.source(), &gpu).binaries(&[build]).unwrap().remove(0).1).unwrap();
    let nvdisasm = toolchain.nvrtc.file.ancestors().nth(4).unwrap().join("triton/backends/nvidia/bin/nvdisasm");
    let listing =
        String::from_utf8(Command::new(nvdisasm).arg("-hex").arg(file.path()).output().unwrap().stdout).unwrap();

    // One branch that might diverge puts every descriptor in ordinary registers.
    let [products, waits, diverging] =
        ["GMMA.", "WARPGROUP.DEPBAR", "BRA.DIV"].map(|word| listing.matches(word).count());
    assert!(waits < products && diverging == 0, "{products} products, {waits} waits, {diverging} in {build:?}");
    // Bytes that are announced with no arrival, which the arrival after a `cp.async` can overtake.
    assert!(!listing.contains(".A0TR"), "in {build:?}");
    let code = instructions(&listing);
    assert!(code.len() > 500);
    assert!(!code.iter().any(|(text, _)| has_odd_descriptor(text)), "in {build:?}");
    assert_eq!(early_readers(&code), [""; 0], "in {build:?}");
}

#[test]
#[ignore = "needs NVRTC and Triton's nvdisasm"]
fn products_run_together_from_uniform_registers_and_no_zero_is_read_too_soon() {
    let (cache, gpu) = (tempfile::tempdir().unwrap(), &GpuLimits::h100());
    let toolchain = &Toolchain::new(cache.path());
    let tile = |block_m, block_n, swap, cluster| {
        let mut tile = NativeTile::new(block_m, block_n);
        (tile.swap, tile.cluster) = (swap, cluster);
        tile
    };
    let w8a8 = tiletune_w8a8_block::W8a8::new(Engine::Native, 1024, 2048);
    let w8a8 = tiletune_w8a8_block::Native::new(w8a8, gpu, None).unwrap();
    check(toolchain, &w8a8, 256, tile(256, 128, false, Cluster::Alone));
    check(toolchain, &w8a8, 256, tile(128, 256, false, Cluster::SharedWeights));
    check(toolchain, &w8a8, 256, tile(128, 192, false, Cluster::SharedWeights));
    check(toolchain, &w8a8, 8, tile(8, 64, true, Cluster::SplitK(2)));
    check(toolchain, &w8a8.gated().unwrap(), 256, tile(128, 256, false, Cluster::Alone));
    let mot = tiletune_mot::Native::new(tiletune_mot::Mot::new(512, 2048), gpu, None).unwrap();
    check(toolchain, &mot, 1026, tile(128, 256, false, Cluster::Alone));
    check(toolchain, &mot, 1026, tile(256, 144, false, Cluster::SharedWeights));
    let int4 = |group| Weights::Grouped { bits: 4, group, zero_points: false };
    for (weights, block_m) in
        [(Weights::Mxfp4, 128), (int4(32), 128), (int4(128), 96), (Weights::Fp8(Scaling::Channel), 96)]
    {
        let mut layer = Layer::new(128, 8, 2048, 768);
        layer.weights = weights;
        let up = tiletune_fused_moe::Native::new(layer, gpu, None, 0).unwrap();
        check(toolchain, &up, 256, tile(block_m, 256, true, Cluster::Alone));
    }
}
