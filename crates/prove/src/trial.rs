//! Starting both sides, and measuring them.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::process::Signal;
use tempfile::TempDir;
use tiletune_engines::Server;
use tiletune_tunecfg::Engine;

use crate::client::Client;
use crate::loads::{self, Served};
use crate::process::{self, POLL, Process};
use crate::verdict::{Results, judge};
use crate::{Proof, ProveOptions, Verdict, answers, profile, turns};

const SIDES: [&str; 2] = ["untouched", "tuned"];
const MOST_ROUNDS_FACTOR: u32 = 3;
const LAST_LINES: usize = 30;

/// A server, and what its tuned side is given.
pub struct Trial<'a> {
    /// The untouched side.
    pub server: &'a Server,
    /// See [`Proof::server`].
    pub title: String,
    /// The tuned side's variables.
    pub variables: Vec<(String, PathBuf)>,
    /// Its flags.
    pub flags: Vec<String>,
    /// The files that the tuned side should load.
    pub files: Vec<PathBuf>,
    /// Where each side's log goes.
    pub logs: [PathBuf; 2],
    /// The file that proofs on this machine take turns by.
    pub lock: PathBuf,
    /// What to measure.
    pub options: &'a ProveOptions,
    /// Is told each step.
    pub tell: &'a (dyn Fn(String) + Sync),
}

/// Why there is no verdict.
pub enum Halt {
    /// The options or the command cannot be used.
    Usage(String),
    /// By [`ProveOptions::stop`].
    Stopped,
    /// A server's program could not be run.
    Io(io::Error),
}

enum Failure {
    /// A side's own, with the last lines of its log.
    Server(String, Vec<String>),
    Io(io::Error),
}

/// A server that has been started.
struct Side {
    index: usize,
    process: Process,
    port: u16,
    traces: TempDir,
}

