//! A server's command after `--`, and the commands that start it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, anyhow};
use clap::Args;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;
use tiletune::{Family, Job, ProveOptions};

use crate::job::{Layers, Machine, Model};
use crate::progress::{Progress, say};
use crate::typed::seconds;
use crate::{Output, json, text};

#[derive(Args)]
pub struct ServerCommand {
    /// The server's own command, such as `vllm serve MODEL -tp 2`. It gives the engine, the model and the batch sizes
    #[arg(last = true, value_name = "SERVER", help_heading = "Server")]
    server: Vec<String>,
}

/// Our own arguments, and the rest from `--` on. Where paths or a family follow it, it only ends the flags.
pub fn split(mut arguments: Vec<OsString>) -> (Vec<OsString>, Vec<OsString>) {
    let Some(at) = arguments.iter().position(|word| word == "--") else { return (arguments, Vec::new()) };
    let rest = arguments.split_off(at);
    let is_family = |word: &OsString| word.to_str().is_some_and(|word| word.parse::<Family>().is_ok());
    let takes_server = |word: &OsString| ["plan", "tune", "bench", "check", "install"].iter().any(|own| word == own);
    let command = arguments.iter().skip(1).find(|word| *word != "--json");
    if !command.is_some_and(takes_server) || !rest[1..].iter().all(|word| is_family(word) || Path::new(word).exists()) {
        return (arguments, rest);
    }
    let plain = |word: &OsString| {
        if word.as_encoded_bytes().starts_with(b"-") { Path::new(".").join(word).into() } else { word.clone() }
    };
    arguments.extend(rest[1..].iter().map(plain));
    (arguments, Vec::new())
}

impl ServerCommand {
    /// The GPU, the model and the engine are found as the server would find them. So this process starts again if the
    /// command sets a variable that bears on that.
    pub fn apply(&self, job: Job) -> anyhow::Result<Job> {
        let words = self.words();
        let assignments =
            words.iter().take_while(|word| !word.starts_with('-')).filter_map(|word| word.split_once('='));
        let ours = assignments
            .filter(|(name, _)| name.starts_with("CUDA_") || name.starts_with("HF_") || *name == "PYTHONPATH");
        let ours: BTreeMap<_, _> = ours.collect();
        if ours.iter().any(|(name, value)| env::var_os(name).is_none_or(|own| own != **value)) {
            return Err(Command::new(env::current_exe()?).args(env::args_os().skip(1)).envs(ours).exec().into());
        }
        Ok(self.set(job)?)
    }

    /// The same, in this process's environment as it is.
    pub fn set(&self, mut job: Job) -> Result<Job, tiletune::Error> {
        if self.is_given() {
            job.set_server(&self.server)?;
        }
        Ok(job)
    }

    pub fn is_given(&self) -> bool {
        !self.server.is_empty()
    }

    fn words(&self) -> Vec<String> {
        let line = self.server.first().filter(|_| self.server.len() == 1);
        line.and_then(|line| shlex::split(line)).unwrap_or_else(|| self.server.clone())
    }
}

/// What `run` and `prove` share.
#[derive(Args)]
#[command(mut_arg("server", |server| server.required(true)))]
pub struct Served {
    /// Where `tune` put its files
    #[arg(long, default_value = "tuned", value_name = "DIR", help_heading = None::<&str>)]
    save_dir: PathBuf,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    model: Model,
    #[command(flatten)]
    layers: Layers,
    #[command(flatten)]
    server: ServerCommand,
}

impl Served {
    fn read(self) -> anyhow::Result<(Job, ServerCommand)> {
        let mut job = self.machine.job();
        job.save_dir = self.save_dir;
        self.model.apply(self.layers, &mut job)?;
        Ok((job, self.server))
    }
}

