//! The loads, and what their rounds say.

use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use tiletune_tune::Timing;

use crate::client::Client;
use crate::{Latency, Load, ProveOptions, Verdict};

/// Two starts of one server differ by up to this much, which no number of rounds shows.
const LEAST_MARGIN: f64 = 0.02;
/// Of a burst's requests, only this many are streamed to time their tokens. Hundreds of streams would keep the server's
/// HTTP process busier than its GPU, and hide any change in the kernels.
const STREAMED: u32 = 8;
/// Ids that every vocabulary has, and none keeps for its special tokens.
const TOKEN_IDS: std::ops::Range<u32> = 1000..20000;

/// Requests that are sent all at once.
#[derive(Clone, Debug)]
pub struct Burst {
    pub name: String,
    pub requests: u32,
    pub prompt_tokens: u32,
    pub new_tokens: u32,
}

/// One round of a load on one side.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub tokens_per_s: f64,
    pub first_token_ms: f64,
    pub between_tokens_ms: f64,
}

/// A server that is up.
pub struct Served {
    pub client: Client,
    /// The model, or each of its adapters, which requests take in turn.
    pub names: Vec<String>,
    /// The most tokens in a request, less a few that the engines keep back.
    pub context: u32,
}

pub fn bursts(options: &ProveOptions, context: u32) -> Vec<Burst> {
    let prompt_tokens = options.context_tokens.min(context / 2);
    let new_tokens = options.new_tokens.min(context - prompt_tokens);
    let decode = |&requests| Burst { name: format!("decode {requests}"), requests, prompt_tokens, new_tokens };
    let (requests, prompt_tokens) = (options.prefill_requests, options.prompt_tokens.min(context - 1));
    let prefill = (requests > 0).then(|| Burst { name: "prefill".into(), requests, prompt_tokens, new_tokens: 1 });
    options.requests.iter().map(decode).chain(prefill).collect()
}

/// Runs `each` for every request of a burst, with its number, its model and its prompt, on threads that start together. Both sides get the same prompts from the
/// same `seed`, and no two seeds share a prefix that a server could cache.
pub fn together<T: Send>(
    served: &Served,
    burst: &Burst,
    seed: u64,
    each: impl Fn(u32, &str, &[u32]) -> Result<T, String> + Sync,
) -> Result<Vec<T>, String> {
    let shape = u64::from(burst.requests) << 20 ^ u64::from(burst.prompt_tokens);
    let (mut random, gate) = (fastrand::Rng::with_seed(seed << 32 ^ shape), Barrier::new(burst.requests as usize));
    thread::scope(|threads| {
        let start = |(index, name): (u32, &String)| {
            let (name, each, gate) = (name.clone(), &each, &gate);
            let prompt: Vec<u32> = (0..burst.prompt_tokens).map(|_| random.u32(TOKEN_IDS)).collect();
            threads.spawn(move || {
                gate.wait();
                each(index, &name, &prompt)
            })
        };
        let running: Vec<_> = (0..burst.requests).zip(served.names.iter().cycle()).map(start).collect();
        running.into_iter().map(|thread| thread.join().unwrap_or(Err("a request panicked".into()))).collect()
    })
}

pub fn send(served: &Served, burst: &Burst, seed: u64) -> Result<Sample, String> {
    let timed = |index: u32, name: &str, prompt: &[u32]| {
        let (client, sent) = (&served.client, Instant::now());
        let streamed = match index.is_multiple_of(burst.requests.div_ceil(STREAMED)) {
            true => Some(client.stream(name, prompt, burst.new_tokens)?),
            false => client.complete(name, prompt, burst.new_tokens).map(|()| None)?,
        };
        Ok((sent, streamed, Instant::now()))
    };
    let answers = together(served, burst, seed, timed)?;
    let span = answers.iter().map(|answer| answer.2).max().zip(answers.iter().map(|answer| answer.0).min());
    let seconds = span.map_or(f64::NAN, |(end, start)| (end - start).as_secs_f64());
    let counted = if burst.new_tokens > 1 { burst.new_tokens } else { burst.prompt_tokens };
    let streams = || answers.iter().filter_map(|(sent, streamed, _)| Some((*sent, streamed.as_ref()?)));
    let firsts = streams().map(|(sent, stream)| (stream.first - sent).as_secs_f64());
    let rests = streams().map(|(_, stream)| (stream.last - stream.first).as_secs_f64());
    Ok(Sample {
        tokens_per_s: f64::from(burst.requests) * f64::from(counted) / seconds,
        first_token_ms: 1e3 * summary(firsts).0,
        between_tokens_ms: 1e3 * summary(rests).0 / f64::from(burst.new_tokens.max(2) - 1),
    })
}

/// Has the server compile what it compiles on first use: the loads themselves, and single prompts of the lengths at
/// which an entry or its binary changes, since a step takes however many of a decode load's prompts have arrived.
pub fn warm_up(served: &Served, bursts: &[Burst]) -> Result<(), String> {
    const SEED: u64 = 1 << 16;
    let decode = bursts.iter().filter(|burst| burst.new_tokens > 1);
    let longest = decode.map(|burst| (burst.requests * burst.prompt_tokens).min(served.context - 1)).max();
    let lengths = (4..12).flat_map(|power| [2 << power, (2 << power) + 1, 3 << power, (3 << power) + 1]);
    for prompt_tokens in lengths.filter(|&tokens| Some(tokens) <= longest) {
        send(served, &Burst { name: String::new(), requests: 1, prompt_tokens, new_tokens: 1 }, SEED)?;
    }
    for (burst, seed) in bursts.iter().chain(bursts).zip(SEED + 1..) {
        send(served, &Burst { new_tokens: burst.new_tokens.min(16), ..burst.clone() }, seed)?;
    }
    Ok(())
}

