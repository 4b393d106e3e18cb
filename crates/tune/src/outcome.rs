//! What came of measuring one config.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Turns the median absolute deviation of normal samples into their standard deviation.
const MAD_TO_SIGMA: f64 = 1.4826;

/// The measured time of a config whose output was right.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Timing {
    /// The median of the samples, in microseconds.
    pub median_us: f64,
    /// The standard deviation of the samples, estimated so that outliers do not count. Zero for one sample.
    pub spread_us: f64,
    /// The relative error of the output against the reference.
    pub error: f64,
}

impl Timing {
    /// Summarises samples in microseconds. With no samples the median is NaN, which a search counts as a failure.
    pub fn from_samples(samples_us: &[f64], error: f64) -> Self {
        let median_us = median(samples_us.to_vec());
        let deviation = median(samples_us.iter().map(|us| (us - median_us).abs()).collect());
        Self { median_us, spread_us: MAD_TO_SIGMA * deviation, error }
    }
}

/// NaN if there are no values.
pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    match values.len() {
        0 => f64::NAN,
        count => values[(count - 1) / 2].midpoint(values[count / 2]),
    }
}

/// The result of one config at one batch size. Each failure carries a one-line reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It ran and its output was right.
    Timed(Timing),
    /// It cannot run here, for example for want of shared memory.
    Rejected(String),
    /// It did not compile, or the compiler took too long.
    BuildFailed(String),
    /// Its output differs from the reference.
    Wrong(String),
    /// It faulted.
    Crashed(String),
    /// It did not finish in time.
    TimedOut(String),
}

impl Outcome {
    /// One reading of `us` microseconds whose output was exact.
    pub fn timed(us: f64) -> Self {
        Self::Timed(Timing::from_samples(&[us], 0.0))
    }

    /// The timing, if the config ran.
    pub fn timing(&self) -> Option<Timing> {
        match self {
            Self::Timed(timing) => Some(*timing),
            _ => None,
        }
    }

    /// Why the config failed, if it did.
    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Timed(_) => None,
            Self::Rejected(why)
            | Self::BuildFailed(why)
            | Self::Wrong(why)
            | Self::Crashed(why)
            | Self::TimedOut(why) => Some(why),
        }
    }

    /// The variant without its data.
    pub fn kind(&self) -> OutcomeKind {
        match self {
            Self::Timed(_) => OutcomeKind::Timed,
            Self::Rejected(_) => OutcomeKind::Rejected,
            Self::BuildFailed(_) => OutcomeKind::BuildFailed,
            Self::Wrong(_) => OutcomeKind::Wrong,
            Self::Crashed(_) => OutcomeKind::Crashed,
            Self::TimedOut(_) => OutcomeKind::TimedOut,
        }
    }
}

/// The variants of [`Outcome`], for counting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OutcomeKind {
    /// [`Outcome::Timed`].
    Timed,
    /// [`Outcome::Rejected`].
    Rejected,
    /// [`Outcome::BuildFailed`].
    BuildFailed,
    /// [`Outcome::Wrong`].
    Wrong,
    /// [`Outcome::Crashed`].
    Crashed,
    /// [`Outcome::TimedOut`].
    TimedOut,
}

impl fmt::Display for OutcomeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Timed => "timed",
            Self::Rejected => "rejected",
            Self::BuildFailed => "build failed",
            Self::Wrong => "wrong",
            Self::Crashed => "crashed",
            Self::TimedOut => "timed out",
        })
    }
}
