//! The last two phases: re-measure each batch size's contenders, then let the best few meet the incumbent.

use super::pool::{Id, Pool};
use super::trials::Trials;
use crate::{Choice, Effort, Error, Outcome, Phase, Settings, Summary, Timing};

/// Contenders are the quickest this many, within `CONTENDER_MARGIN` of the best. Single readings on an H100 are up to
/// 16% off sustained ones, and mostly alike for like configs.
const CONTENDERS: usize = 10;
const CONTENDER_MARGIN: f64 = 1.16;
/// An exhaustive search compares as many as a recorded landscape has final times for.
const EXHAUSTIVE_CONTENDERS: usize = 32;
/// Each finalist may cost a compile, so they are few, and within `FINALIST_MARGIN` of the comparison's winner.
const FINALISTS: usize = 3;
const FINALIST_MARGIN: f64 = 1.03;
/// When all of a final's challengers fail, the next ones get a final too, up to this many finals in all.
const MOST_FINALS: usize = 8;

pub(super) fn run(pool: &Pool, mut trials: Trials, settings: &Settings) -> Result<Summary, Error> {
    let lanes = trials.problems.len();
    let screened = trials.evaluated();
    let fields: Vec<Vec<Id>> = (0..lanes).map(|lane| contenders(pool, &trials, lane, settings)).collect();
    for (lane, field) in fields.iter().enumerate() {
        trials.prepare(pool, lane, field, Effort::Compare);
    }

    let mut lineups = Vec::new();
    for (lane, field) in fields.iter().enumerate() {
        trials.report(Phase::Compare, screened + lane, screened);
        let lineup = Lineup::compare(pool, &mut trials, lane, field)?;
        trials.prepare(pool, lane, &lineup.entrants(&lineup.challengers[..lineup.finalists]), Effort::Final);
        lineups.push(lineup);
    }

    let (mut choices, mut failed) = (Vec::new(), Vec::new());
    for (lane, lineup) in lineups.iter().enumerate() {
        trials.report(Phase::Final, screened + lanes + lane, screened);
        match lineup.decide(pool, &mut trials, lane)? {
            Some(choice) => choices.push(choice),
            None => failed.push((trials.problems[lane].batch_size, why_nothing_ran(pool, &trials, lane))),
        }
    }
    trials.report(Phase::Final, screened + 2 * lanes, screened);
    Ok(trials.into_summary(choices, failed))
}

/// The configs to compare; none if there is nothing to tell apart.
fn contenders(pool: &Pool, trials: &Trials, lane: usize, settings: &Settings) -> Vec<Id> {
    let ranking = trials.ranking(lane).iter();
    if settings.exhaustive {
        let [_, default] = trials.baselines(pool, lane);
        let field =
            ranking.enumerate().filter(|&(place, &(_, id))| place < EXHAUSTIVE_CONTENDERS || Some(id) == default);
        return field.map(|(_, &(_, id))| id).collect();
    }
    let limit_us = trials.best_us(lane).unwrap_or_default() * CONTENDER_MARGIN;
    // The first few always contend, in case the best reading was a lucky one.
    let close = ranking.take(CONTENDERS).enumerate().filter(|&(place, &(us, _))| place < FINALISTS || us <= limit_us);
    let field: Vec<Id> = close.map(|(_, &(_, id))| id).collect();
    if field.len() > 1 { field } else { Vec::new() }
}

/// Who may enter one batch size's final.
struct Lineup {
    incumbent: Option<Id>,
    default: Option<Id>,
    /// All other configs that ran, the most promising first.
    challengers: Vec<Id>,
    /// How many of them enter the first final.
    finalists: usize,
}

impl Lineup {
    fn compare(pool: &Pool, trials: &mut Trials, lane: usize, field: &[Id]) -> Result<Self, Error> {
        let outcomes = trials.measure(pool, lane, field, Effort::Compare)?;
        let mut compared = timed(field, &outcomes);
        compared.sort_by(|a, b| a.1.median_us.total_cmp(&b.1.median_us));
        let limit_us = compared.first().map_or(0.0, |(_, best)| best.median_us * FINALIST_MARGIN + best.spread_us);

        let baselines @ [incumbent, default] = trials.baselines(pool, lane);
        compared.retain(|&(id, _)| !baselines.contains(&Some(id)));
        let close = compared.iter().filter(|(_, timing)| timing.median_us <= limit_us).count();
        let others = trials.ranking(lane).iter().map(|&(_, id)| id);
        let others = others.filter(|id| !field.contains(id) && !baselines.contains(&Some(*id)));
        let challengers: Vec<Id> = compared.iter().map(|&(id, _)| id).chain(others).collect();
        Ok(Self { incumbent, default, finalists: close.clamp(1, FINALISTS).min(challengers.len()), challengers })
    }

    fn entrants(&self, challengers: &[Id]) -> Vec<Id> {
        let default = self.default.filter(|_| self.default != self.incumbent);
        self.incumbent.into_iter().chain(default).chain(challengers.iter().copied()).collect()
    }

    fn decide(&self, pool: &Pool, trials: &mut Trials, lane: usize) -> Result<Option<Choice>, Error> {
        let (first, reserves) = self.challengers.split_at(self.finalists);
        let mut choice = None;
        let mut out: Vec<Id> = Vec::new();
        for challengers in [first].into_iter().chain(reserves.chunks(FINALISTS)).take(MOST_FINALS) {
            let mut entrants = self.entrants(challengers);
            entrants.retain(|id| !out.contains(id));
            let results = timed(&entrants, &trials.measure(pool, lane, &entrants, Effort::Final)?);
            let timing_of = |id: Option<Id>| results.iter().find(|result| Some(result.0) == id).map(|result| result.1);
            out.extend(entrants.iter().filter(|&&id| timing_of(Some(id)).is_none()));

            let (default, incumbent) = (timing_of(self.default), timing_of(self.incumbent));
            let eligible = results.iter().copied().filter(|&(id, _)| !trials.was_wrong(id));
            let winners = eligible.filter(|(_, timing)| incumbent.is_none_or(|incumbent| beats(timing, &incumbent)));
            let winner = winners.min_by(|a, b| a.1.median_us.total_cmp(&b.1.median_us));
            choice = winner.or(self.incumbent.zip(incumbent)).map(|(id, timing)| Choice {
                batch_size: trials.problems[lane].batch_size,
                point: pool.point(id).clone(),
                timing,
                default,
                incumbent,
            });
            if challengers.iter().any(|&id| !out.contains(&id) && !trials.was_wrong(id)) {
                break;
            }
        }
        Ok(choice)
    }
}

fn timed(ids: &[Id], outcomes: &[Outcome]) -> Vec<(Id, Timing)> {
    ids.iter().zip(outcomes).filter_map(|(&id, outcome)| Some((id, outcome.timing()?))).collect()
}

fn beats(challenger: &Timing, incumbent: &Timing) -> bool {
    incumbent.median_us - challenger.median_us > challenger.spread_us.max(incumbent.spread_us)
}

fn why_nothing_ran(pool: &Pool, trials: &Trials, lane: usize) -> String {
    if let Some(failure) = trials.first_failure(lane) {
        return format!("no config ran; the first failure was {failure}");
    }
    let problem = &trials.problems[lane];
    match pool.find(&problem.default).map(|id| pool.predict(id, problem.batch_size)) {
        Some(Err(rejection)) => format!("no config was tried; the default is rejected: {rejection}"),
        _ => "no config was tried".to_owned(),
    }
}
