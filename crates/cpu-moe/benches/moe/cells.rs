//! The cells that speed is judged on, and our layer's time in each.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use tiletune_cpu_moe::{Config, Path, Quant, Shape, Task, processor_name};
use tiletune_tune::Effort;
use tiletune_tunecfg::{ConfigFile, Engine, Layout, Table};

use crate::{digits, print_header, time};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Model {
    /// Qwen3-30B-A3B.
    Qwen,
    /// DeepSeek-V3, cut to 32 experts.
    Dsv3,
}

impl Model {
    pub fn shape(self) -> Result<Shape> {
        Ok(match self {
            Self::Qwen => Shape::new(128, 2048, 768, 8)?,
            Self::Dsv3 => Shape::new(32, 7168, 2048, 8)?,
        })
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Qwen => "Qwen3-30B-A3B",
            Self::Dsv3 => "DeepSeek-V3/32",
        }
    }
}

#[derive(Parser)]
pub struct Cells {
    #[arg(long, value_delimiter = ',', default_value = "qwen,dsv3")]
    pub model: Vec<Model>,
    #[arg(long, value_delimiter = ',', default_value = "int8,int4")]
    pub quant: Vec<Quant>,
    #[arg(long, value_delimiter = ',', default_value = "1,32,1024")]
    pub qlen: Vec<u32>,
    #[arg(long, default_value_t = 2)]
    pub threads: usize,
    /// Forces an instruction-set path.
    #[arg(long)]
    path: Option<Path>,
    /// A save folder with a tuned file for each model and quantisation. Without it, the default config is timed.
    #[arg(long)]
    pub tuned: Option<PathBuf>,
}

/// One model in one quantisation.
pub struct Subject {
    pub task: Task,
    table: Table<Config>,
}

impl Subject {
    pub fn config(&self, tokens: u32) -> Config {
        let mut config = self.table.lookup(tokens).copied().unwrap_or_else(|| self.task.default_config());
        config.path = self.task.path.unwrap_or(config.path);
        config
    }
}

impl Cells {
    pub fn subject(&self, model: Model, quant: Quant) -> Result<Subject> {
        let mut task = Task::new(model.shape()?, quant);
        (task.threads, task.path) = (self.threads, self.path);
        let mut table = Table::new();
        if let Some(folder) = &self.tuned {
            let file =
                ConfigFile::read(folder.join(task.file_name().path(Engine::Native, &processor_name(), None)?))?;
            table = file.table(None).map(Table::to_typed).transpose()?.unwrap_or_default();
        }
        Ok(Subject { task, table })
    }

    pub fn max_tokens(&self) -> u32 {
        self.qlen.iter().copied().max().unwrap_or(1)
    }

    pub fn describe(&self) -> String {
        let configs = if self.tuned.is_some() { "tuned" } else { "default" };
        format!("{}, {} threads, {configs} configs", processor_name(), self.threads)
    }
}

pub fn run(cells: &Cells) -> Result<()> {
    println!("{}\n", cells.describe());
    print_header(&["Model", "Weights", "Tokens", "ms", "GB/s", "GOP/s", "Error"]);
    for &model in &cells.model {
        for &quant in &cells.quant {
            let subject = cells.subject(model, quant)?;
            let mut bench = subject.task.bench(cells.max_tokens())?;
            for &tokens in &cells.qlen {
                let timing = time(&mut bench, subject.config(tokens), tokens, Effort::Final)?;
                let rates = subject.task.rates(tokens, timing.median_us);
                let figures = [timing.median_us / 1e3, rates.gb_per_s, rates.gop_per_s].map(digits).join(" | ");
                println!("| {} | {quant} | {tokens} | {figures} | {:.3} |", model.title(), timing.error);
            }
        }
    }
    Ok(())
}
