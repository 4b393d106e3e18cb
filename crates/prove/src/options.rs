//! What to measure.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

/// How to prove. Start from [`ProveOptions::default`] and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProveOptions {
    /// A decode load for each of these numbers of requests.
    pub requests: Vec<u32>,
    /// The length of their prompts.
    pub context_tokens: u32,
    /// The tokens that each of their requests generates.
    pub new_tokens: u32,
    /// The requests of the prefill load. With 0 there is none.
    pub prefill_requests: u32,
    /// The length of their prompts. It is cut to the server's context.
    pub prompt_tokens: u32,
    /// How many times each load is timed on each side. One that is noisy gets up to three times as many.
    pub rounds: u32,
    /// Runs both servers at once and has them take turns, so that a drifting machine favours neither. Both must fit in
    /// the GPU's memory.
    pub side_by_side: bool,
    /// More flags for the tuned side, whether or not they won.
    pub flags: Vec<String>,
    /// How long a server may take to start.
    pub start_timeout: Duration,
    /// How long it may take over one request.
    pub request_timeout: Duration,
    /// Setting this, from any thread or a signal handler, ends the servers, and the proof with an error.
    pub stop: Arc<AtomicBool>,
}

impl Default for ProveOptions {
    fn default() -> Self {
        Self {
            requests: vec![1, 16, 64, 256],
            context_tokens: 16,
            new_tokens: 128,
            prefill_requests: 16,
            prompt_tokens: 2048,
            rounds: 7,
            side_by_side: false,
            flags: Vec::new(),
            start_timeout: Duration::from_secs(3600),
            request_timeout: Duration::from_secs(300),
            stop: Arc::default(),
        }
    }
}

impl ProveOptions {
    /// Each request takes a thread and a socket, of which a process usually may have 1024.
    #[cfg(feature = "trial")]
    pub(crate) fn validate(&self) -> Result<(), String> {
        let limits = [
            ("--requests", &self.requests[..], 1..=960),
            ("--context-tokens", &[self.context_tokens], 1..=1 << 17),
            ("--new-tokens", &[self.new_tokens], 2..=8192),
            ("--prefill-requests", &[self.prefill_requests], 0..=960),
            ("--prompt-tokens", &[self.prompt_tokens], 1..=1 << 17),
            ("--rounds", &[self.rounds], 3..=100),
        ];
        for (flag, sizes, range) in limits {
            if let Some(size) = sizes.iter().find(|&size| !range.contains(size)) {
                return Err(format!("{flag} has {size}, but takes a number from {} to {}", range.start(), range.end()));
            }
        }
        match self.requests.len() {
            0 if self.prefill_requests == 0 => Err("there is no load to send".into()),
            33.. => Err("--requests has over 32 sizes".into()),
            _ => Ok(()),
        }
    }
}
