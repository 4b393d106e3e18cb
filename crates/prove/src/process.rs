//! A server's processes, none of which outlives its handle or this process.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, PipeWriter, Read, Seek, SeekFrom};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group, test_kill_process_group};

/// The variable that marks a server's descendants, of which some may leave its process group.
const MARK: &str = "TILETUNE_PROOF";
/// How long a server has to end by itself, and then to be gone once it is killed.
const GRACE: Duration = Duration::from_secs(10);
/// Of a log that has run away, only the start and the end are read.
const MOST_LOG_BYTES: u64 = 64 << 20;
pub const POLL: Duration = Duration::from_millis(50);

pub struct Process {
    child: Mutex<Child>,
    group: Pid,
    mark: String,
    log: PathBuf,
    /// A shell that kills the group when the pipe closes, which it does even if this process is killed.
    watchdog: (Child, Option<PipeWriter>),
}

/// A free port below the ephemeral range, since the engines derive others from theirs by adding to it.
pub fn free_port() -> io::Result<u16> {
    let bind = |_| TcpListener::bind((Ipv4Addr::LOCALHOST, fastrand::u16(20000..30000)));
    (0..100).map(bind).find(Result::is_ok).unwrap_or_else(|| bind(0))?.local_addr().map(|address| address.port())
}

impl Process {
    pub fn start(words: &[String], variables: &[(String, OsString)], log: &Path) -> io::Result<Self> {
        let (output, mark) = (File::create(log)?, format!("{:016x}", fastrand::u64(..)));
        let (hangup, mut lifeline) = io::pipe()?;
        let mut watchdog = Command::new("/bin/sh");
        watchdog.args(["-c", "read group && { read _; kill -s KILL -- \"-$group\"; }"]).process_group(0);
        let mut watchdog = watchdog.stdin(hangup).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;

        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).envs(variables.iter().cloned()).env(MARK, &mark).process_group(0);
        let child = command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).spawn();
        let child = child.inspect_err(|_| drop(watchdog.kill().and_then(|()| watchdog.wait())))?;
        io::Write::write_all(&mut lifeline, format!("{}\n", child.id()).as_bytes()).ok();
        let (group, watchdog) = (Pid::from_child(&child), (watchdog, Some(lifeline)));
        Ok(Self { child: Mutex::new(child), group, mark, log: log.to_owned(), watchdog })
    }

    /// How it ended, if it has.
    pub fn ended(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap_or_else(PoisonError::into_inner).try_wait().ok()?
    }

    /// Signals the group, and whatever has left it.
    pub fn signal(&self, signal: Signal) {
        kill_process_group(self.group, signal).ok();
        let marked = format!("{MARK}={}", self.mark);
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Some(pid) = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?)) else {
                continue;
            };
            let variables = fs::read(entry.path().join("environ")).unwrap_or_default();
            if variables.split(|&byte| byte == 0).any(|variable| variable == marked.as_bytes()) {
                kill_process(pid, signal).ok();
            }
        }
    }

    pub fn log(&self) -> String {
        let read = || {
            let (mut file, mut bytes) = (File::open(&self.log)?, Vec::new());
            (&file).take(MOST_LOG_BYTES).read_to_end(&mut bytes)?;
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(1 << 20).max(bytes.len() as u64)))?;
            file.take(MOST_LOG_BYTES).read_to_end(&mut bytes).map(|_| bytes)
        };
        String::from_utf8_lossy(&read().unwrap_or_default()).into_owned()
    }

    fn wait_until(&self, done: impl Fn() -> bool) {
        let start = Instant::now();
        while !done() && start.elapsed() < GRACE {
            thread::sleep(POLL);
        }
    }

    /// Whether a process of the group still runs. One that only waits to be reaped holds no GPU memory.
    fn has_members(&self) -> bool {
        let group = self.group.as_raw_nonzero().to_string();
        let is_member = |entry: fs::DirEntry| {
            let stat = fs::read_to_string(entry.path().join("stat")).unwrap_or_default();
            let fields: Vec<_> = stat.rsplit(')').next().unwrap_or_default().split_whitespace().take(3).collect();
            matches!(fields[..], [state, _, own] if own == group && state != "Z")
        };
        test_kill_process_group(self.group).is_ok()
            && fs::read_dir("/proc").into_iter().flatten().flatten().any(is_member)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::TERM);
        self.wait_until(|| self.ended().is_some());
        self.signal(Signal::KILL);
        // The next server needs the memory that these hold.
        self.wait_until(|| self.ended().is_some() && !self.has_members());
        let (watchdog, lifeline) = &mut self.watchdog;
        watchdog.kill().and_then(|()| watchdog.wait()).ok();
        lifeline.take();
    }
}
