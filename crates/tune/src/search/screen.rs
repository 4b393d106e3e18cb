//! The first phase: propose configs, keep a queue of them compiling, and take one cheap reading of each.
//!
//! The queue is first in, first out, so the requests depend only on the seed and the outcomes. The next config is the
//! one with the greatest expected improvement, summed over the batch sizes and discounted by its compile time.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::model::Model;
use super::pool::{Id, Pool};
use super::trials::Trials;
use crate::{Effort, Error, Outcome, Phase, Settings};

/// Hints may take one part in this many of the budget.
const HINT_SHARE: usize = 3;
/// The relatives of a config that enters this many leading places are considered too.
const LEADERS: usize = 3;
/// A config is dropped at this many strikes. A failed build is one, because the next batch size may have a binary of
/// its own; a wrong result, a crash or a hang is two.
const STRIKES_OUT: u32 = 2;
/// A reading this far over the best is taken again if the config was expected within `CLOSE` of the best. On an H100
/// about one reading in thirty is disturbed, most by far more than this.
const SUSPECT: f64 = 1.2;
const CLOSE: f64 = 1.05;

/// One config to screen at some batch sizes.
struct Job {
    id: Id,
    /// By ascending batch size.
    lanes: Vec<usize>,
    /// Whether this is the config's first job, which pays for its compile.
    first: bool,
}

struct Screening<'s, 'p, 't> {
    pool: &'s mut Pool<'p>,
    trials: &'s mut Trials<'t>,
    settings: &'s Settings,
    /// All lanes, by ascending batch size.
    lanes: Vec<usize>,
    /// One for each lane, or none in an exhaustive search.
    models: Vec<Model>,
    /// Configs to propose before the models are asked: baselines, then hints or the whole space.
    agenda: VecDeque<Id>,
    queue: VecDeque<Job>,
    /// The strikes against each config proposed so far.
    strikes: BTreeMap<Id, u32>,
    /// The number of configs to propose.
    planned: usize,
}

pub(super) fn run(pool: &mut Pool, trials: &mut Trials, settings: &Settings) -> Result<(), Error> {
    let started = Instant::now();
    let mut screening = Screening::new(pool, trials, settings);
    loop {
        screening.trials.report(Phase::Screen, screening.trials.evaluated(), screening.planned);
        if settings.time_limit.is_some_and(|limit| started.elapsed() >= limit) {
            return Ok(());
        }
        screening.fill_queue();
        let Some(job) = screening.queue.pop_front() else { return Ok(()) };
        screening.measure(&job)?;
    }
}

impl<'s, 'p, 't> Screening<'s, 'p, 't> {
    fn new(pool: &'s mut Pool<'p>, trials: &'s mut Trials<'t>, settings: &'s Settings) -> Self {
        let problems = trials.problems;
        let grid = 0..pool.len();
        let mut lanes: Vec<usize> = (0..problems.len()).collect();
        lanes.sort_by_key(|&lane| problems[lane].batch_size);
        for problem in problems {
            pool.intern(&problem.incumbent);
            pool.intern(&problem.default);
        }
        let mut agenda = VecDeque::new();
        for id in lanes.iter().flat_map(|&lane| trials.baselines(pool, lane)).flatten() {
            if !agenda.contains(&id) {
                agenda.push_back(id);
            }
        }
        let admitted = |pool: &Pool, id| problems.iter().any(|problem| pool.predict(id, problem.batch_size).is_ok());

        let (planned, models) = if settings.exhaustive {
            let rest: Vec<Id> = grid.filter(|&id| !agenda.contains(&id) && admitted(pool, id)).collect();
            agenda.extend(rest);
            (agenda.len(), Vec::new())
        } else {
            let room = settings.budget.min(agenda.len() + settings.budget.div_ceil(HINT_SHARE));
            for hint in &settings.hints {
                let new = pool.intern(hint).filter(|&id| !agenda.contains(&id) && admitted(pool, id));
                agenda.extend(new.filter(|_| agenda.len() < room));
            }
            let planned = settings.budget.min(pool.len()).max(agenda.len());
            (planned, problems.iter().map(|problem| Model::new(pool, problem.batch_size, planned)).collect())
        };
        Self {
            pool,
            trials,
            settings,
            lanes,
            models,
            agenda,
            queue: VecDeque::new(),
            strikes: BTreeMap::new(),
            planned,
        }
    }

