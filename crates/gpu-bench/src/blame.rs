//! Whether a failure says something about a config, or only about the moment.

use tiletune_tune::Outcome;

// An outcome has only its reason to carry this in, and there the user reads it too.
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
    /// The blame for an outcome of a [`Bench`](crate::Bench).
    pub fn of(outcome: &Outcome) -> Self {
        match outcome.reason() {
            Some(STRAGGLED) => Self::Impatience,
            Some(reason) if reason.ends_with(MAY_PASS) => Self::Machine,
            _ => Self::Config,
        }
    }
}

/// The outcome of a compile that was given up on.
pub(crate) fn straggled() -> Outcome {
    Outcome::TimedOut(STRAGGLED.into())
}

/// A reason that blames the machine.
pub(crate) fn passing(reason: String) -> String {
    reason + MAY_PASS
}
