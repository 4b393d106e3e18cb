//! Times configs on real layers, and checks every output.

use std::fmt;
use std::time::Instant;

use fastrand::Rng;
use tiletune_space::Space;
use tiletune_tune::{Effort, Evaluator, Outcome, Request, Timing};

use super::data::{Call, DISTINCT_EXPERTS, Data, Miss};
use super::{Task, space};
use crate::kernel::Kernel;
use crate::{Config, Error, Layer, Options, Pool};

/// A sample is the median of the calls that fit in this long, and of at most so many. One short call is mostly noise.
const SAMPLE_US: f64 = 4e3;
const MAX_SAMPLE_CALLS: usize = 15;
/// A config is dropped when its best sample is this far above the bar after one sample, and after more. The first
/// margin is wide because a single sample is easily disturbed.
const HOPELESS: [f64; 2] = [1.6, 1.25];
/// Below this many terms in a sum, chance moves the error of a right answer well away from its mean.
const FEW_TERMS: f64 = 256.0;

/// How many interleaved rounds to take: at least `least`, and then up to `most` while each config has used less than
/// `budget_us` on average.
struct Rounds {
    least: usize,
    most: usize,
    budget_us: f64,
}

impl Rounds {
    fn of(effort: Effort) -> Self {
        let (least, most, budget_us) = match effort {
            Effort::Screen => (1, 3, 40e3),
            Effort::Compare => (3, 7, 100e3),
            Effort::Final => (3, 31, 500e3),
        };
        Self { least, most, budget_us }
    }
}

/// Layers with random weights, ready to be timed: the [`Evaluator`] of a [`Task`], at any token count.
///
/// Each call has a fresh routing and a poisoned output, and all of its output is compared with f32 arithmetic on the
/// unquantised weights.
pub struct Bench {
    task: Task,
    max_tokens: u32,
    /// Turns points into configs. The axes are the same at every token count.
    space: Space<Config>,
    layers: Vec<Layer>,
    data: Data,
    call: Call,
    rng: Rng,
    turn: usize,
}

/// A config that is still being measured, or else its outcome.
type Contender = Result<Reading, Outcome>;

struct Reading {
    config: Config,
    kernel: Kernel,
    samples_us: Vec<f64>,
    miss: Miss,
}

impl Bench {
    pub(super) fn new(task: &Task, max_tokens: u32) -> Result<Self, Error> {
        let mut rng = Rng::with_seed(task.seed);
        let data = Data::new(task.shape, max_tokens as usize, &mut rng)?;
        let pool = Pool::new(task.threads)?;
        let options = Options {
            max_len: task.max_len.min(max_tokens as usize),
            expert_map: Some((0..task.shape.experts).map(|slot| slot % DISTINCT_EXPERTS).collect()),
            path: task.path,
            ..Options::default()
        };
        let load = |_| {
            let mut layer = Layer::new(task.shape, task.quant, &pool, &options)?;
            (0..DISTINCT_EXPERTS).try_for_each(|index| layer.load_expert(index, &data.expert(index)))?;
            Ok(layer)
        };
        let layers = (0..task.layers()).map(load).collect::<Result<Vec<_>, Error>>()?;
        // Otherwise the first configs to be timed would pay for fresh pages.
        layers[0].prepare(&space::largest(task, max_tokens))?;
        pool.lock().1.touch();
        let space = task.space(max_tokens);
        Ok(Self { task: task.clone(), max_tokens, space, layers, data, call: Call::default(), rng, turn: 0 })
    }

    /// Times `configs` at a token count, interleaved, and gives an outcome for each. They need not be on any grid; one
    /// that cannot run is [`Outcome::Rejected`], with the reason.
    pub fn measure(&mut self, configs: &[Config], tokens: u32, effort: Effort) -> Result<Vec<Outcome>, Error> {
        self.race(configs.iter().map(|config| self.enter(config, tokens)).collect(), tokens as usize, effort, None)
    }

    fn enter(&self, config: &Config, tokens: u32) -> Contender {
        let reject = |reason: &dyn fmt::Display| Outcome::Rejected(reason.to_string());
        if !(1..=self.max_tokens).contains(&tokens) {
            return Err(reject(&format_args!("the bench was built for 1 to {} tokens, not {tokens}", self.max_tokens)));
        }
        space::admit(config, self.task.threads).map_err(|reason| reject(&reason))?;
        let kernel = self.layers[0].prepare(config).and_then(|()| Kernel::new(config.path));
        let kernel = kernel.map_err(|error| reject(&error))?;
        Ok(Reading { config: *config, kernel, samples_us: Vec::new(), miss: Miss::default() })
    }

