//! Progress on standard error: bars on a terminal, and plain lines anywhere else.

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tiletune::{Event, Timeline};

use crate::text;

/// A log gets a line for a task no more often than this.
const LINE_EVERY: Duration = Duration::from_secs(5);
const STEPS: f64 = 1000.0;

/// Writes to standard error. A closed terminal or a full log is no reason to end a run.
pub fn say(text: &str) {
    io::stderr().write_all(text.as_bytes()).ok();
}

#[derive(Default)]
pub struct Progress {
    bars: MultiProgress,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each running task's bar, and when it last had a line.
    running: HashMap<String, (ProgressBar, Option<Instant>)>,
    finished: usize,
    total: usize,
}

impl Progress {
    fn say(&self, line: &str) {
        self.bars.suspend(|| say(line));
    }

    pub fn show(&self, event: Event) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        match event {
            Event::Started { plan, expected_s, .. } => {
                state.total = plan.tasks.len();
                self.say(&text::remarks(plan));
                self.say(&format!(
                    "{}, which should take about {}\n",
                    text::count(state.total, "task"),
                    text::duration(expected_s)
                ));
            }
            Event::Progress { task, phase, done, .. } => {
                let (bar, last_line) =
                    state.running.entry(task.to_string()).or_insert_with(|| (self.bar(task.to_string()), None));
                if io::stderr().is_terminal() {
                    bar.set_position((STEPS * done) as u64);
                    bar.set_message(phase);
                } else if last_line.is_none_or(|last| last.elapsed() > LINE_EVERY) {
                    *last_line = Some(Instant::now());
                    self.say(&format!("{task}: {phase}, {:.0}%\n", 100.0 * done));
                }
            }
            Event::Finished(report) => {
                state.running.remove(&report.task.to_string());
                state.finished += 1;
                self.say(&format!("[{}/{}] {}: {}\n", state.finished, state.total, report.task, text::outcome(report)));
            }
            Event::Warning(warning) => self.say(&format!("warning: {warning}\n")),
            _ => {}
        }
    }

    fn bar(&self, title: String) -> ProgressBar {
        let style = ProgressStyle::with_template("{prefix} {bar:24} {msg}, {eta} left").expect("the template is valid");
        self.bars.add(
            ProgressBar::new(STEPS as u64).with_style(style).with_prefix(title).with_finish(ProgressFinish::AndClear),
        )
    }

    /// Says where the time went.
    pub fn finish(&self, timeline: &Timeline) {
        let &Timeline { elapsed_s, preparing_s, waiting_s, measuring_s, compile_core_s, compiled, cached, .. } =
            timeline;
        let mut line =
            format!("took {elapsed_s:.1} s: {preparing_s:.1} s on data and references, {measuring_s:.1} s measuring");
        if compiled + cached > 0 {
            line += &format!(
                ", {waiting_s:.1} s waiting for binaries ({compiled} compiled in {compile_core_s:.0} core-seconds, {cached} cached)"
            );
        }
        self.say(&(line + "\n"));
    }
}