/// The median, and the standard deviation as a part of it. Outliers count for neither.
fn summary(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let Timing { median_us: median, spread_us: spread, .. } = Timing::from_samples(&values.collect::<Vec<_>>(), 0.0);
    (median, if spread > 0.0 { spread / median } else { 0.0 })
}

/// Whether more rounds would tell nothing new.
pub fn is_steady(samples: &[Sample]) -> bool {
    summary(samples.iter().map(|sample| sample.tokens_per_s)).1 <= LEAST_MARGIN
}

/// If the sides took turns, each round is judged against its twin, which met the same machine.
pub fn compare(burst: &Burst, sides: [&[Sample]; 2], took_turns: bool) -> Load {
    let pair = |figure: fn(&Sample) -> f64| {
        let [before, after] = sides.map(|samples| summary(samples.iter().map(figure)));
        Latency { before: before.0, after: after.0, spread: before.1.hypot(after.1) }
    };
    let Latency { before, after, spread } = pair(|sample| sample.tokens_per_s);
    let rounds = sides.map(|samples| samples.iter().map(|sample| sample.tokens_per_s).collect::<Vec<_>>());
    let ratios: Vec<f64> = match took_turns {
        true => rounds[0].iter().zip(&rounds[1]).map(|(before, after)| after / before).collect(),
        false => rounds[0].iter().flat_map(|before| rounds[1].iter().map(move |after| after / before)).collect(),
    };
    let (typical, spread) = if took_turns { summary(ratios.iter().copied()) } else { (after / before, spread) };
    let count = rounds[0].len().min(rounds[1].len());
    // However noisy the rounds are, sides differ if every comparison points one way. Otherwise the error of a median
    // is 1.25 deviations over the root of the count, and three of those keep five loads quiet.
    let is_unanimous = count >= 5 && ratios.iter().all(|&ratio| (ratio > 1.0) == (typical > 1.0));
    let margin = if is_unanimous { LEAST_MARGIN } else { LEAST_MARGIN.max(3.75 * spread / (count as f64).sqrt()) };
    let verdict = match typical.ln() {
        change if change.abs() <= margin => Verdict::Same,
        0.0.. => Verdict::Faster,
        _ => Verdict::Slower,
    };
    let between_tokens_ms = (burst.new_tokens > 1).then(|| pair(|sample| sample.between_tokens_ms));
    let (name, ratio, first_token_ms) = (burst.name.clone(), after / before, pair(|sample| sample.first_token_ms));
    Load { name, before, after, ratio, spread, verdict, first_token_ms, between_tokens_ms, rounds }
}

/// Whether a load looks slower, though the noise leaves that open.
pub fn may_lose(load: &Load) -> bool {
    load.verdict == Verdict::Same && load.ratio.ln() < -LEAST_MARGIN
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judged(before: &[f64], after: &[f64], took_turns: bool) -> Load {
        let sample = |&tokens_per_s: &f64| Sample { tokens_per_s, first_token_ms: 1.0, between_tokens_ms: 2.0 };
        let [before, after] = [before, after].map(|side| side.iter().map(sample).collect::<Vec<_>>());
        compare(&bursts(&ProveOptions::default(), 4096)[0], [&before, &after], took_turns)
    }

    #[test]
    fn a_difference_counts_only_beyond_the_noise() {
        let steady = |centre: f64| [0.999, 1.0, 1.001, 1.0, 0.5].map(|part| part * centre);
        let noisy = |centre: f64| [0.9, 0.95, 1.0, 1.05, 1.1].map(|part| part * centre);
        for (side, after, verdict) in [
            (&steady as &dyn Fn(f64) -> [f64; 5], 101.5, Verdict::Same),
            (&steady, 103.0, Verdict::Faster),
            (&steady, 97.0, Verdict::Slower),
            (&noisy, 92.0, Verdict::Same),
            (&noisy, 80.0, Verdict::Slower),
        ] {
            let load = judged(&side(100.0), &side(after), false);
            assert_eq!(load.verdict, verdict, "{load:?}");
            assert!((load.ratio - after / 100.0).abs() < 1e-9, "a stalled round does not move the median");
        }
    }

    #[test]
    fn taking_turns_shows_a_loss_that_a_drifting_machine_would_hide() {
        let (before, after) = ([72.0, 58.0, 58.0, 71.0, 64.0], [68.0, 53.0, 57.0, 65.0, 52.0]);
        assert!(may_lose(&judged(&before, &after, false)));
        assert_eq!(judged(&before, &after, true).verdict, Verdict::Slower);
    }

    #[test]
    fn loads_fit_a_short_context() {
        let fits = |burst: &Burst| burst.prompt_tokens + burst.new_tokens <= 100;
        assert!(bursts(&ProveOptions::default(), 100).iter().all(fits));
    }
}