    fn race(
        &mut self,
        mut contenders: Vec<Contender>,
        tokens: usize,
        effort: Effort,
        bar_us: Option<f64>,
    ) -> Result<Vec<Outcome>, Error> {
        let (mut rounds, mut sample_calls) = (Rounds::of(effort), MAX_SAMPLE_CALLS);
        if effort == Effort::Final {
            for reading in contenders.iter_mut().flatten() {
                for _ in 0..self.task.warm_up_iter.unwrap_or(1) {
                    let mut pattern = self.rng.fork();
                    self.call(reading, tokens, &mut pattern)?;
                }
            }
            if let Some(calls) = self.task.test_iter {
                (rounds.least, rounds.most, sample_calls) = (calls, calls, 1);
            }
        }

        let (count, mut spent_us) = (contenders.len(), 0.0);
        for round in 0..rounds.most {
            if round >= rounds.least && spent_us >= rounds.budget_us * count as f64 {
                break;
            }
            // All get the same amount of work in a round, but on different experts, and a different one goes first.
            let pattern = self.rng.fork();
            for index in (0..count).map(|place| (place + round) % count) {
                let Ok(reading) = &mut contenders[index] else { continue };
                let (mut pattern, mut calls_us) = (pattern.clone(), Vec::new());
                while calls_us.len() < sample_calls && calls_us.iter().sum::<f64>() < SAMPLE_US {
                    calls_us.push(self.call(reading, tokens, &mut pattern)?);
                }
                spent_us += calls_us.iter().sum::<f64>();
                reading.samples_us.push(Timing::from_samples(&calls_us, 0.0).median_us);
                let hopeless = |bar: f64| reading.samples_us.iter().all(|&us| us > bar * HOPELESS[round.min(1)]);
                if effort != Effort::Final && bar_us.is_some_and(hopeless) {
                    contenders[index] = Err(self.verdict(reading));
                }
            }
        }
        Ok(contenders.into_iter().map(|contender| contender.map_or_else(|done| done, |it| self.verdict(&it))).collect())
    }

    /// One checked call, and its microseconds.
    fn call(&mut self, reading: &mut Reading, tokens: usize, pattern: &mut Rng) -> Result<f64, Error> {
        self.turn = (self.turn + 1) % self.layers.len();
        let (batch, output) = self.data.draw(&mut self.call, tokens, pattern, &mut self.rng);
        let start = Instant::now();
        self.layers[self.turn].run(&reading.config, reading.kernel, &batch, output)?;
        let us = start.elapsed().as_secs_f64() * 1e6;
        self.data.check(&self.call, &mut reading.miss);
        Ok(us)
    }

    fn verdict(&self, reading: &Reading) -> Outcome {
        let terms = self.task.shape.hidden.min(self.task.shape.intermediate) as f64;
        let limit = self.task.quant.tolerance() * (FEW_TERMS / terms).sqrt().max(1.0);
        let (error, worst) = (reading.miss.error(), reading.miss.worst);
        // One wrong token among a thousand would hardly move the mean.
        if error < limit && worst < 2.0 * limit {
            return Outcome::Timed(Timing::from_samples(&reading.samples_us, error));
        }
        Outcome::Wrong(format!("its error is {error:.3}, and {worst:.3} on its worst token; the limit is {limit:.3}"))
    }
}

impl Evaluator for Bench {
    fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, tiletune_tune::Error> {
        let tokens = request.batch_size;
        let contenders = request.points.iter().map(|point| {
            self.space.admit(point, tokens).map_err(|reason| Outcome::Rejected(reason.to_string()))?;
            self.enter(&self.space.config(point), tokens)
        });
        self.race(contenders.collect(), tokens as usize, request.effort, request.bar_us)
            .map_err(tiletune_tune::Error::evaluator)
    }
}

impl fmt::Debug for Bench {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bench").field("task", &self.task).field("max_tokens", &self.max_tokens).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Quant, Shape};

    #[test]
    fn a_layer_with_one_wrong_expert_is_refused() {
        let task = Task { layer_num: Some(1), ..Task::new(Shape::new(64, 256, 256, 1).unwrap(), Quant::Int8) };
        let mut bench = task.bench(512).unwrap();
        let screen =
            |bench: &mut Bench| bench.measure(&[task.default_config()], 512, Effort::Screen).unwrap().remove(0);
        assert!(matches!(screen(&mut bench), Outcome::Timed(_)));
        let size = bench.layers[0].extent.formats.expert_bytes();
        bench.layers[0].packed.copy_within(..size, size);
        assert!(matches!(screen(&mut bench), Outcome::Wrong(_)));
    }
}