    fn fill_queue(&mut self) {
        let compiling = self.queue.iter().filter(|job| job.first).count();
        let room = self.settings.lookahead.max(1).saturating_sub(compiling).min(self.planned - self.strikes.len());
        for _ in 0..room {
            let Some(id) = self.agenda.pop_front().or_else(|| self.most_promising()) else { break };
            self.models.iter_mut().for_each(|model| model.consider(self.pool, id));
            self.strikes.insert(id, 0);
            self.enqueue(Job { id, lanes: self.first_lanes(id), first: true });
        }
        // A config that is already compiled costs no budget at a batch size where it now seems to have a chance.
        let proposed: Vec<Id> =
            if self.models.is_empty() { Vec::new() } else { self.strikes.keys().copied().collect() };
        for id in proposed {
            let lanes: Vec<usize> = self.lanes.iter().copied().filter(|&lane| self.could_win(id, lane)).collect();
            if !lanes.is_empty() {
                self.enqueue(Job { id, lanes, first: false });
            }
        }
    }

    /// The new config with the greatest expected gain over all batch sizes.
    fn most_promising(&self) -> Option<Id> {
        let mut cases = vec![(0.0, false); self.pool.len()];
        for (id, prospect) in self.models.iter().flat_map(Model::prospects) {
            cases[id].0 += prospect.gain;
            cases[id].1 |= prospect.plausible;
        }
        self.strikes.keys().for_each(|&id| cases[id].1 = false);
        let plausible = cases.iter().enumerate().filter(|(_, case)| case.1);
        plausible.max_by(|(_, a), (_, b)| f32::total_cmp(&a.0, &b.0)).map(|(id, _)| id)
    }

    fn could_win(&self, id: Id, lane: usize) -> bool {
        self.models[lane].prospect(id).is_some_and(|prospect| prospect.could_win)
    }

    fn is_baseline(&self, id: Id, lane: usize) -> bool {
        let problem = &self.trials.problems[lane];
        [&problem.incumbent, &problem.default].contains(&self.pool.point(id))
    }

    /// Where to screen a new config: where it could win or is a baseline, and at least where its case is best.
    fn first_lanes(&self, id: Id) -> Vec<usize> {
        let admitted = |&lane: &usize| self.pool.predict(id, self.trials.problems[lane].batch_size).is_ok();
        let lanes = self.lanes.iter().copied().filter(admitted);
        if self.models.is_empty() {
            return lanes.collect();
        }
        let gain = |lane: usize| self.models[lane].prospect(id).map_or(0.0, |prospect| prospect.gain);
        let best = lanes.clone().max_by(|&a, &b| gain(a).total_cmp(&gain(b)));
        lanes.filter(|&lane| Some(lane) == best || self.is_baseline(id, lane) || self.could_win(id, lane)).collect()
    }

    fn enqueue(&mut self, job: Job) {
        for &lane in &job.lanes {
            if let Some(model) = self.models.get_mut(lane) {
                model.announce(job.id);
            }
            self.trials.prepare(self.pool, lane, &[job.id], Effort::Screen);
        }
        self.queue.push_back(job);
    }

    fn measure(&mut self, job: &Job) -> Result<(), Error> {
        let id = job.id;
        let mut was_close = false;
        for &lane in &job.lanes {
            if self.is_out(id) {
                break;
            }
            let best_us = self.trials.best_us(lane).unwrap_or(f64::INFINITY);
            let lag = self.models.get(lane).and_then(|model| model.expected_lag(id));
            let expected_close = was_close || lag.is_some_and(|lag| f64::from(lag) < CLOSE.ln());
            let mut us = self.read(id, lane)?;
            if let Some(first_us) = us.filter(|&us| expected_close && us > SUSPECT * best_us) {
                us = self.read(id, lane)?.map(|second_us| second_us.min(first_us));
            }
            was_close = us.is_some_and(|us| us < CLOSE * best_us);

            let place = us.map(|us| self.trials.rank(lane, id, us));
            let Some(model) = self.models.get_mut(lane) else { continue };
            model.observe(id, us);
            if place.is_some_and(|place| place < LEADERS) {
                self.pool.relatives(id).into_iter().for_each(|relative| model.consider(self.pool, relative));
            }
            if place == Some(0) {
                model.follow_leader(&self.pool.neighbours(id));
            }
            model.fit();
        }
        if self.is_out(id) {
            for model in &mut self.models {
                model.withdraw(id);
                if self.trials.was_wrong(id) {
                    model.observe(id, None);
                }
                model.fit();
            }
        }
        Ok(())
    }

    fn is_out(&self, id: Id) -> bool {
        self.strikes[&id] >= STRIKES_OUT
    }

    /// One reading, or none if the config fails.
    fn read(&mut self, id: Id, lane: usize) -> Result<Option<f64>, Error> {
        let outcome = self.trials.measure(self.pool, lane, &[id], Effort::Screen)?.remove(0);
        *self.strikes.entry(id).or_default() += match outcome {
            Outcome::Timed(_) | Outcome::Rejected(_) => 0,
            Outcome::BuildFailed(_) => u32::from(!self.settings.exhaustive),
            Outcome::Wrong(_) | Outcome::Crashed(_) | Outcome::TimedOut(_) => STRIKES_OUT,
        };
        Ok(outcome.timing().map(|timing| timing.median_us))
    }
}
