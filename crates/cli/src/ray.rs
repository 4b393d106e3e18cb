//! `tune --ray`.

use anyhow::Context;
use clap::Args;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use tiletune::Ray;

#[derive(Args)]
#[command(next_help_heading = "Ray")]
pub struct RayFlags {
    /// Run shards as jobs on the Ray cluster with this dashboard, such as http://head:8265. It honours RAY_AUTH_TOKEN
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["shard", "record"])]
    ray: Option<String>,
    /// The number of jobs [default: one for each GPU; for cpu-moe, for each node]
    #[arg(long, value_name = "N", requires = "ray")]
    ray_shards: Option<u32>,
    /// The CPUs that each job reserves [default: an even share of a node's]
    #[arg(long, value_name = "N", requires = "ray")]
    ray_cpus: Option<u32>,
    /// This program on the nodes
    #[arg(long, value_name = "PATH", requires = "ray", default_value = "tiletune")]
    ray_executable: String,
}

impl RayFlags {
    /// The cluster, if one is named, and this process's arguments. From here on the first Ctrl-C stops the cluster's
    /// jobs, and a second ends the process.
    pub fn cluster(self) -> anyhow::Result<Option<(Ray, Vec<String>)>> {
        let Some(address) = self.ray else { return Ok(None) };
        let mut ray = Ray::new(address)?;
        (ray.shards, ray.cpus, ray.executable) = (self.ray_shards, self.ray_cpus, self.ray_executable);
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, ray.stop.clone())?;
            flag::register(signal, ray.stop.clone())?;
        }
        let arguments: Option<_> = std::env::args_os().map(|argument| argument.into_string().ok()).collect();
        Ok(Some((ray, arguments.context("with --ray, every argument must be UTF-8")?)))
    }
}
