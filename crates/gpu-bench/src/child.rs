//! Child processes that speak JSON lines.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::{Ask, Reply};

/// A child that ends when its standard input closes, so that it cannot outlive this process.
pub(crate) struct Child {
    process: process::Child,
    lines: Receiver<String>,
    last_words: Option<JoinHandle<Option<String>>>,
}

/// Why there was no answer.
#[derive(Debug, thiserror::Error)]
pub(crate) enum NoAnswer {
    #[error("it gave no answer in time")]
    Late,
    #[error("{0}")]
    Ended(String),
    /// By a signal that comes from outside, such as the memory killer's.
    #[error("it was killed ({0})")]
    Killed(ExitStatus),
}

impl Child {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        // In a group of its own, Ctrl-C does not reach the child, whose death would be recorded against a candidate.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(command, 0);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (stdout, stderr) = process.stdout.take().zip(process.stderr.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || text_lines(stdout).try_for_each(|line| sender.send(line)));
        let last_words = Some(thread::spawn(move || text_lines(stderr).filter(|line| !line.is_empty()).last()));
        Ok(Self { process, lines, last_words })
    }

    /// A child that cannot be written to has ended, which `receive` reports.
    pub fn send(&mut self, message: &impl Serialize) {
        if let (Some(stdin), Ok(mut line)) = (&mut self.process.stdin, serde_json::to_vec(message)) {
            line.push(b'\n');
            stdin.write_all(&line).ok();
        }
    }

    /// The next answer. Other lines are a library's chatter.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: Duration) -> Result<T, NoAnswer> {
        let deadline = Instant::now() + limit;
        loop {
            match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => match serde_json::from_str(&line) {
                    Ok(answer) => return Ok(answer),
                    Err(_) => continue,
                },
                Err(RecvTimeoutError::Timeout) => return Err(NoAnswer::Late),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        let status = match self.process.wait() {
            Ok(status) if was_killed(status) => return Err(NoAnswer::Killed(status)),
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        };
        Err(NoAnswer::Ended(match self.last_words.take().and_then(|reader| reader.join().ok()?) {
            Some(words) => format!("{words} ({status})"),
            None => status,
        }))
    }
}

#[cfg(unix)]
fn was_killed(status: ExitStatus) -> bool {
    const HUP_INT_KILL_TERM: [i32; 4] = [1, 2, 9, 15];
    std::os::unix::process::ExitStatusExt::signal(&status).is_some_and(|signal| HUP_INT_KILL_TERM.contains(&signal))
}

#[cfg(not(unix))]
fn was_killed(_: ExitStatus) -> bool {
    false
}

fn text_lines(pipe: impl io::Read) -> impl Iterator<Item = String> {
    BufReader::new(pipe).split(b'\n').map_while(Result::ok).map(|line| String::from_utf8_lossy(&line).into_owned())
}

impl Drop for Child {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

/// Something that answers for a GPU.
pub(crate) trait Link: Send {
    fn ask(&mut self, ask: &Ask, limit: Duration) -> Result<Reply, NoAnswer>;
}

impl Link for Child {
    fn ask(&mut self, ask: &Ask, limit: Duration) -> Result<Reply, NoAnswer> {
        self.send(ask);
        self.receive(limit)
    }
}
