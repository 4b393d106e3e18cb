//! Our layer against the best other library in each cell.

use anyhow::{Context, Result};
use clap::Args;
use tiletune_cpu_moe::{Quant, Task};
use tiletune_tune::Effort;

use crate::cells::{Cells, Model};
use crate::drivers::{Drivers, Library, Limits, Peer, Reading, peers_of};
use crate::{digits, print_header, time};

/// After the first round, a peer is timed again only in cells where it is within this factor of the best peer.
const CONTENTION: f64 = 1.4;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    drivers: Drivers,
    #[command(flatten)]
    cells: Cells,
    /// How many times our layer and the peers take turns. Each keeps its best median.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

/// Everyone's best readings in one cell.
struct Cell {
    label: String,
    tokens: u32,
    floor_ms: f64,
    ours: Option<Reading>,
    peers: Vec<(&'static Peer, Option<Reading>)>,
    kt_alone: Option<Reading>,
}

impl Cell {
    fn best_peer(&self) -> Option<(&'static Peer, Reading)> {
        let timed = self.peers.iter().filter_map(|&(peer, reading)| Some((peer, reading?)));
        timed.min_by(|a, b| a.1.ms.total_cmp(&b.1.ms))
    }

    fn contends(&self, peer: usize) -> bool {
        let best = self.best_peer();
        self.peers[peer].1.zip(best).is_none_or(|(own, (_, best))| own.ms < CONTENTION * best.ms)
    }
}

fn keep_best(best: &mut Option<Reading>, reading: Reading) {
    *best = Some(best.filter(|best| best.ms < reading.ms).unwrap_or(reading));
}

/// The time to read the distinct weights, without their scales, or to do the multiplies: whichever is longer.
fn floor_ms(task: &Task, tokens: u32, limits: &Limits) -> f64 {
    let shape = task.shape;
    let (experts, top_k, tokens) = (shape.experts() as f64, shape.top_k() as f64, f64::from(tokens));
    let weights = 3.0 * (shape.hidden() * shape.intermediate()) as f64;
    let used = experts * (1.0 - (1.0 - top_k / experts).powf(tokens));
    let bytes = used * weights * if task.quant == Quant::Int8 { 1.0 } else { 0.5 };
    (bytes / limits.gb_per_s).max(2.0 * weights * top_k * tokens / limits.gop_per_s) / 1e6
}

pub fn run(arguments: &Arguments) -> Result<()> {
    eprintln!("measuring the machine's limits");
    let limits = arguments.drivers.limits(arguments.cells.threads)?;
    let mut cells = Vec::new();
    for &model in &arguments.cells.model {
        for &quant in &arguments.cells.quant {
            cells.extend(compete(arguments, model, quant, &limits)?);
        }
    }
    let Limits { gb_per_s, gop_per_s } = limits;
    println!("{}. The floor is set by {gb_per_s:.1} GB/s and {gop_per_s:.0} GOP/s.\n", arguments.cells.describe());
    report(&cells, arguments.cells.threads)
}

fn compete(arguments: &Arguments, model: Model, quant: Quant, limits: &Limits) -> Result<Vec<Cell>> {
    let (drivers, threads) = (&arguments.drivers, arguments.cells.threads);
    let subject = arguments.cells.subject(model, quant)?;
    let mut bench = subject.task.bench(arguments.cells.max_tokens())?;
    let new_cell = |&tokens: &u32| Cell {
        label: format!("{} | {quant} | {tokens}", model.title()),
        tokens,
        floor_ms: floor_ms(&subject.task, tokens, limits),
        ours: None,
        peers: peers_of(quant).iter().map(|peer| (peer, None)).collect(),
        kt_alone: None,
    };
    let mut cells: Vec<Cell> = arguments.cells.qlen.iter().map(new_cell).collect();

    for round in 1..=arguments.rounds {
        eprintln!("{} {quant}, round {round} of {}", model.title(), arguments.rounds);
        for cell in &mut cells {
            let timing = time(&mut bench, subject.config(cell.tokens), cell.tokens, Effort::Final)?;
            keep_best(&mut cell.ours, Reading { ms: timing.median_us / 1e3, error: timing.error });
        }
        for (index, peer) in peers_of(quant).iter().enumerate() {
            let open: Vec<_> = cells.iter_mut().filter(|cell| cell.contends(index)).collect();
            let qlens: Vec<_> = open.iter().map(|cell| cell.tokens).collect();
            if !qlens.is_empty() {
                for (cell, reading) in open.into_iter().zip(drivers.time(peer, model, &qlens, threads)?) {
                    keep_best(&mut cell.peers[index].1, reading);
                }
            }
        }
    }

    // kt-kernel's caller spins on a core of its own, so on few cores its one-thread time is the fairer guide.
    for peer in peers_of(quant).iter().filter(|peer| peer.library == Library::Kt) {
        eprintln!("{} {quant}, {} on one thread", model.title(), peer.name);
        for (cell, reading) in cells.iter_mut().zip(drivers.time(peer, model, &arguments.cells.qlen, 1)?) {
            keep_best(&mut cell.kt_alone, reading);
        }
    }
    Ok(cells)
}

fn report(cells: &[Cell], threads: usize) -> Result<()> {
    let kt = format!("kt, 1 thread / {threads} (ms)");
    let columns = ["Ours (ms)", "Best peer", "Its time (ms)", "Ratio", "Share of floor", "Our error", "Its error", &kt];
    print_header(&[&["Model", "Weights", "Tokens"], &columns[..]].concat());
    let mut ratios = Vec::new();
    for cell in cells {
        let ((ours, kt_alone), (peer, best)) =
            cell.ours.zip(cell.kt_alone).zip(cell.best_peer()).context("a cell was not timed")?;
        let (ratio, share) = (best.ms / ours.ms, 100.0 * cell.floor_ms / ours.ms);
        let [our_ms, peer_ms, kt_ms] = [ours.ms, best.ms, kt_alone.ms / threads as f64].map(digits);
        println!(
            "| {} | {our_ms} | {} | {peer_ms} | {ratio:.2} | {share:.0}% | {:.3} | {:.3} | {kt_ms} |",
            cell.label, peer.name, ours.error, best.error
        );
        ratios.push(ratio);
    }
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    let least = ratios.iter().copied().fold(f64::INFINITY, f64::min);
    println!("\nThe geometric mean of the ratios is {mean:.2}, and the least is {least:.2}.\n");

    print_header(&["Model", "Weights", "Tokens", "Every peer (ms)"]);
    for cell in cells {
        let timed =
            cell.peers.iter().filter_map(|&(peer, reading)| Some(format!("{} {}", peer.name, digits(reading?.ms))));
        println!("| {} | {} |", cell.label, timed.collect::<Vec<_>>().join(", "));
    }
    Ok(())
}
