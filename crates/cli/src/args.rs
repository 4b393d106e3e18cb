//! The commands.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::{ContextKind, ErrorKind};
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use tiletune::{Engine, InstallOptions, Job};

use crate::job::{Flags, Layers, Machine, Model};
use crate::ray::RayFlags;
use crate::server::{self, ProveFlags, Served, ServerCommand};
use crate::typed::{respell, seconds, shape};

/// Makes LLM inference servers faster, with kernels of its own and tuned files for theirs.
#[derive(Parser)]
#[command(name = "tiletune", version)]
#[command(
    after_help = "From a server's command to a faster server:\n  tiletune tune  -- vllm serve Qwen/Qwen3-30B-A3B-FP8 -tp 2\n  tiletune prove -- vllm serve Qwen/Qwen3-30B-A3B-FP8 -tp 2\n  tiletune run   -- vllm serve Qwen/Qwen3-30B-A3B-FP8 -tp 2"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// Print one JSON object
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the shapes, batch sizes and files that a server or a model calls for, and the kernels that it runs
    #[command(
        after_help = "Examples:\n  tiletune plan -- vllm serve Qwen/Qwen3-30B-A3B-FP8 -tp 2\n  tiletune plan --model DeepSeek-V3 --tp-size 8 --engine vllm --device-name 'NVIDIA H100 80GB HBM3'"
    )]
    Plan {
        #[command(flatten)]
        flags: Flags,
        #[command(flatten)]
        server: ServerCommand,
    },

    /// Find and verify the fastest configs, and race them against a server's kernels. The same command resumes
    #[command(
        after_help = "Examples:\n  tiletune tune -- vllm serve Qwen/Qwen3-30B-A3B-FP8 -tp 2\n  tiletune tune --model DeepSeek-V3 --tp-size 8\n  tiletune tune cpu-moe --qlen 1 32"
    )]
    Tune {
        #[command(flatten)]
        flags: Flags,
        #[command(flatten)]
        search: SearchFlags,
        #[command(flatten)]
        ray: RayFlags,
        #[command(flatten)]
        server: ServerCommand,
    },

    /// Start a server with the kernels, files and flags that won for it
    #[command(after_help = "Example:\n  tiletune run -- vllm serve Qwen/Qwen3-30B-A3B-FP8 -tp 2")]
    Run {
        /// Print the kernels, variables and flags, and start nothing
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        served: Served,
    },

    /// Start a server without and with what won, send both the same loads, and give a verdict
    #[command(
        after_help = "It exits with 0 if the verdict is faster or same, and with 1 if it is slower, wrong or failed.\n\nExample:\n  tiletune prove -- vllm serve Qwen/Qwen3-30B-A3B-FP8 -tp 2"
    )]
    Prove {
        #[command(flatten)]
        flags: ProveFlags,
        #[command(flatten)]
        served: Served,
    },

    /// What `tune --ray` runs on a node
    #[command(hide = true)]
    RayJob,

    /// Time the tuned config, or else the default, beside the default
    #[command(after_help = "Example:\n  tiletune bench w8a8-block --engine vllm --shape 4608x7168")]
    Bench {
        #[command(flatten)]
        flags: Flags,
        /// Also time the entries of this config file, or the winners of this landscape
        #[arg(long, value_name = "FILE")]
        against: Option<PathBuf>,
        #[command(flatten)]
        server: ServerCommand,
    },

    /// Fill the binary cache with no GPU, for `tune --cached-triton` on another machine
    #[command(
        after_help = "Example:\n  tiletune compile --model Mixtral-8x7B --tp-size 2 --engine vllm --device-name 'NVIDIA H100 80GB HBM3'"
    )]
    Compile {
        #[command(flatten)]
        flags: Flags,
        /// Configs to compile for each shape; give `tune` the same number [default: 24]
        #[arg(long, value_name = "CONFIGS")]
        budget: Option<usize>,
    },

    /// Print the entry that the engine would take from a file
    #[command(
        after_help = "Example:\n  tiletune lookup tuned/E=8,N=7168,device_name=NVIDIA_H100_80GB_HBM3.json --batch-size 100"
    )]
    Lookup(Lookup),

    /// Find files that the engine would not look for or not load, and entries that would fail or give wrong results
    #[command(
        after_help = "Examples:\n  tiletune check -- vllm serve Qwen/Qwen3-30B-A3B-FP8 -tp 2\n  tiletune check tuned --engine sglang\n  tiletune check tuned --engine vllm --model DeepSeek-V3 --tp-size 8"
    )]
    Check(Check),

    /// Put the tuned files where the engine reads them, and confirm that it would take them
    #[command(
        after_help = "Examples:\n  tiletune install --dry-run\n  tiletune install --yes -- vllm serve Qwen/Qwen3-30B-A3B-FP8 -tp 2\n  tiletune install --undo"
    )]
    Install(Install),

    /// Write an HTML page of a save folder's results, and print them as a Markdown table
    #[command(after_help = "Example:\n  tiletune report tuned --output report.html")]
    Report {
        #[command(flatten)]
        folder: SaveFolder,
        /// Where the page goes [default: report.html in the save folder]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },

    /// Say what this machine can tune, and how to mend the rest
    #[command(after_help = "Example:\n  tiletune doctor --python /opt/vllm/bin/python")]
    Doctor(Machine),

    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(tiletune completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },

    /// Join the save folders of several runs or shards
    #[command(after_help = "Example:\n  tiletune merge shard-0 shard-1 --save-dir tuned")]
    Merge {
        /// Save folders. Where two have measured the same entry, the later wins
        #[arg(required = true, value_name = "DIR")]
        folders: Vec<PathBuf>,
        /// Where the merged files go
        #[arg(long, default_value = "tuned", value_name = "DIR")]
        save_dir: PathBuf,
    },

    /// Run the real search on a recorded space, with no GPU
    #[command(after_help = "Example:\n  tiletune replay w8a8-block_N4608_K7168.csv --seed 1 --budget 64")]
    Replay {
        /// A landscape, whose name gives the family and shape
        csv: PathBuf,
        /// Draws the search's choices
        #[arg(long, default_value_t = 0)]
        seed: u64,
        /// The most configs to try
        #[arg(long, default_value_t = 96, value_name = "CONFIGS")]
        budget: usize,
    },
}

