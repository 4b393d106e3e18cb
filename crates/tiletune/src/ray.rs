//! Tuning on a Ray cluster.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::{env, fs, io};

use tiletune_ray::Cluster;

use crate::families::FAMILIES;
use crate::{Error, Event, Job, Report};

/// A Ray cluster to tune on. Start from [`Ray::new`] and set fields.
#[derive(Clone)]
#[non_exhaustive]
pub struct Ray {
    /// The dashboard, such as `http://head:8265`.
    pub address: String,
    /// Sent as a bearer token.
    pub token: Option<String>,
    /// The number of jobs. By default, one for each of the cluster's GPUs; for `cpu-moe`, one for each node.
    pub shards: Option<u32>,
    /// The CPUs that a job reserves, and compiles or computes on. By default, an even share of a node's.
    pub cpus: Option<u32>,
    /// The program on the nodes. Given the one argument `ray-job`, it must call [`Ray::serve`].
    pub executable: String,
    /// Setting this, from any thread or a signal handler, stops the jobs and ends [`Ray::tune`] with an error.
    pub stop: Arc<AtomicBool>,
}

impl Ray {
    /// Takes the token from where Ray's own client does: `RAY_AUTH_TOKEN`, the file at `RAY_AUTH_TOKEN_PATH` or, when
    /// `RAY_AUTH_MODE` is `token`, `~/.ray/auth_token`.
    pub fn new(address: impl Into<String>) -> Result<Self, Error> {
        let variable = |name| env::var(name).ok().filter(|value| !value.trim().is_empty());
        let named = variable("RAY_AUTH_TOKEN_PATH").map(|path| {
            fs::read_to_string(&path).map_err(|cause| Error::new(format!("cannot read the Ray token {path}: {cause}")))
        });
        let usual = || {
            variable("RAY_AUTH_MODE").filter(|mode| mode.eq_ignore_ascii_case("token"))?;
            fs::read_to_string(env::home_dir()?.join(".ray/auth_token")).ok()
        };
        let token = variable("RAY_AUTH_TOKEN").map(Ok).or(named).transpose()?.or_else(usual);
        Ok(Self {
            address: address.into(),
            token: token.map(|token| token.trim().to_owned()),
            shards: None,
            cpus: None,
            executable: "tiletune".into(),
            stop: Arc::default(),
        })
    }

    /// Does what [`tune`](crate::tune) does, in shards on the cluster, and merges each task into the job's save folder
    /// as it ends. A shard that fails is tried three times in all.
    ///
    /// `arguments` are whatever the nodes' [`Ray::serve`] needs to make this same `job`.
    pub fn tune(&self, job: &Job, arguments: &[String], events: &(dyn Fn(Event) + Sync)) -> Result<Report, Error> {
        let Self { address, token, shards, cpus, executable, stop } = self;
        let cluster = Cluster { address, token: token.as_deref(), shards: *shards, cpus: *cpus, executable, stop };
        tiletune_ray::tune(FAMILIES, &cluster, job, arguments, events)
    }

    /// The whole of a job on a node: does the shard that the current folder describes, and reports to `log`, which
    /// must be standard output. `parse` turns the `arguments` of [`Ray::tune`] into the job.
    pub fn serve(
        parse: impl FnOnce(&[String]) -> Result<Job, Error>,
        log: &mut (dyn io::Write + Send),
    ) -> Result<(), Error> {
        tiletune_ray::serve(FAMILIES, parse, log)
    }
}