/// Replaces this process with the server.
pub fn run(served: Served, dry_run: bool, json: bool) -> anyhow::Result<Output> {
    let (job, server) = served.read()?;
    let mut command = match server.apply(job) {
        Ok(job) => {
            let advice = tiletune::advise(&job)?;
            if dry_run {
                let text = if json { json::render(&advice) } else { text::server::advice(&advice) };
                return Ok(Output { text, failures: Vec::new() });
            }
            say(&text::server::advice(&advice));
            advice.command()
        }
        // The server is the judge of its own flags.
        Err(cause)
            if !dry_run && server.words().iter().any(|word| word.contains("vllm") || word.contains("sglang")) =>
        {
            say(&format!("{} nothing is applied: {cause}\n", text::paint(text::DOUBTFUL, "warning:")));
            let mut command = Command::new("/usr/bin/env");
            command.args(server.words().iter().skip_while(|word| *word == "exec"));
            command
        }
        Err(cause) => return Err(cause),
    };
    let cause: io::Error = command.exec();
    Err(anyhow!("cannot start {}: {cause}", command.get_program().display()))
}

#[derive(Args)]
pub struct ProveFlags {
    /// A decode load for each of these numbers of requests
    #[arg(long, visible_alias = "batch-size", num_args = 1.., value_delimiter = ',', default_values_t = [1, 16, 64, 256], value_name = "N")]
    requests: Vec<u32>,
    /// The length of their prompts
    #[arg(long, default_value_t = 16, value_name = "N")]
    context_tokens: u32,
    /// The tokens that each decode request generates
    #[arg(long, default_value_t = 128, value_name = "N")]
    new_tokens: u32,
    /// The requests of the prefill load; 0 for none
    #[arg(long, default_value_t = 16, value_name = "N")]
    prefill_requests: u32,
    /// The length of their prompts
    #[arg(long, default_value_t = 2048, value_name = "N")]
    prompt_tokens: u32,
    /// How many times each load is timed on each side; a noisy one gets up to three times as many
    #[arg(long, default_value_t = 7, value_name = "N")]
    rounds: u32,
    /// Run both servers at once, taking turns. It is steadier, and the command must leave GPU memory for two
    #[arg(long)]
    side_by_side: bool,
    /// More flags for the tuned side, whether or not they won, such as '--linear-backend triton'
    #[arg(long, visible_alias = "force", allow_hyphen_values = true, value_name = "FLAGS")]
    with: Vec<String>,
    /// How long a server may take to start
    #[arg(long, value_parser = seconds, default_value = "3600", value_name = "SECONDS")]
    start_timeout: Duration,
    /// How long it may take over one request
    #[arg(long, value_parser = seconds, default_value = "300", value_name = "SECONDS")]
    request_timeout: Duration,
}

/// The first Ctrl-C ends the servers and then this process. A second ends it at once, and they follow.
pub fn prove(flags: ProveFlags, served: Served, json: bool) -> anyhow::Result<Output> {
    let ((job, server), mut options) = (served.read()?, ProveOptions::default());
    let job = server.apply(job)?;
    (options.requests, options.new_tokens, options.rounds) = (flags.requests, flags.new_tokens, flags.rounds);
    (options.prefill_requests, options.prompt_tokens) = (flags.prefill_requests, flags.prompt_tokens);
    (options.start_timeout, options.request_timeout) = (flags.start_timeout, flags.request_timeout);
    (options.context_tokens, options.side_by_side) = (flags.context_tokens, flags.side_by_side);
    options.flags = shlex::split(&flags.with.join(" ")).context("--with has an unclosed quote")?;
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, options.stop.clone())?;
        flag::register(signal, options.stop.clone())?;
    }
    let progress = Progress::default();
    let proof = tiletune::prove(&job, &options, &|event| progress.show(event))?;
    say(&text::server::remarks(&proof));
    let failure = (!proof.verdict.passes()).then(|| format!("the verdict is {}: {}", proof.verdict, proof.reason));
    Ok(Output {
        text: if json { json::render(&proof) } else { text::server::proof(&proof) },
        failures: failure.into_iter().collect(),
    })
}
