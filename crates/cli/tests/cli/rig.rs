//! A scratch folder to run `tiletune` in, with the mocks in place and nothing inherited from the environment.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use tempfile::TempDir;

use crate::mock::{self, Deed, Scenario};

pub const TILETUNE: &str = env!("CARGO_BIN_EXE_tiletune");
/// A small job on the mock GPU, and its file.
pub const W8A8: &str = "w8a8-block --shape 512x1024 --batch-size 16,512 --budget 12";
pub const W8A8_FILE: &str = "N=512,K=1024,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128,128].json";
/// Where vLLM keeps its W8A8 files.
pub const DENSE: &str = "vllm/model_executor/layers/quantization/utils/configs";
/// A toy layer on the real processor.
pub const CPU: &str = "cpu-moe --expert_num 4 --hidden_size 128 --intermediate_size 64 --num_experts_per_tok 2 \
                       --layer_num 1 --test_iter 3 --threads 1";

/// The source whose binary a run wants in its cache. Putting one there spares the tests NVRTC.
const HARNESS: &str = concat!(
    include_str!("../../../../kernels/harness/elements.cuh"),
    include_str!("../../../../kernels/harness/data.cu"),
    include_str!("../../../../kernels/harness/reference.cu"),
);

pub struct Rig(TempDir);

impl Rig {
    pub fn new() -> Self {
        Self::with(Scenario::default())
    }

    pub fn with(scenario: Scenario) -> Self {
        let rig = Self(tempfile::tempdir().unwrap());
        rig.stage(scenario);
        rig.write("vllm/__init__.py", "");
        let binary =
            r#"{"Ok":{"symbol":"","threads":0,"shared_bytes":0,"scratch_pointers":0,"descriptors":[],"compile_s":0}}"#;
        let entry = format!("{binary}\n");
        let name = format!("cache/tiletune/harness/sm90-{}.bin", mock::sha256(HARNESS.as_bytes()));
        rig.write(&name, format!("{}\n{entry}", mock::sha256(entry.as_bytes())));
        rig
    }

    /// Changes what the mocks do from the next run on.
    pub fn stage(&self, scenario: Scenario) {
        self.write("scenario.json", serde_json::to_string(&scenario).unwrap());
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// A program in the rig's folder and environment, where `python3` is the mock.
    pub fn program(&self, program: &str) -> Command {
        fs::create_dir_all(self.path("bin")).unwrap();
        std::os::unix::fs::symlink(mock::CHILD, self.path("bin/python3")).ok();
        for engine in ["bin/vllm", "bin/sglang"] {
            std::os::unix::fs::symlink(mock::SERVER, self.path(engine)).ok();
        }
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).env_clear().stdin(Stdio::null());
        command.env("PATH", self.path("bin")).env("HOME", self.0.path()).env("XDG_CACHE_HOME", self.path("cache"));
        command.env("HF_HUB_OFFLINE", "1").env("TILETUNE_WORKER", mock::CHILD);
        command.env("MOCK_FOLDER", self.0.path()).env("MOCK_EXECUTABLE", env::current_exe().unwrap());
        command
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(TILETUNE);
        command.args(arguments.split_whitespace());
        command
    }

    pub fn run(&self, arguments: &str) -> Ran {
        Ran::of(&mut self.command(arguments))
    }

    /// The `--json` output of a command that must succeed.
    pub fn json(&self, arguments: &str) -> Value {
        self.run(&format!("--json {arguments}")).succeeded().json()
    }

