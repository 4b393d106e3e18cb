//! What the search believes about the configs at one batch size.
//!
//! It models a config's slowness: the logarithm of its time over the best time, compressed so that the slow configs,
//! whose exact times do not matter, cannot dominate the fit. The cost model is the prior mean.
//!
//! Of a reading far above its prediction, which may have been disturbed, it believes only two deviations of the excess.

use tiletune_space::Estimate;

use super::gaussian::{Process, Site};
use super::pool::{Id, Pool};

/// Configs modelled from the start, the most promising by the cost model. Relatives of the leaders join later.
const SHORTLIST: usize = 768;
/// The lot that a config draws for the shortlist is worth this much in log time, so that on a wide grid the variants
/// of a few favourites do not fill it.
const SHORTLIST_LOT: f32 = 0.3;
/// What the lot is worth in the prior: enough to break ties.
const PRIOR_LOT: f32 = 0.01;
/// The fit grows with the square of its observations, and learns little after this many.
const MOST_OBSERVATIONS: usize = 256;
/// Slowness is compressed beyond about this log ratio.
const KNEE: f32 = 0.5;
/// The log ratio that stands for an infinite estimate.
const INFINITELY_SLOW: f32 = 20.0;
/// The log ratio that stands for a failure.
const FAILED: f32 = 1.0;
/// A config that the cost model puts beyond this log ratio is tried only if the readings speak for it.
const HOPELESS: f32 = 1.0;
/// So is one that takes more than this many typical compiles.
const COSTLY: f32 = 4.0;
/// A config could win if it is predicted within `MARGIN` and this many deviations of the best. The margin is wide
/// because a reading costs far less than the compile before it; without it, distorted cost models lost twice as much.
const DOUBT: f32 = 2.5;
const MARGIN: f32 = 0.25;
/// The share of its predicted lag that a neighbour of the leader is charged, so that a step which the cost model
/// wrongly dislikes is still taken before the budget goes on the leader's twins.
const BESIDE_LEADER: f32 = 0.4;
/// The expected error of the prior in slowness, until readings tell.
const SCALE: f32 = 0.18;
/// The noise of one reading as a share of that scale: 1 to 2% of the time.
const NOISE: f32 = 0.08;
/// The length of an axis that the cost model's features do not describe, and of one that they do.
const UNDESCRIBED_LENGTH: f32 = 0.7;
const DESCRIBED_LENGTH: f32 = 0.05;
/// The shortlist's leaders that are varied to see which axes the features describe.
const PROBES: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Untried,
    Pending,
    Timed {
        log_us: f32,
    },
    Failed,
    /// It will not be measured after all.
    Withdrawn,
}

struct Member {
    id: Id,
    state: State,
    cheap: bool,
    /// What is left of its gain after its compile time.
    discount: f32,
    /// Whether it is one step from the leader.
    beside_leader: bool,
}

/// The case for measuring an untried config at this batch size.
pub(super) struct Prospect {
    /// The expected fall in the logarithm of the best time, discounted if it is slow to compile.
    pub gain: f32,
    pub could_win: bool,
    /// Whether it is worth spare budget, even if it is not expected to win.
    pub plausible: bool,
}

pub(super) struct Model {
    batch_size: u32,
    process: Process,
    /// In the order of the process's sites.
    members: Vec<Member>,
    /// The index in `members` of each of the pool's points that is one.
    sites: Vec<Option<u32>>,
    axis_lengths: Vec<f32>,
    feature_count: usize,
    least_log_estimate: f32,
    /// The least slowness among the configs that are measured or about to be.
    target: f32,
}

