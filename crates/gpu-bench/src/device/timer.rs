//! The sampling loop: check each candidate once, then time the survivors in turn.

use std::time::Duration;

use tiletune_launch::driver::Failure;
use tiletune_tune::Timing;

use super::driver::{Device, Graph};
use super::launch::Kernels;
use super::memory::Memory;
use super::reference::References;
use crate::protocol::{Candidate, Measure, Reading};

/// A kernel shorter than this gets an untimed launch ahead of each sample, which loads its code and its activations as
/// a server's earlier layers would have.
const WARM_UP_BELOW_US: f64 = 300.0;

/// Back to back, large products reach the power limit within milliseconds, and the clock then swings by a tenth and more.
/// So the GPU rests after such a sample for as long as it took. After a short one, the host's own delay is rest enough.
const RESTS_ABOVE_US: f64 = 150.0;
const LONGEST_REST: Duration = Duration::from_millis(20);

/// While readings spread by more than this, rounds are added, up to so many times as many.
const STEADY_SPREAD: f64 = 0.01;
const MOST_ROUNDS_FACTOR: u32 = 3;

pub fn measure(
    device: &Device,
    memory: &Memory,
    references: &References,
    kernels: &mut Kernels,
    measure: &Measure,
) -> Result<Vec<Reading>, Failure> {
    kernels.load(measure.candidates.iter().flat_map(|candidate| &candidate.launches))?;
    let timer = Timer { device, memory, references, kernels, rests: measure.rests };
    let mut readings = Vec::new();
    let mut running = Vec::new();
    for (index, candidate) in measure.candidates.iter().enumerate() {
        let mut reading = match timer.checked_launch(candidate) {
            Err(failure) if failure.refusal => Reading::Refused(failure.to_string()),
            reading => reading?,
        };
        if let Reading::Timed { samples_us, .. } = &mut reading {
            let first_us = samples_us[0];
            if measure.turns * measure.rounds > 1 && measure.drop_above_us.is_none_or(|bar| first_us <= bar) {
                samples_us.clear();
                running.push((index, timer.graph(candidate, measure.turns, first_us < WARM_UP_BELOW_US)?));
            }
        }
        readings.push(reading);
    }

    // The order changes from round to round, so that a drifting clock favours nobody.
    let mut random = fastrand::Rng::with_seed(0);
    for round in 0..MOST_ROUNDS_FACTOR * measure.rounds {
        if round >= measure.rounds && (measure.rounds == 1 || readings.iter().all(is_steady)) {
            break;
        }
        random.shuffle(&mut running);
        for (index, graph) in &running {
            if let Reading::Timed { samples_us, .. } = &mut readings[*index] {
                samples_us.push(timer.time(graph)? / f64::from(measure.turns));
            }
        }
    }
    Ok(readings)
}

fn is_steady(reading: &Reading) -> bool {
    let Reading::Timed { samples_us, .. } = reading else { return true };
    let (least, most) = samples_us.iter().fold((f64::MAX, 0.0_f64), |(least, most), &us| (least.min(us), most.max(us)));
    let timing = Timing::from_samples(samples_us, 0.0);
    // A robust spread hides a clock that has only just begun to fall.
    timing.spread_us <= STEADY_SPREAD * timing.median_us && most <= least * (1.0 + 4.0 * STEADY_SPREAD)
}

struct Timer<'a> {
    device: &'a Device,
    memory: &'a Memory,
    references: &'a References,
    kernels: &'a Kernels,
    rests: bool,
}

impl Timer<'_> {
    fn time(&self, graph: &Graph) -> Result<f64, Failure> {
        let time_us = self.device.time(graph)?;
        if self.rests && time_us > RESTS_ABOVE_US {
            std::thread::sleep(Duration::from_secs_f64(1e-6 * time_us).min(LONGEST_REST));
        }
        Ok(time_us)
    }

    fn graph(&self, candidate: &Candidate, turns: u32, warm_up: bool) -> Result<Graph, Failure> {
        let enqueue = |turns| self.kernels.enqueue(self.device, self.memory, &candidate.launches, turns);
        self.device.timed_graph(|| enqueue(turns..turns + u32::from(warm_up)), || enqueue(0..turns))
    }

    /// One launch onto poisoned outputs, timed and compared with the reference.
    fn checked_launch(&self, candidate: &Candidate) -> Result<Reading, Failure> {
        for (name, len) in &candidate.written {
            self.memory.reset(self.device, name, *len)?;
        }
        let first_us = self.time(&self.graph(candidate, 1, false)?)?;
        let mut error = 0.0_f64;
        for check in &candidate.checks {
            match self.references.compare(self.device, self.memory, check)? {
                Ok(its_error) => error = error.max(its_error),
                Err(reason) => return Ok(Reading::Wrong(reason)),
            }
        }
        let (registers, local_bytes) = self.kernels.resources(&candidate.launches)?;
        Ok(Reading::Timed { samples_us: vec![first_us], error, registers, local_bytes })
    }
}
