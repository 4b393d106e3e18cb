//! What came of a proof. Save folders store this.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// How the tuned server compares with the untouched one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// Some load gains beyond the noise, and none loses.
    Faster,
    /// No load differs beyond the noise.
    Same,
    /// Some load loses beyond the noise.
    Slower,
    /// Its log-probabilities differ by more than rounding explains.
    Wrong,
    /// A server did not start, died or hung, or did not load a file.
    Failed,
}

impl Verdict {
    /// Whether the tuned server is fit to run.
    pub fn passes(self) -> bool {
        matches!(self, Self::Faster | Self::Same)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A tuned server beside the untouched one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Proof {
    /// The result.
    pub verdict: Verdict,
    /// Why, in one line.
    pub reason: String,
    /// The engine, the model and the GPU, in a few words.
    pub server: String,
    /// The variables and flags that the tuned side was given.
    pub applied: Vec<String>,
    /// Each load, if both sides served it.
    pub loads: Vec<Load>,
    /// What the tuned side's log says of each file.
    pub files: Vec<FileUse>,
    /// How the two sides' log-probabilities compare.
    pub log_probabilities: Option<Agreement>,
    /// Where the GPU's time goes, by the engine's profiler.
    pub gpu_time: Vec<GpuTime>,
    /// The last lines of a server that failed.
    pub log: Vec<String>,
    /// What was left out, and why.
    pub notes: Vec<String>,
}

/// One load on both sides. Each figure is the median of the rounds.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Load {
    /// `decode` and its requests, or `prefill`.
    pub name: String,
    /// Tokens a second, untouched.
    pub before: f64,
    /// Tokens a second, tuned.
    pub after: f64,
    /// `after` over `before`.
    pub ratio: f64,
    /// The standard deviation of that ratio from round to round, as a part of it.
    pub spread: f64,
    /// Faster, same or slower.
    pub verdict: Verdict,
    /// From sending a request to its first token.
    pub first_token_ms: Latency,
    /// From one token of a request to its next. Prefill has none.
    pub between_tokens_ms: Option<Latency>,
    /// The tokens a second of each round, untouched and then tuned.
    #[serde(default)]
    pub rounds: [Vec<f64>; 2],
}

/// The median streamed request's time on both sides.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Latency {
    /// Untouched.
    pub before: f64,
    /// Tuned.
    pub after: f64,
    /// As [`Load::spread`].
    pub spread: f64,
}

/// A tuned file in the server's log.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileUse {
    /// Where the server was to find it.
    pub file: PathBuf,
    /// Whether the log says that it was loaded.
    pub loaded: bool,
    /// The line that names it, if one does.
    pub line: Option<String>,
}

/// The mean difference between the two sides' log-probabilities of the same tokens, in nats.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Agreement {
    /// Over the tokens of prompts.
    pub prefill: f64,
    /// Over generated tokens, as far as both sides chose the same.
    pub decode: f64,
    /// The most that either may be.
    pub limit: f64,
    /// How many tokens were compared.
    pub tokens: usize,
}

/// The milliseconds that one rank's kernels took over a short load, by their kind.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GpuTime {
    /// The load.
    pub name: String,
    /// Untouched.
    pub before: BTreeMap<String, f64>,
    /// Tuned.
    pub after: BTreeMap<String, f64>,
}