#[derive(Args)]
pub struct Lookup {
    /// A config file
    pub file: PathBuf,
    /// In tokens; for SGLang's LoRA, the chunk size
    #[arg(long, alias = "qlen", value_name = "M")]
    pub batch_size: u32,
    /// Which shape, in a MoT file or a LoRA file of vLLM's
    #[arg(long, value_name = "NxK", value_parser = shape)]
    pub shape: Option<[u32; 2]>,
}

#[derive(Args)]
pub struct Check {
    /// Config files, or folders of them [default with a server: tuned]
    #[arg(required_unless_present = "server", value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Whose loader to hold them to: vllm, sglang, vllm-omni or native. With --model, its lookups are listed too
    #[arg(long, required_unless_present = "server")]
    engine: Option<Engine>,
    #[command(flatten)]
    model: Model,
    #[command(flatten)]
    layers: Layers,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    server: ServerCommand,
}

impl Check {
    pub fn read(self) -> anyhow::Result<(Vec<PathBuf>, Job)> {
        let mut job = self.machine.job();
        job.engine = self.engine;
        self.model.apply(self.layers, &mut job)?;
        let paths = if self.paths.is_empty() { vec![job.save_dir.clone()] } else { self.paths };
        job.save_dir = paths.iter().find(|path| path.is_dir()).cloned().unwrap_or(job.save_dir);
        Ok((paths, self.server.apply(job)?))
    }
}

