//! A GPU worker, a Python and servers whose answers follow from a [`Scenario`] alone.
//!
//! A mock binary is the name of its tile, and a mock time is a hash of that name. All the mocks are this test executable,
//! which `child.sh` starts with one test selected.

mod python;
mod rival;
mod server;
mod worker;

use std::io::{self, BufRead, Write};
use std::path::PathBuf;
use std::sync::mpsc;
use std::{env, fs, process, thread};

use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::rig::Rig;
pub use server::Conduct;

pub const CHILD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/mock/child.sh");
pub const SERVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/mock/server.sh");
pub const H100: &str = "NVIDIA H100 80GB HBM3";
/// vLLM's default W8A8 tile. The mock makes it slower than any other.
pub const DEFAULT_TILE: &str = "64/128/128/32/4/2";

#[derive(Clone, Serialize, Deserialize)]
pub struct Scenario {
    pub gpus: Vec<String>,
    /// GPU memory that another process holds.
    pub others_gib: u64,
    /// The worker's own complaint about the driver.
    pub driver_error: Option<String>,
    /// The dynamic loader's.
    pub loader_error: Option<String>,
    pub triton: Option<String>,
    /// The engine kernel's source.
    pub kernel: String,
    pub run_faults: Vec<(Victims, Fault)>,
    pub compile_faults: Vec<(Victims, Fault)>,
    pub rival: Rival,
    /// The untouched server, and the tuned one.
    pub servers: [Conduct; 2],
    /// Whether a server starts a process outside its group.
    pub stray: bool,
}

/// The engine's own kernels.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rival {
    pub experts: String,
    /// Their time over the tuned kernel's, in decode and in prefill.
    pub times: [f64; 2],
    pub difference: f64,
    pub refusal: Option<String>,
    pub import_error: Option<String>,
}

impl Default for Rival {
    fn default() -> Self {
        Self { experts: "TRITON".into(), times: [0.8, 0.5], difference: 0.03, refusal: None, import_error: None }
    }
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            gpus: vec![H100.into()],
            others_gib: 0,
            driver_error: None,
            loader_error: None,
            triton: Some("3.6.0".into()),
            kernel: "first".into(),
            run_faults: Vec::new(),
            compile_faults: Vec::new(),
            rival: Rival::default(),
            servers: [Conduct::Quick; 2],
            stray: false,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Victims {
    Tile(String),
    /// One tile in this many, by hash, but never the default.
    OneIn(u64),
    All,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Fault {
    /// The process ends by itself, as on a panic.
    Crash,
    /// The process is ended, as by the memory killer.
    Killed,
    Hang,
    OutOfMemory,
    /// A sticky CUDA error, or an error in a compiler pass.
    Error,
    /// The output differs from the reference.
    Wrong,
}

/// A line of the mocks' log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Deed {
    Started { pid: i32 },
    Compiled { tile: String },
    Measured { gpu: u64, task: String, tiles: Vec<String> },
    Rival(Value),
    Requested { model: String },
}

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes)[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn hash(text: &str) -> u64 {
    u64::from_str_radix(&sha256(text.as_bytes())[..12], 16).unwrap()
}

/// The fault of a tile, unless it is one that leaves no process to ask.
fn strike(faults: &[(Victims, Fault)], tile: &str) -> Option<Fault> {
    let hit = |victims: &Victims| match victims {
        Victims::Tile(victim) => victim == tile,
        Victims::OneIn(count) => tile != DEFAULT_TILE && hash(&format!("{count} {tile}")).is_multiple_of(*count),
        Victims::All => true,
    };
    match faults.iter().find(|(victims, _)| hit(victims))?.1 {
        Fault::Crash => {
            eprintln!("the mock gave up");
            process::exit(101)
        }
        Fault::Killed => kill_process(getpid(), Signal::KILL).unwrap(),
        Fault::Hang => {}
        fault => return Some(fault),
    }
    loop {
        thread::park();
    }
}

fn folder() -> PathBuf {
    env::var_os("MOCK_FOLDER").unwrap().into()
}

fn log(deed: &Deed) {
    let mut file = fs::File::options().create(true).append(true).open(folder().join("deeds.jsonl")).unwrap();
    // This fails when a test has filled the disk.
    file.write_all(format!("{}\n", serde_json::json!(deed)).as_bytes()).ok();
}

/// Answers line by line. Like the real children, it ends when its input does, whatever it is doing.
fn serve(mut answer: impl FnMut(&Value) -> Value) {
    log(&Deed::Started { pid: getpid().as_raw_nonzero().get() });
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        io::stdin().lock().lines().map_while(Result::ok).try_for_each(|line| sender.send(line)).ok();
        process::exit(0);
    });
    for line in lines {
        println!("{}", answer(&serde_json::from_str(&line).unwrap()));
    }
}

#[test]
fn the_test_executable_can_act_as_a_child() {
    if let Ok(role) = env::var("MOCK_ROLE") {
        let scenario = serde_json::from_slice(&fs::read(folder().join("scenario.json")).unwrap()).unwrap();
        match role.as_str() {
            "worker" => worker::act(&scenario),
            "rival" => rival::act(&scenario),
            "server" => server::act(&scenario),
            command => python::act(&scenario, command),
        }
        process::exit(0);
    }
    let plan = Rig::new().json("plan w8a8-block --shape 512x512");
    assert_eq!(plan["tasks"][0]["engine"], "vllm");
    assert!(plan["tasks"][0]["file"].as_str().unwrap().contains("NVIDIA_H100_80GB_HBM3"));
}
