//! The sampling loop: check each entrant once, then time the survivors in turn.

use super::driver::{Device, Failure, Graph};
use super::launch::Kernels;
use super::memory::Memory;
use super::reference::References;
use crate::protocol::{Entrant, Measure, Reading};

/// A kernel shorter than this gets an untimed launch ahead of each sample, which loads its code and its activations as
/// a server's earlier layers would have.
const WARM_UP_BELOW_US: f64 = 300.0;

pub fn measure(
    device: &Device,
    memory: &Memory,
    references: &References,
    kernels: &mut Kernels,
    measure: &Measure,
) -> Result<Vec<Reading>, Failure> {
    kernels.load(measure.entrants.iter().flat_map(|entrant| &entrant.launches))?;
    let timer = Timer { device, memory, references, kernels };
    let mut readings = Vec::new();
    let mut running = Vec::new();
    for (index, entrant) in measure.entrants.iter().enumerate() {
        let mut reading = match timer.checked_launch(entrant) {
            Err(failure) if failure.refusal => Reading::Refused(failure.to_string()),
            reading => reading?,
        };
        if let Reading::Timed { samples_us, .. } = &mut reading {
            let first_us = samples_us[0];
            if measure.turns * measure.rounds > 1 && measure.drop_above_us.is_none_or(|bar| first_us <= bar) {
                samples_us.clear();
                running.push((index, timer.graph(entrant, measure.turns, first_us < WARM_UP_BELOW_US)?));
            }
        }
        readings.push(reading);
    }

    // The order changes from round to round, so that a drifting clock favours nobody.
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..measure.rounds {
        random.shuffle(&mut running);
        for (index, graph) in &running {
            if let Reading::Timed { samples_us, .. } = &mut readings[*index] {
                samples_us.push(device.time(graph)? / f64::from(measure.turns));
            }
        }
    }
    Ok(readings)
}

struct Timer<'a> {
    device: &'a Device,
    memory: &'a Memory,
    references: &'a References,
    kernels: &'a Kernels,
}

impl Timer<'_> {
    fn graph(&self, entrant: &Entrant, turns: u32, warm_up: bool) -> Result<Graph, Failure> {
        let enqueue = |turns| self.kernels.enqueue(self.device, self.memory, &entrant.launches, turns);
        self.device.timed_graph(|| enqueue(turns..turns + u32::from(warm_up)), || enqueue(0..turns))
    }

    /// One launch onto poisoned outputs, timed and compared with the reference.
    fn checked_launch(&self, entrant: &Entrant) -> Result<Reading, Failure> {
        for (name, len) in &entrant.written {
            self.memory.reset(self.device, name, *len)?;
        }
        let first_us = self.device.time(&self.graph(entrant, 1, false)?)?;
        let mut error = 0.0_f64;
        for check in &entrant.checks {
            match self.references.compare(self.device, self.memory, check)? {
                Ok(its_error) => error = error.max(its_error),
                Err(reason) => return Ok(Reading::Wrong(reason)),
            }
        }
        let (registers, local_bytes) = self.kernels.resources(&entrant.launches)?;
        Ok(Reading::Timed { samples_us: vec![first_us], error, registers, local_bytes })
    }
}