#[derive(Args)]
pub struct SaveFolder {
    /// The save folder [default: tuned]
    #[arg(value_name = "DIR")]
    folder: Option<PathBuf>,
    /// The same, spelt as for `tune`
    #[arg(long, value_name = "DIR", conflicts_with = "folder")]
    save_dir: Option<PathBuf>,
}

impl SaveFolder {
    pub fn path(self) -> PathBuf {
        self.folder.or(self.save_dir).unwrap_or_else(|| Job::default().save_dir)
    }
}

#[derive(Args)]
pub struct Install {
    #[command(flatten)]
    folder: SaveFolder,
    /// vllm, sglang, vllm-omni or native [default: the one that the files are for]
    #[arg(long)]
    engine: Option<Engine>,
    /// The folder that the engine's variable is to name [default: the one that it names now, or ~/.local/share/tiletune/ENGINE]
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
    /// Put every file into the engine's own package, so that no variable is needed
    #[arg(long, conflicts_with = "to")]
    into_package: bool,
    /// Make the changes to the engine's own package, which otherwise are only listed
    #[arg(long, short)]
    yes: bool,
    /// List every change, and make none
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Take back all that was installed for the engine, and restore its own files
    #[arg(long)]
    pub undo: bool,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    model: Model,
    #[command(flatten)]
    layers: Layers,
    #[command(flatten)]
    server: ServerCommand,
}

impl Install {
    pub fn read(self) -> anyhow::Result<(Job, InstallOptions)> {
        let (mut job, mut options) = (self.machine.job(), InstallOptions::default());
        (job.save_dir, job.engine) = (self.folder.path(), self.engine);
        (options.folder, options.into_package) = (self.to, self.into_package);
        (options.change_package, options.dry_run) = (self.yes, self.dry_run);
        self.model.apply(self.layers, &mut job)?;
        Ok((self.server.apply(job)?, options))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Search")]
pub struct SearchFlags {
    /// The most configs to try for each shape [default: 32 to 96, by family]
    #[arg(long, value_name = "CONFIGS")]
    budget: Option<usize>,
    /// Aim to end within this time, by trying fewer configs. Every final is still held
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    time_limit: Option<Duration>,
    /// Try every config at every batch size
    #[arg(long, conflicts_with = "budget")]
    exhaustive: bool,
    /// Search exhaustively, and record each shape's landscape in this folder for `replay`
    #[arg(long, value_name = "DIR", conflicts_with = "budget")]
    record: Option<PathBuf>,
    /// Measure again what the journal already holds
    #[arg(long)]
    fresh: bool,
    /// Replace entries measured for another model or dtype that has the same file name
    #[arg(long)]
    force: bool,
}

impl SearchFlags {
    pub fn apply(self, mut job: Job) -> Job {
        let search = &mut job.search;
        (search.budget, search.time_limit) = (self.budget, self.time_limit);
        (search.exhaustive, search.record, search.fresh) = (self.exhaustive, self.record, self.fresh);
        job.force = self.force;
        job
    }
}

impl Cli {
    /// Parses a command line, or exits with help or a usage error.
    pub fn read(arguments: impl Iterator<Item = OsString>) -> Self {
        // A negative size is then refused as a value of its flag, and not as an unknown flag.
        let signed = |flag: clap::Arg| {
            let takes_values = flag.get_action().takes_values();
            flag.allow_negative_numbers(takes_values)
        };
        let command = Self::command().mut_subcommands(|command| command.mut_args(signed));
        let (own, server) = server::split(arguments.collect());
        let matches =
            command.try_get_matches_from(respell(&own).into_iter().chain(server)).unwrap_or_else(|mut error| {
                // The parser's tip to put `--` before an unknown flag would make a server's command of it.
                if error.kind() == ErrorKind::UnknownArgument {
                    error.remove(ContextKind::Suggested);
                }
                error.exit()
            });
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }
}
