//! What won for a server, and how it fared.

use tiletune::{Advice, GpuTime, Latency, Load, Proof, Race, Report, Task};

use super::{BAD, GOOD, HEADING, count, list, paint, ratio, table};

pub const LOAD_HEADER: [&str; 8] = [
    "load",
    "untouched tokens/s",
    "tuned tokens/s",
    "ratio",
    "spread",
    "first token, ms",
    "between tokens, ms",
    "verdict",
];

pub fn race(Race { family, outcome, flag, .. }: &Race) -> String {
    format!("{family}: {outcome}{}", flag.as_ref().map_or(String::new(), |flag| format!(", with {flag}")))
}

pub fn advice(Advice { variables, flags, kernels, files, to_install, notes, .. }: &Advice) -> String {
    let mut text: String = notes.iter().map(|note| format!("note: {note}\n")).collect();
    let native = (!kernels.is_empty()).then(|| count(kernels.len(), "native kernel"));
    let gifts: Vec<_> =
        native.into_iter().chain((!files.is_empty()).then(|| count(files.len(), "tuned file"))).collect();
    if gifts.is_empty() {
        let nothing = "nothing won for this server, so `tiletune run` leaves it untouched\n";
        return text + if to_install.is_empty() { nothing } else { "" };
    }
    text += &format!("{}\n", paint(HEADING, &format!("`tiletune run` gives this server {}", gifts.join(" and "))));
    text.extend(kernels.iter().map(|kernel| format!("  {kernel}\n")));
    for (variable, folder) in variables {
        text += &format!("  {variable}={}\n", shlex::try_quote(&folder.to_string_lossy()).unwrap_or_default());
    }
    text.extend((!flags.is_empty()).then(|| format!("  {}\n", list(flags, " "))));
    text
}

/// The end of tuning for a server.
pub fn conclusion(report: &Report, won: &Advice) -> String {
    let is_bare = won.kernels.is_empty() && won.files.is_empty() && won.to_install.is_empty();
    let is_settled = report.failures().next().is_none() && is_bare;
    // Where a kernel went untimed, a file might still win.
    let raced =
        |task: &Task| task.read_by_default != Some(false) || report.races.iter().any(|race| race.family == task.family);
    let best = is_settled && report.plan.tasks.iter().all(raced);
    let best =
        best.then(|| format!("{}\n", paint(GOOD, "Your server is already at its best, as far as tuned files go.")));
    format!("\n{}{}", advice(won), best.unwrap_or_default())
}

fn percent(part: f64) -> String {
    format!("{:.1}%", 100.0 * part)
}

pub fn load_row(load: &Load) -> [String; 8] {
    let latency = |Latency { before, after, spread, .. }| {
        let decimals = if before < 100.0 { 2 } else { 0 };
        format!("{before:.decimals$} to {after:.decimals$} ±{}", percent(spread))
    };
    let [before, after] = [load.before, load.after].map(|rate| format!("{rate:.0}"));
    let (first, between) = (latency(load.first_token_ms), load.between_tokens_ms.map_or("-".into(), latency));
    [
        load.name.clone(),
        before,
        after,
        ratio(Some(load.ratio)),
        percent(load.spread),
        first,
        between,
        load.verdict.to_string(),
    ]
}

/// Each kind of kernel with its milliseconds on both sides, the longest first, and then their sums.
pub fn kinds(GpuTime { before, after, .. }: &GpuTime) -> Vec<(&str, [f64; 2])> {
    let names = before.keys().chain(after.keys().filter(|name| !before.contains_key(*name)));
    let mut kinds: Vec<_> =
        names.map(|name| (name.as_str(), [before, after].map(|side| side.get(name).copied().unwrap_or(0.0)))).collect();
    kinds.sort_by(|a, b| b.1[0].total_cmp(&a.1[0]));
    kinds.push(("all kernels", [before, after].map(|side| side.values().sum())));
    kinds
}

pub fn agreement(proof: &Proof) -> Option<String> {
    let tiletune::Agreement { prefill, decode, limit, tokens, .. } = proof.log_probabilities?;
    Some(format!(
        "log-probabilities of {tokens} tokens differ by {prefill:.4} in prefill and {decode:.4} in decode; the limit is {limit:.4}"
    ))
}

/// The notes, and a failed server's last lines.
pub fn remarks(Proof { notes, log, .. }: &Proof) -> String {
    let log = log.iter().map(|line| format!("  | {line}\n"));
    notes.iter().map(|note| format!("note: {note}\n")).chain(log).collect()
}

pub fn proof(proof: &Proof) -> String {
    let mut text = format!("{}\n", paint(HEADING, &proof.server));
    text.extend(proof.applied.first().map(|_| format!("  tuned side: {}\n", list(&proof.applied, " "))));
    for file in &proof.files {
        text += &format!("  {}: {}\n", if file.loaded { "loaded" } else { "not seen loaded" }, file.file.display());
    }
    if !proof.loads.is_empty() {
        text += &table(&LOAD_HEADER, proof.loads.iter().map(|load| load_row(load).into()).collect(), 1);
    }
    for time in &proof.gpu_time {
        let row =
            |(name, sides): (&str, [f64; 2])| [&sides.map(|ms| format!("{ms:.1}"))[..], &[name.to_owned()]].concat();
        let rows = table(&["untouched", "tuned", "kernels"], kinds(time).into_iter().map(row).collect(), 1);
        text += &format!("\nGPU time in {}, ms\n{rows}", time.name);
    }
    text.extend(agreement(proof).map(|line| format!("\n{line}\n")));
    let verdict = paint(if proof.verdict.passes() { GOOD } else { BAD }, &format!("{}:", proof.verdict));
    text + &format!("{verdict} {}\n", proof.reason)
}
