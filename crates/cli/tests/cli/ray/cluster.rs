//! A Ray dashboard on the loopback interface, which runs its jobs on this machine as Ray would.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Cursor, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::{Value, json};

use crate::mock::Scenario;
use crate::rig::{Rig, TILETUNE};

pub const TOKEN: &str = "a-test-token";

pub struct Cluster {
    pub address: String,
    state: Arc<Mutex<State>>,
}

pub struct State {
    /// The one node's disk, which the client never sees.
    pub node: Rig,
    pub jobs: Vec<Job>,
    /// This many requests about jobs get a proxy's error.
    pub outage: u32,
    /// This many jobs find no room, and time out before they start.
    pub crowded: usize,
    /// Changes a job's log on its way out.
    pub tamper: fn(String) -> String,
    unplaced: Vec<String>,
    packages: BTreeMap<String, Vec<u8>>,
}

pub struct Job {
    pub request: Value,
    pub process: Child,
    pub stopped: bool,
}

impl Cluster {
    /// One node of 2 GPUs and 6 CPUs, whose mocks follow `scenario`.
    pub fn start(scenario: Scenario) -> Self {
        let (listener, node) = (TcpListener::bind("127.0.0.1:0").unwrap(), Rig::with(scenario));
        fs::create_dir(node.path("bin"))
            .and_then(|()| std::os::unix::fs::symlink(TILETUNE, node.path("bin/tiletune")))
            .unwrap();
        let state = State {
            node,
            jobs: Vec::new(),
            outage: 0,
            crowded: 0,
            tamper: |log| log,
            unplaced: Vec::new(),
            packages: BTreeMap::new(),
        };
        let cluster = Self { address: listener.local_addr().unwrap().to_string(), state: Arc::new(Mutex::new(state)) };
        let state = Arc::downgrade(&cluster.state);
        thread::spawn(move || {
            listener.incoming().flatten().try_for_each(|stream| state.upgrade().map(|state| serve(&stream, &state)))
        });
        cluster
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| {
        head.iter()
            .filter_map(|line| line.split_once(": "))
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|pair| pair.1)
    };
    let mut body = vec![0; header("content-length").map_or(0, |length| length.parse().unwrap())];
    let (Some(first), Ok(())) = (head.first(), reader.read_exact(&mut body)) else { return };
    let words: Vec<_> = first.split([' ', '/', '?']).collect();
    let (status, answer) = match header("authorization") {
        Some(given) if given == format!("Bearer {TOKEN}") => state.lock().unwrap().answer(words[0], &words[3..], body),
        given => (if given.is_some() { 403 } else { 401 }, Value::Null),
    };
    let answer = answer.to_string();
    write!(stream, "HTTP/1.1 {status} -\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{answer}", answer.len()).ok();
}

impl State {
    fn answer(&mut self, method: &str, path: &[&str], body: Vec<u8>) -> (u16, Value) {
        let answer = match (method, path) {
            ("GET", ["version", ..]) => json!({"ray_version": "2.61.0"}),
            ("GET", ["v0", "nodes", ..]) => {
                let node = |state| json!({"state": state, "resources_total": {"CPU": 6.0, "GPU": 2.0}});
                json!({"data": {"result": {"result": [node("ALIVE"), node("DEAD")]}}})
            }
            ("PUT", ["packages", "gcs", name, ..]) => json!(self.packages.insert(format!("gcs://{name}"), body)),
            ("POST", ["jobs", "", ..]) => self.submit(serde_json::from_slice(&body).unwrap()),
            ("GET", _) if self.outage > 0 => {
                self.outage -= 1;
                return (502, Value::Null);
            }
            (_, ["jobs", id, ..]) if self.unplaced.iter().any(|unplaced| unplaced == id) => {
                json!({"status": "FAILED", "error_type": "JOB_SUPERVISOR_ACTOR_START_TIMEOUT"})
            }
            (_, ["jobs", id, action, ..]) => {
                let Some(job) = self.jobs.iter_mut().find(|job| job.request["submission_id"] == *id) else {
                    return (404, Value::Null);
                };
                match (*action, job.process.try_wait().unwrap()) {
                    ("stop", _) => {
                        job.stopped = job.process.kill().and_then(|()| job.process.wait()).is_ok();
                        json!({"stopped": job.stopped})
                    }
                    ("logs", _) => {
                        json!({"logs": (self.tamper)(fs::read_to_string(self.node.path(format!("{id}.log"))).unwrap())})
                    }
                    (_, None) => json!({"status": "RUNNING"}),
                    (_, Some(status)) if status.success() => json!({"status": "SUCCEEDED"}),
                    (_, Some(status)) => {
                        json!({"status": "FAILED", "message": format!("status {}", status.into_raw())})
                    }
                }
            }
            _ => return (404, Value::Null),
        };
        (200, answer)
    }

    fn submit(&mut self, request: Value) -> Value {
        let (id, environment) = (request["submission_id"].as_str().unwrap(), &request["runtime_env"]);
        if self.unplaced.len() < self.crowded {
            self.unplaced.push(id.into());
            return json!({"submission_id": id});
        }
        let package = &self.packages[environment["working_dir"].as_str().unwrap()];
        zip::ZipArchive::new(Cursor::new(package)).unwrap().extract(self.node.path(id)).unwrap();
        let log = File::create(self.node.path(format!("{id}.log"))).unwrap();
        let mut shell = self.node.program("/bin/sh");
        shell.args(["-c", request["entrypoint"].as_str().unwrap()]).current_dir(self.node.path(id));
        shell.envs(
            environment["env_vars"].as_object().unwrap().iter().map(|(name, value)| (name, value.as_str().unwrap())),
        );
        let (process, answer) =
            (shell.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap(), json!({"submission_id": id}));
        self.jobs.push(Job { request, process, stopped: false });
        answer
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}
