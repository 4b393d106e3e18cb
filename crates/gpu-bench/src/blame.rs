//! Whether a failure says something about a config, or only about the moment.

use tiletune_tune::Outcome;

const STRAGGLED: &str = "the compile straggled";
const MAY_PASS: &str = " (this may pass)";

/// What an outcome is down to. Only what is down to the config can be taken as known in a later run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Blame {
    /// The config itself. This includes every timing.
    Config,
    /// Its compile was given up on, which a more patient search would not do.
    Impatience,
    /// The machine, perhaps: a process was killed, memory or disk ran out, or the cache lacked a binary.
    Machine,
}

impl Blame {
    /// The blame as far as the words of a stored outcome tell. [`Bench::blame`](crate::Bench::blame) knows it.
    pub fn of(outcome: &Outcome) -> Self {
        match outcome.reason() {
            Some(STRAGGLED) => Self::Impatience,
            Some(reason) if reason.ends_with(MAY_PASS) => Self::Machine,
            _ => Self::Config,
        }
    }
}

/// A failure, and what it is down to.
#[derive(Clone)]
pub(crate) struct Blamed {
    pub outcome: Outcome,
    pub blame: Blame,
}

impl Blamed {
    pub fn config(outcome: Outcome) -> Self {
        Self { outcome, blame: Blame::Config }
    }

    /// A compile that was given up on.
    pub fn straggled() -> Self {
        Self { outcome: Outcome::TimedOut(STRAGGLED.into()), blame: Blame::Impatience }
    }

    pub fn machine(kind: fn(String) -> Outcome, reason: String) -> Self {
        Self { outcome: kind(reason + MAY_PASS), blame: Blame::Machine }
    }
}