impl Trial<'_> {
    /// Both servers have ended by the time that it returns.
    pub fn run(&self) -> Result<Proof, Halt> {
        self.options.validate().map_err(Halt::Usage)?;
        if let Some(flag) = ["ssl-certfile", "uds"].into_iter().find(|flag| self.server.flag(flag).is_some()) {
            return Err(Halt::Usage(format!(
                "a proof speaks plain HTTP on loopback; leave --{flag} out of the command"
            )));
        }
        let groups: &[&[usize]] = if self.options.side_by_side { &[&[0, 1]] } else { &[&[0], &[1]] };
        let results: Result<Vec<_>, _> = groups.iter().map(|sides| self.serve(sides)).collect();
        let variables = self.variables.iter().map(|(name, folder)| format!("{name}={}", folder.display()));
        let (loads, files, log_probabilities, gpu_time, log, notes) = Default::default();
        let (applied, server) = (variables.chain(self.flags.iter().cloned()).collect(), self.title.clone());
        let (verdict, reason) = (Verdict::Failed, String::new());
        let failed = Proof { verdict, reason, server, applied, loads, files, log_probabilities, gpu_time, log, notes };
        match results.map(|groups| groups.into_iter().flatten().collect::<Vec<_>>()) {
            _ if self.is_stopped() => Err(Halt::Stopped),
            Ok(results) => Ok(judge(&results[0], &results[1], &self.files, self.options.side_by_side, failed)),
            Err(Failure::Server(reason, log)) => Ok(Proof { reason, log, ..failed }),
            Err(Failure::Io(cause)) => Err(Halt::Io(cause)),
        }
    }

    fn is_stopped(&self) -> bool {
        self.options.stop.load(Ordering::Relaxed)
    }

    fn start(&self, index: usize) -> Result<Side, Failure> {
        (self.tell)(format!("starting the {} server; its log is {}", SIDES[index], self.logs[index].display()));
        let (port, traces) = (process::free_port().map_err(Failure::Io)?, tempfile::tempdir().map_err(Failure::Io)?);
        let quiet = [("VLLM_NO_USAGE_STATS", "1"), ("DO_NOT_TRACK", "1"), ("PYTHONUNBUFFERED", "1")];
        let own = self.server.variables().iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let mut variables: Vec<(String, OsString)> =
            own.chain(quiet).map(|(name, value)| (name.into(), value.into())).collect();
        let mut flags = ["--host", "127.0.0.1", "--port", &port.to_string()].map(String::from).to_vec();
        flags.extend(profile::flags(self.server.engine(), traces.path()));
        if index == 1 {
            variables.extend(self.variables.iter().map(|(name, folder)| (name.clone(), folder.into())));
            flags.extend(self.flags.iter().cloned());
        }
        let words = self.server.words(&flags);
        let process = Process::start(&words, &variables, &self.logs[index]);
        let process =
            process.map_err(|cause| Failure::Io(io::Error::new(cause.kind(), format!("{}: {cause}", words[0]))))?;
        Ok(Side { index, process, port, traces })
    }

    /// Starts these sides, measures them in turns, and ends them.
    fn serve(&self, indices: &[usize]) -> Result<Vec<Results>, Failure> {
        let starting = turns::take(&self.lock, false, &self.options.stop).map_err(Failure::Io)?;
        let sides = indices.iter().map(|&index| self.start(index)).collect::<Result<Vec<_>, _>>()?;
        let over = AtomicBool::new(false);
        let results = thread::scope(|threads| {
            // Ending the servers is what breaks off the requests that wait for them.
            threads.spawn(|| {
                while !over.load(Ordering::Relaxed) {
                    sides.iter().filter(|_| self.is_stopped()).for_each(|side| side.process.signal(Signal::KILL));
                    thread::sleep(POLL);
                }
            });
            let results = self.measure(&sides, starting);
            over.store(true, Ordering::Relaxed);
            results
        });
        thread::scope(|threads| sides.into_iter().for_each(|side| drop(threads.spawn(|| drop(side)))));
        results
    }

    fn measure(&self, sides: &[Side], starting: std::fs::File) -> Result<Vec<Results>, Failure> {
        let failed = AtomicBool::new(false);
        let ready = |side| {
            let served = self.wait_for(side, &failed).and_then(|served| {
                loads::warm_up(&served, &loads::bursts(self.options, served.context))?;
                Ok((answers::ask(&served)?, served))
            });
            // Only the first to fail is at fault. The other then gives up.
            served.map_err(|reason| (!failed.swap(true, Ordering::Relaxed)).then(|| self.failure(side, reason)))
        };
        let readied: Vec<_> = thread::scope(|threads| {
            let waiting: Vec<_> = sides.iter().map(|side| threads.spawn(move || ready(side))).collect();
            waiting.into_iter().map(|thread| thread.join().expect("waiting does not panic")).collect()
        });
        let (mut results, mut served) = (Vec::new(), Vec::new());
        for outcome in readied {
            match outcome {
                Ok((answers, up)) => {
                    let bursts = loads::bursts(self.options, up.context);
                    results.push(Results {
                        samples: vec![Vec::new(); bursts.len()],
                        bursts,
                        answers,
                        ..Results::default()
                    });
                    served.push(up);
                }
                Err(failure) => failure.map_or(Ok(()), Err)?,
            }
        }
        drop(starting);

        let _alone = turns::take(&self.lock, true, &self.options.stop).map_err(Failure::Io)?;
        let bursts = results[0].bursts.clone();
        let rounds = self.options.rounds;
        for round in 0..MOST_ROUNDS_FACTOR * rounds {
            let is_open =
                |load: &usize| round < rounds || !results.iter().all(|side| loads::is_steady(&side.samples[*load]));
            let open: Vec<usize> = (0..bursts.len()).filter(is_open).collect();
            if open.is_empty() {
                break;
            }
            let whole = if round < rounds { format!("of {rounds}") } else { "of the noisy loads".into() };
            (self.tell)(format!("timing round {} {whole}", round + 1));
            for (load, burst) in open.into_iter().map(|load| (load, &bursts[load])) {
                for at in (0..sides.len()).map(|turn| (turn + round as usize) % sides.len()) {
                    let sample = loads::send(&served[at], burst, round.into());
                    results[at].samples[load].push(sample.map_err(|reason| self.failure(&sides[at], reason))?);
                }
            }
        }
        (self.tell)("profiling".into());
        for ((side, served), results) in sides.iter().zip(&served).zip(&mut results) {
            let take = |burst| profile::take(served, burst, side.traces.path());
            results.profiles = profile::bursts(&bursts).iter().map(take).collect();
            results.log = side.process.log();
        }
        Ok(results)
    }

    fn wait_for(&self, side: &Side, give_up: &AtomicBool) -> Result<Served, String> {
        let (start, key, limit) = (Instant::now(), self.server.api_key(), self.options.start_timeout);
        let health = Client::new(side.port, key.as_deref(), limit.min(Duration::from_secs(30)));
        while health.get("/health").is_err() {
            if side.process.ended().is_some() || give_up.load(Ordering::Relaxed) {
                return Err("it did not start".into());
            }
            if start.elapsed() > limit {
                return Err(format!("it was not up after {limit:?}; --start-timeout gives it longer"));
            }
            thread::sleep(4 * POLL);
        }
        let client = Client::new(side.port, key.as_deref(), self.options.request_timeout);
        let (model, context) = client.model()?;
        let adapters = self.server.lora().ok().flatten().map(|lora| lora.names).unwrap_or_default();
        let name =
            |adapter| if self.server.engine() == Engine::Sglang { format!("{model}:{adapter}") } else { adapter };
        let names = if adapters.is_empty() { vec![model.clone()] } else { adapters.into_iter().map(name).collect() };
        Ok(Served { client, names, context: context.unwrap_or(u32::MAX).saturating_sub(8).max(32) })
    }

    fn failure(&self, side: &Side, reason: String) -> Failure {
        // A server that is dying breaks its connections first.
        let ended = (0..10).find_map(|_| {
            thread::sleep(POLL);
            side.process.ended()
        });
        let reason = ended.map_or(reason.clone(), |status| format!("{reason}, and ended with {status}"));
        let mut log = side.process.log();
        for key in self.server.api_key().iter().chain(&self.server.flag("admin-api-key")).filter(|key| !key.is_empty())
        {
            log = log.replace(key, "…");
        }
        let lines: Vec<&str> = log.lines().filter(|line| !line.trim().is_empty()).collect();
        // A worker's error may stand far above its parent's last words.
        let (earlier, last) = lines.split_at(lines.len().saturating_sub(LAST_LINES));
        let cause = earlier.iter().rfind(|line| line.contains("Error: "));
        let shown = |line: &&str| line.chars().filter(|c| !c.is_control()).take(400).collect();
        let reason = format!("the {} server failed: {reason}", SIDES[side.index]);
        Failure::Server(reason, cause.into_iter().chain(last).map(shown).collect())
    }
}