impl Model {
    pub fn new(pool: &mut Pool, batch_size: u32, budget: usize) -> Self {
        let mut ranked = Vec::new();
        let (mut least_log_estimate, mut feature_count) = (f32::MAX, 0);
        for id in 0..pool.len() {
            let Ok(estimate) = pool.predict(id, batch_size) else { continue };
            feature_count = feature_count.max(estimate.as_ref().map_or(0, |estimate| estimate.features().len()));
            let log_us = log_estimate(estimate.as_ref());
            least_log_estimate = least_log_estimate.min(log_us);
            ranked.push((log_us + SHORTLIST_LOT * pool.lot(id), id));
        }
        let order = |a: &(f32, Id), b: &(f32, Id)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1));
        let kept = SHORTLIST.max(budget);
        if ranked.len() > kept {
            ranked.select_nth_unstable_by(kept, order);
            ranked.truncate(kept);
        }
        ranked.sort_unstable_by(order);
        let shortlist: Vec<Id> = ranked.into_iter().map(|(_, id)| id).collect();
        let probes = &shortlist[..shortlist.len().min(PROBES)];
        let mut model = Self {
            batch_size,
            process: Process::new(SCALE, NOISE),
            members: Vec::new(),
            sites: Vec::new(),
            axis_lengths: (0..pool.axis_count()).map(|axis| axis_length(pool, probes, axis, batch_size)).collect(),
            feature_count,
            least_log_estimate,
            target: f32::INFINITY,
        };
        for id in shortlist {
            model.consider(pool, id);
        }
        model
    }

    /// Starts to model `id`, unless the space rejects it at this batch size.
    pub fn consider(&mut self, pool: &Pool, id: Id) {
        if self.site(id).is_some() {
            return;
        }
        let Ok(estimate) = pool.predict(id, self.batch_size) else { return };
        let places: Vec<f32> = pool.places(id).collect();
        let mut position: Vec<f32> = places.iter().zip(&self.axis_lengths).map(|(at, length)| at * length).collect();
        let features = estimate.iter().flat_map(Estimate::features);
        position.extend(features.map(|&feature| if feature.is_finite() { feature } else { 0.0 }));
        position.resize(places.len() + self.feature_count, 0.0);
        let log_ratio = (log_estimate(estimate.as_ref()) - self.least_log_estimate).clamp(-1.0, INFINITELY_SLOW);
        self.process.add(&Site { position, places, prior: compress(log_ratio) + PRIOR_LOT * pool.lot(id) });
        self.sites.resize(pool.len(), None);
        self.sites[id] = Some(self.members.len() as u32);
        let build_cost = estimate.map_or(1.0, |estimate| (estimate.build_cost() as f32).max(1.0));
        self.members.push(Member {
            id,
            state: State::Untried,
            cheap: build_cost < COSTLY,
            discount: build_cost.sqrt().recip(),
            beside_leader: false,
        });
    }

    fn site(&self, id: Id) -> Option<usize> {
        self.sites.get(id).copied().flatten().map(|site| site as usize)
    }

    /// Notes that `id` is going to be measured.
    pub fn announce(&mut self, id: Id) {
        let Some(site) = self.site(id) else { return };
        self.members[site].state = State::Pending;
        self.target = self.target.min(self.process.mean(site));
        if self.process.observations() < MOST_OBSERVATIONS {
            self.process.announce(site);
        }
    }

    /// Notes the time of `id`, or that it failed. It takes effect with the next [`fit`](Self::fit).
    pub fn observe(&mut self, id: Id, us: Option<f64>) {
        if let Some(site) = self.site(id) {
            self.members[site].state = us.map_or(State::Failed, |us| State::Timed { log_us: us.ln() as f32 });
        }
    }

    /// Notes the neighbours of a new leader.
    pub fn follow_leader(&mut self, neighbours: &[Id]) {
        self.members.iter_mut().for_each(|member| member.beside_leader = neighbours.contains(&member.id));
    }

    /// Notes that `id` is not to be measured here, if it has not been.
    pub fn withdraw(&mut self, id: Id) {
        if let Some(member) = self.site(id).map(|site| &mut self.members[site])
            && matches!(member.state, State::Untried | State::Pending)
        {
            member.state = State::Withdrawn;
        }
    }

    pub fn fit(&mut self) {
        let log_us = |member: &Member| if let State::Timed { log_us } = member.state { Some(log_us) } else { None };
        let best = self.members.iter().filter_map(log_us).fold(f32::INFINITY, f32::min);
        self.process.fit(|site| match self.members[site].state {
            State::Timed { log_us } => Some(compress(log_us - best)),
            State::Failed => Some(compress(FAILED)),
            _ => None,
        });
        let live = self.members.iter().enumerate();
        let live = live.filter(|(_, member)| matches!(member.state, State::Pending | State::Timed { .. }));
        self.target = live.map(|(site, _)| self.process.mean(site)).fold(f32::INFINITY, f32::min);
    }

    /// The slowness expected of `id` beyond that of the leader.
    pub fn expected_lag(&self, id: Id) -> Option<f32> {
        self.site(id).map(|site| self.process.mean(site) - self.target)
    }

    /// The case for `id`, if it is modelled and untried.
    pub fn prospect(&self, id: Id) -> Option<Prospect> {
        self.site(id).and_then(|site| self.prospect_at(site))
    }

    /// The case for each untried config.
    pub fn prospects(&self) -> impl Iterator<Item = (Id, Prospect)> {
        (0..self.members.len()).filter_map(|site| Some((self.members[site].id, self.prospect_at(site)?)))
    }

    #[inline]
    fn prospect_at(&self, site: usize) -> Option<Prospect> {
        let member = &self.members[site];
        if member.state != State::Untried {
            return None;
        }
        let (mean, deviation, prior) =
            (self.process.mean(site), self.process.deviation(site), self.process.prior(site));
        if self.target == f32::INFINITY {
            // Nothing runs here yet, so anything that does is a gain.
            return Some(Prospect { gain: (-mean).exp() * member.discount, could_win: true, plausible: true });
        }
        let lag = mean - self.target;
        let lead = -if member.beside_leader { lag.min(BESIDE_LEADER * lag) } else { lag } / deviation;
        let cheap = member.cheap;
        let reach = if cheap { MARGIN + DOUBT * deviation } else { deviation };
        let could_win = mean < self.target + reach && prior < compress(INFINITELY_SLOW);
        Some(Prospect {
            gain: deviation * expected_excess(lead) * member.discount,
            could_win,
            plausible: could_win || (cheap && prior < compress(HOPELESS)),
        })
    }
}