    /// What the mocks have done since the last call.
    pub fn take_deeds(&self) -> Vec<Deed> {
        let log = fs::read_to_string(self.path("deeds.jsonl")).unwrap_or_default();
        fs::remove_file(self.path("deeds.jsonl")).ok();
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// The text of every file below a folder that has this extension, by relative path.
    pub fn files(&self, folder: &str, extension: &str) -> BTreeMap<String, String> {
        let root = self.path(folder);
        let wanted = walk(&root).into_iter().filter(|path| path.extension().is_some_and(|own| own == extension));
        let name = |path: &Path| path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
        wanted.map(|path| (name(&path), fs::read_to_string(path).unwrap())).collect()
    }

    /// Each config file's top-level keys.
    pub fn keys(&self, folder: &str) -> BTreeMap<String, Vec<String>> {
        let keys =
            |text: &str| serde_json::from_str::<Value>(text).unwrap().as_object().unwrap().keys().cloned().collect();
        self.files(folder, "json").into_iter().map(|(name, text)| (name, keys(&text))).collect()
    }
}

pub fn walk(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { walk(&path) } else { vec![path] }).collect()
}

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl From<Output> for Ran {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        Self { code: status.code(), out: String::from_utf8(stdout).unwrap(), err: String::from_utf8(stderr).unwrap() }
    }
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{}", self.err);
        self
    }

    /// It ended with this code, and an error line that has these words.
    #[track_caller]
    pub fn failed(self, code: i32, words: &str) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.err);
        let said = self.err.lines().any(|line| line.starts_with("error: ") && line.contains(words));
        assert!(said, "no error has {words:?} in:\n{}", self.err);
        self
    }

    /// The same, and that line is all that it printed, but for the argument parser's pointer to the help.
    #[track_caller]
    pub fn refused(self, code: i32, words: &str) {
        let Self { out, err, .. } = self.failed(code, words);
        assert_eq!(
            (out.as_str(), err.lines().filter(|line| !line.is_empty() && !line.contains("'--help'")).count()),
            ("", 1),
            "{err}"
        );
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{self:?}"))
    }
}

/// A command in a process group of its own, as a shell would start it. It does not outlive a failing test.
pub struct Running(Option<Child>);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(Some(command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()))
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.0.as_ref().unwrap())
    }

    pub fn has_ended(&self) -> bool {
        !is_alive(self.pid().as_raw_nonzero().get())
    }

    /// Signals the whole group, as a terminal does.
    pub fn signal(self, signal: Signal) -> Ran {
        kill_process_group(self.pid(), signal).unwrap();
        self.wait()
    }

    pub fn wait(mut self) -> Ran {
        self.0.take().unwrap().wait_with_output().unwrap().into()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}

/// The fields of a process's `stat` from its state on, unless it is gone.
pub fn stat(pid: i32) -> Option<Vec<String>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(')')?.1.split_whitespace().map(str::to_owned).collect())
}

pub fn processes() -> impl Iterator<Item = i32> {
    fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

pub fn is_alive(pid: i32) -> bool {
    stat(pid).is_some_and(|fields| !["Z", "X"].contains(&fields[0].as_str()))
}

/// The limit only turns a hang into a failure.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(240), "gave up waiting until {what}");
        thread::sleep((start.elapsed() / 100).max(Duration::from_micros(500)).min(Duration::from_millis(50)));
    }
}

pub fn wait_for_mocks_to_end(deeds: &[Deed]) {
    let alive = |deed: &Deed| matches!(deed, Deed::Started { pid } if is_alive(*pid));
    wait_until("no child is left", || !deeds.iter().any(alive));
}

/// The tiles of each request that the mock GPU got.
pub fn measured(deeds: &[Deed]) -> Vec<&[String]> {
    deeds
        .iter()
        .filter_map(|deed| if let Deed::Measured { tiles, .. } = deed { Some(&tiles[..]) } else { None })
        .collect()
}

pub fn compiled(deeds: &[Deed]) -> Vec<&str> {
    deeds.iter().filter_map(|deed| if let Deed::Compiled { tile } = deed { Some(&tile[..]) } else { None }).collect()
}

/// The mocks' name for a W8A8 entry.
pub fn tile(entry: &Value) -> String {
    entry.as_object().unwrap().values().map(Value::to_string).collect::<Vec<_>>().join("/")
}

#[track_caller]
pub fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

/// One field of each item of a list.
pub fn column(list: &Value, field: &str) -> Value {
    items(list).iter().map(|item| item[field].clone()).collect()
}

pub fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap()
}

pub fn variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("{name} is not set")).into()
}

pub fn nvrtc_folder() -> PathBuf {
    let mut files = walk(&variable("TILETUNE_TEST_PYTHON").ancestors().nth(2).unwrap().join("lib")).into_iter();
    files.find(|file| file.ends_with("libnvrtc.so.13")).unwrap().parent().unwrap().into()
}
