//! Tuning on a Ray cluster: each shard is a Ray job, reached only through the Jobs REST API.
//!
//! A job's command line is a constant. What it is to do goes up in its working folder, with a copy of the save folder,
//! and each task's file and journal come back in its log as the task ends. So no disk is shared, no argument meets a
//! shell, and a job that dies loses only the task in hand.

mod client;
mod node;
mod parcel;
mod watch;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::{env, fs, io};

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
        job.validate()?;
        if job.shard.is_some() || job.search.record.is_some() {
            return Err(Error::usage("--ray makes its own shards and records no landscape; drop --shard and --record"));
        }
        for (flag, count) in [("--ray-shards", self.shards), ("--ray-cpus", self.cpus)] {
            if let Some(count) = count.filter(|count| !(1..=1024).contains(count)) {
                return Err(Error::usage(format!("{flag} has {count}, but takes a number from 1 to 1024")));
            }
        }
        watch::run(self, job, arguments, events)
    }

    /// The whole of a job on a node: does the shard that the current folder describes, and reports to `log`, which
    /// must be standard output. `parse` turns the `arguments` of [`Ray::tune`] into the job.
    pub fn serve(
        parse: impl FnOnce(&[String]) -> Result<Job, Error>,
        log: &mut (dyn io::Write + Send),
    ) -> Result<(), Error> {
        node::serve(parse, log)
    }
}
