//! Progress on standard error: bars on a terminal, and plain lines anywhere else.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tiletune::{Event, Plan, Report, Timeline};

use crate::text;

/// A log gets a line for a task no more often than this.
const LINE_EVERY: Duration = Duration::from_secs(5);
const STEPS: f64 = 1000.0;

/// Writes to standard error. A closed terminal or a full log is no reason to end a run.
pub fn say(text: &str) {
    anstream::stderr().write_all(text.as_bytes()).ok();
}

#[derive(Default)]
pub struct Progress {
    bars: MultiProgress,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: HashMap<String, Running>,
    said: HashSet<String>,
    finished: usize,
    total: usize,
    /// When the work began, and the forecast in seconds.
    started: Option<(Instant, f64)>,
}

struct Running {
    bar: ProgressBar,
    last_line: Option<Instant>,
    done: f64,
}

impl State {
    /// The seconds that the whole run still needs.
    fn left_s(&self) -> f64 {
        let done =
            (self.finished as f64 + self.running.values().map(|task| task.done).sum::<f64>()) / self.total as f64;
        self.started.map_or(0.0, |(start, expected_s)| left_s(done, start.elapsed().as_secs_f64(), expected_s))
    }
}

/// The forecast counts at first, and the pace so far once a third is done.
fn left_s(done: f64, elapsed_s: f64, expected_s: f64) -> f64 {
    let trust = (3.0 * done).min(1.0);
    (1.0 - done) * ((1.0 - trust) * expected_s + trust * elapsed_s / done.max(f64::EPSILON))
}

impl Progress {
    fn say(&self, line: &str) {
        self.bars.suspend(|| say(line));
    }

    pub fn show(&self, event: Event) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        match event {
            Event::Started { plan, expected_s, .. } => {
                state.finished = 0;
                (state.total, state.started) = (plan.tasks.len(), Some((Instant::now(), expected_s)));
                self.remark(&mut state, plan);
                self.say(&format!(
                    "{}, which should take about {}\n",
                    text::count(state.total, "task"),
                    text::duration(expected_s)
                ));
            }
            Event::Progress { task, phase, done, .. } => {
                let new = || Running { bar: self.bar(task.to_string()), last_line: None, done };
                state.running.entry(task.to_string()).or_insert_with(new).done = done;
                let left = format!("about {} left in all", text::duration(state.left_s()));
                let Some(Running { bar, last_line, .. }) = state.running.get_mut(&task.to_string()) else { return };
                if !self.bars.is_hidden() {
                    bar.set_position((STEPS * done) as u64);
                    bar.set_message(format!("{phase}, {left}"));
                } else if last_line.is_none_or(|last| last.elapsed() > LINE_EVERY) {
                    *last_line = Some(Instant::now());
                    self.say(&format!("{task}: {phase}, {:.0}%, {left}\n", 100.0 * done));
                }
            }
            Event::Finished(report) => {
                state.running.remove(&report.task.to_string());
                state.finished += 1;
                self.say(&format!(
                    "[{}/{}] {}: {}\n",
                    state.finished,
                    state.total,
                    report.task,
                    text::run::outcome(report)
                ));
            }
            Event::Warning(warning) => self.say(&format!("{} {warning}\n", text::paint(text::DOUBTFUL, "warning:"))),
            Event::Step(step) => self.say(&format!("{step}\n")),
            _ => {}
        }
    }

    /// Says what a plan skips and assumes, but nothing twice.
    fn remark(&self, state: &mut State, plan: &Plan) {
        let remarks = text::run::remarks(plan);
        remarks
            .split_inclusive('\n')
            .filter(|line| state.said.insert(line.to_string()))
            .for_each(|line| self.say(line));
    }

    fn bar(&self, title: String) -> ProgressBar {
        let style = ProgressStyle::with_template("{prefix} {bar:24} {msg}").expect("the template is valid");
        self.bars.add(
            ProgressBar::new(STEPS as u64).with_style(style).with_prefix(title).with_finish(ProgressFinish::AndClear),
        )
    }

    /// Says what has come up on the way, and where the time went.
    pub fn finish(&self, Report { plan, timeline, .. }: &Report) {
        self.remark(&mut self.state.lock().unwrap_or_else(PoisonError::into_inner), plan);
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

#[cfg(test)]
mod tests {
    use super::left_s;

    #[test]
    fn time_left_moves_from_the_forecast_to_the_pace() {
        assert_eq!([left_s(0.0, 3.0, 60.0), left_s(0.5, 100.0, 60.0), left_s(1.0, 200.0, 60.0)], [60.0, 100.0, 0.0]);
    }
}
