//! How the search asks for measurements.

use serde::{Deserialize, Serialize};
use tiletune_space::{Point, Space};

use crate::{Error, Outcome, Timing};

/// How carefully to measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effort {
    /// One cheap reading of one point.
    Screen,
    /// A few fresh readings of a batch size's contenders, interleaved.
    Compare,
    /// More fresh readings of the finalists, interleaved, with the very binaries that will be deployed.
    Final,
}

/// Points to measure together at one batch size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// The batch size.
    pub batch_size: u32,
    /// Distinct points, to be measured interleaved. A screen has one.
    pub points: Vec<Point>,
    /// How carefully to measure them.
    pub effort: Effort,
    /// The best time so far. A point far slower than this needs no reading after its first.
    pub bar_us: Option<f64>,
}

/// What the compiler reported about a config, for recorded landscapes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BuildFacts {
    /// One core's seconds for all the binaries that the config needs.
    pub compile_s: f64,
    /// The shared memory of the largest of them.
    pub shared_bytes: u32,
    /// Its registers for each thread.
    pub registers: u32,
    /// Its spilled bytes for each thread.
    pub local_bytes: u32,
}

/// Whatever can measure configs: a GPU, a CPU, a recorded file, or a closure through [`from_fn`].
pub trait Evaluator {
    /// Measures the request's points and gives one outcome for each, in order.
    ///
    /// # Errors
    /// Only if the run cannot go on. A config that fails is an [`Outcome`].
    fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, Error>;

    /// Starts the compiles that `upcoming` will need, and returns at once. The request may never come, or come with
    /// fewer points or another bar.
    fn prepare(&mut self, _upcoming: &Request) {}

    /// What the compiler reported about a point that has been evaluated.
    fn build_facts(&self, _point: &Point) -> Option<BuildFacts> {
        None
    }
}

/// Evaluates `request` and holds the answer to the contract: one outcome for each point, and only real times.
pub(crate) fn evaluate_checked(evaluator: &mut dyn Evaluator, request: &Request) -> Result<Vec<Outcome>, Error> {
    let outcomes = evaluator.evaluate(request)?;
    if outcomes.len() != request.points.len() {
        let (given, asked) = (outcomes.len(), request.points.len());
        return Err(Error::evaluator(format!("the evaluator gave {given} outcomes for {asked} points")));
    }
    let check = |outcome: Outcome| match outcome.timing() {
        Some(timing) if !timing.error.is_finite() => Outcome::Wrong("the output's error is not finite".to_owned()),
        Some(timing) if !(timing.median_us > 0.0 && (timing.median_us + timing.spread_us).is_finite()) => {
            Outcome::Rejected("the measured time is not a positive number".to_owned())
        }
        _ => outcome,
    };
    Ok(outcomes.into_iter().map(check).collect())
}

macro_rules! forward_evaluator {
    ($pointer:ty) => {
        impl<E: Evaluator + ?Sized> Evaluator for $pointer {
            fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, Error> {
                (**self).evaluate(request)
            }

            fn prepare(&mut self, upcoming: &Request) {
                (**self).prepare(upcoming);
            }

            fn build_facts(&self, point: &Point) -> Option<BuildFacts> {
                (**self).build_facts(point)
            }
        }
    };
}
forward_evaluator!(&mut E);
forward_evaluator!(Box<E>);

/// An evaluator from a closure that runs a config once at a batch size, checks its output and says how long it took.
///
/// The closure is called once for a screen, and in interleaved rounds for a comparison (3) or a final (9). One failure
/// among a config's readings is its outcome.
pub fn from_fn<C: Clone>(space: &Space<C>, measure: impl FnMut(&C, u32) -> Outcome) -> impl Evaluator {
    FromFn { space, measure }
}

struct FromFn<'a, C, F> {
    space: &'a Space<C>,
    measure: F,
}

impl<C: Clone, F: FnMut(&C, u32) -> Outcome> Evaluator for FromFn<'_, C, F> {
    fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, Error> {
        // Three is the least whose median survives an outlier; nine also gives a usable spread.
        let rounds = match request.effort {
            Effort::Screen => 1,
            Effort::Compare => 3,
            Effort::Final => 9,
        };
        let configs: Vec<C> = request.points.iter().map(|point| self.space.config(point)).collect();
        let mut readings: Vec<Result<Vec<Timing>, Outcome>> = vec![Ok(Vec::new()); configs.len()];
        for round in 0..rounds {
            // Each round starts one place later, so that no config always goes first.
            for index in (0..configs.len()).map(|place| (place + round) % configs.len()) {
                let Ok(timings) = &mut readings[index] else { continue };
                match (self.measure)(&configs[index], request.batch_size) {
                    Outcome::Timed(timing) => timings.push(timing),
                    failure => readings[index] = Err(failure),
                }
            }
        }
        let summarise = |timings: Vec<Timing>| {
            let samples: Vec<f64> = timings.iter().map(|timing| timing.median_us).collect();
            let error = timings.iter().map(|timing| timing.error.abs()).max_by(f64::total_cmp).unwrap_or_default();
            Outcome::Timed(Timing::from_samples(&samples, error))
        };
        Ok(readings.into_iter().map(|reading| reading.map_or_else(|failure| failure, summarise)).collect())
    }
}