fn log_estimate(estimate: Option<&Estimate>) -> f32 {
    estimate.map_or(0.0, |estimate| if estimate.us() > 0.0 { (estimate.us() as f32).ln() } else { f32::INFINITY })
}

fn compress(log_ratio: f32) -> f32 {
    if log_ratio > 0.0 { KNEE * (log_ratio / KNEE).ln_1p() } else { log_ratio }
}

/// The mean of `max(0, lead + x)` for `x` logistic with a variance near 1. Its tails are heavier than a normal
/// distribution's, as those of a cost model's errors are.
fn expected_excess(lead: f32) -> f32 {
    const SHARPNESS: f32 = 1.8;
    let tail = (-SHARPNESS * lead.abs()).exp();
    // The quotient is ln(1 + tail) to within 4%, at a fraction of the cost.
    lead.max(0.0) + tail / (1.0 + 0.5 * tail) / SHARPNESS
}

/// How far apart the two ends of an axis lie. If moving along it changes the features, they already say how far.
fn axis_length(pool: &mut Pool, probes: &[Id], axis: usize, batch_size: u32) -> f32 {
    let described = probes.iter().any(|&probe| {
        let line = pool.line(probe, axis);
        let estimate = |id| pool.predict(id, batch_size).ok().flatten();
        let Some(here) = estimate(probe) else { return false };
        line.into_iter().filter_map(estimate).any(|there| there.features() != here.features())
    });
    if described { DESCRIBED_LENGTH } else { UNDESCRIBED_LENGTH }
}
