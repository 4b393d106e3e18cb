use std::collections::HashSet;
use std::time::Duration;

use tiletune_space::{Estimate, Point, Rejection, Space};
use tiletune_tune::{Effort, Error, Evaluator, Outcome, OutcomeKind, Phase, Problem, Request, Timing, from_fn, search};

use crate::fake::{DEFAULT, Fake, bowl, point, problems, run, settings, space};

fn winners(problems: &[Problem], budget: usize, fake: &mut Fake) -> Vec<Point> {
    run(problems, &settings(budget), fake).choices.into_iter().map(|choice| choice.point).collect()
}

#[test]
fn finds_each_batch_sizes_best_within_the_budget() {
    let mut fake = Fake::bowl();
    let summary = run(&problems(&[7, 2]), &settings(30), &mut fake);
    let found: Vec<_> = summary.choices.iter().map(|choice| (choice.batch_size, choice.point.clone())).collect();
    assert_eq!(found, [(7, point([7, 5])), (2, point([2, 5]))]);
    assert_eq!(summary.choices[1].default, bowl(DEFAULT, 2).timing());
    let distinct: HashSet<&Point> = fake.evaluated.iter().flat_map(|request| &request.points).collect();
    assert_eq!((distinct.len(), summary.evaluated), (30, 30));
}

#[test]
fn the_seed_decides_the_requests() {
    let requests = |seed| {
        let (mut fake, mut settings) = (Fake::bowl(), settings(20));
        settings.seed = seed;
        run(&problems(&[2, 7]), &settings, &mut fake);
        fake.evaluated
    };
    assert_eq!(requests(1), requests(1));
    assert_ne!(requests(1), requests(2));
}

#[test]
fn compiles_are_started_ahead() {
    let mut fake = Fake::bowl();
    run(&problems(&[2, 4, 7]), &settings(20), &mut fake);
    let prepared_by = |request: &Request, time: usize| {
        let same =
            |r: &Request| (r.batch_size, r.effort, &r.points) == (request.batch_size, request.effort, &request.points);
        fake.prepared.iter().any(|(at, prepared)| *at <= time && same(prepared))
    };
    let first_final = fake.evaluated.iter().position(|request| request.effort == Effort::Final).unwrap();
    for (time, request) in fake.evaluated.iter().enumerate() {
        assert!(prepared_by(request, time.min(first_final)), "{request:?}");
        assert!(request.points.len() <= [1, 10, 5][request.effort as usize]);
    }
    let at_once: HashSet<_> = fake.prepared.iter().filter(|(at, _)| *at == 0).map(|(_, r)| &r.points).collect();
    assert_eq!(at_once.len(), 4);
}

#[test]
fn a_challenger_must_win_by_more_than_the_spread() {
    let winner = |gain_us: f64| {
        let mut fake = Fake::new(move |config, _, _| {
            let us = if config == [3, 3] { 100.0 } else { 100.0 - gain_us };
            Outcome::Timed(Timing::from_samples(&[us - 1.0, us, us + 1.0], 0.0))
        });
        winners(&[Problem::new(1, point(DEFAULT)).incumbent(point([3, 3]))], 8, &mut fake).remove(0)
    };
    assert_eq!(winner(1.4), point([3, 3]));
    assert_ne!(winner(1.6), point([3, 3]));
}

#[test]
fn an_incumbent_off_the_grid_is_measured_even_with_no_budget() {
    let problem = Problem::new(12, point(DEFAULT)).incumbent(point([12, 5]));
    assert_eq!(winners(&[problem], 0, &mut Fake::bowl()), [point([12, 5])]);
}

#[test]
fn any_challenger_beats_an_incumbent_that_fails() {
    let mut fake = Fake::new(|config, batch_size, _| match config {
        DEFAULT => Outcome::Crashed("illegal address".to_owned()),
        _ => bowl(config, batch_size),
    });
    let summary = run(&problems(&[1]), &settings(2), &mut fake);
    assert_ne!(summary.choices[0].point, point(DEFAULT));
    assert_eq!((summary.choices[0].default, summary.choices[0].incumbent), (None, None));
    assert_eq!(summary.count(OutcomeKind::Crashed), 2);
}

#[test]
fn reserves_replace_finalists_that_fail() {
    let mut fake = Fake::new(|config, batch_size, effort| match (config, effort) {
        ([4, _], Effort::Final) => Outcome::BuildFailed("ptxas failed".to_owned()),
        _ => bowl(config, batch_size),
    });
    let summary = run(&problems(&[4]), &settings(64), &mut fake);
    assert_eq!(summary.choices[0].timing.median_us, 103.0);
}

#[test]
fn a_config_that_is_wrong_anywhere_wins_nowhere() {
    let mut fake = Fake::new(|config, batch_size, _| match (config, batch_size) {
        ([3, 5], 4) => Outcome::Wrong("error 0.3".to_owned()),
        _ => bowl(config, batch_size),
    });
    assert!(!winners(&problems(&[3, 4]), 64, &mut fake).contains(&point([3, 5])));
}

#[test]
fn a_failed_build_is_retried_at_one_more_batch_size() {
    let mut fake = Fake::new(|config, batch_size, _| match (config, batch_size) {
        ([3, 4], _) | ([3, 5], 1) => Outcome::BuildFailed("no".to_owned()),
        _ => bowl(config, batch_size),
    });
    let mut settings = settings(30);
    settings.hints = vec![point([3, 4]), point([3, 5])];
    let summary = run(&problems(&[1, 2, 3, 4]), &settings, &mut fake);
    assert_eq!(fake.asked([3, 4], Effort::Screen), [1, 2]);
    assert_eq!(summary.choices[2].point, point([3, 5]));
}

#[test]
fn a_disturbed_reading_does_not_lose_the_winner() {
    let mut disturbed = false;
    let mut fake = Fake::new(move |config, batch_size, _| match (config, batch_size) {
        ([4, 5], 4) if !std::mem::replace(&mut disturbed, true) => Outcome::timed(400.0),
        _ => bowl(config, batch_size),
    });
    assert_eq!(winners(&problems(&[3, 4]), 40, &mut fake)[1], point([4, 5]));
}

#[test]
fn what_is_rejected_or_hopeless_is_not_asked_for() {
    let us = |c: &[u32; 2], batch_size: u32| 10.0 * 4f64.powi(c[0].abs_diff(batch_size) as i32) + f64::from(c[1]);
    let space = space()
        .require(|c, _| if c[1] == 8 { Err(Rejection::new("too deep")) } else { Ok(()) })
        .estimate(move |c, batch_size| Estimate::new(us(c, batch_size)));
    let mut fake = Fake::new(move |config, batch_size, _| Outcome::timed(us(&config, batch_size)));
    let summary = search(&space, &problems(&[1, 8]), &settings(12), &mut fake, &mut |_| ()).unwrap();
    assert_eq!(summary.choices[1].point, point([8, 1]));
    assert_eq!(fake.asked([8, 1], Effort::Screen), [8]);
    assert!(fake.evaluated.iter().flat_map(|request| &request.points).all(|point| point.0[1] != 8));
}

#[test]
fn a_batch_size_where_nothing_runs_is_reported() {
    let mut fake = Fake::new(|config, batch_size, _| match batch_size {
        8 => Outcome::Rejected("out of memory".to_owned()),
        6 => Outcome::timed(f64::NAN),
        _ => bowl(config, batch_size),
    });
    let summary = run(&problems(&[1, 6, 8]), &settings(5), &mut fake);
    assert_eq!(summary.choices.len(), 1);
    assert_eq!(summary.failed[0].0, 6);
    assert_eq!(summary.failed[1], (8, "no config ran; the first failure was rejected: out of memory".to_owned()));
}

#[test]
fn a_spent_time_limit_still_leaves_a_final() {
    let (mut fake, mut settings) = (Fake::bowl(), settings(30));
    settings.time_limit = Some(Duration::ZERO);
    let summary = run(&problems(&[3]), &settings, &mut fake);
    assert_eq!((summary.evaluated, &summary.choices[0].point), (1, &point(DEFAULT)));
    assert_eq!(fake.asked(DEFAULT, Effort::Final), [3]);
}

#[test]
fn an_exhaustive_search_tries_everything_everywhere() {
    let (mut fake, mut settings) = (Fake::bowl(), settings(1));
    settings.exhaustive = true;
    assert_eq!(run(&problems(&[1, 8]), &settings, &mut fake).evaluated, 64);
    assert_eq!(fake.asked([8, 1], Effort::Screen), [1, 8]);
}

#[test]
fn progress_only_advances_and_ends_complete() {
    let mut reports = Vec::new();
    search(&space(), &problems(&[1, 8]), &settings(1000), &mut Fake::bowl(), &mut |p| reports.push(p)).unwrap();
    assert!(reports.is_sorted_by_key(|report| report.done) && reports.iter().all(|r| r.done <= r.total));
    let last = reports.last().unwrap();
    assert_eq!((last.phase, last.done), (Phase::Final, last.total));
}

#[test]
fn nonsense_is_an_error() {
    struct Mute;
    impl Evaluator for Mute {
        fn evaluate(&mut self, _: &Request) -> Result<Vec<Outcome>, Error> {
            Ok(Vec::new())
        }
    }
    let error = |problems: &[Problem]| {
        search(&space(), problems, &settings(4), &mut Mute, &mut |_| ()).unwrap_err().to_string()
    };
    assert_eq!(error(&problems(&[4, 4])), "cannot search: batch size 4 is listed twice");
    assert!(error(&[Problem::new(1, Point(vec![1]))]).contains("each of the 2 axes"));
    assert_eq!(error(&problems(&[4])), "the evaluator gave 0 outcomes for 1 points");
}

#[test]
fn thirty_noisy_readings_get_far_among_a_million_configs() {
    let space = (0..10).fold(Space::new([1; 10]), |space, i| space.axis(format!("axis {i}"), 0..4, move |c| &mut c[i]));
    let (mut found, mut random) = (0.0, 0.0);
    for seed in 0..10 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let best: [u32; 10] = std::array::from_fn(|_| rng.u32(0..4));
        let term =
            |c: &[u32; 10], i: usize| 0.12 * 0.65f64.powi(i as i32) * f64::from(c[i].abs_diff(best[i])).powf(1.5);
        let log_regret = |c: &[u32; 10]| (0..10).map(|i| term(c, i)).sum::<f64>();
        random += (0..30).map(|_| log_regret(&std::array::from_fn(|_| rng.u32(0..4)))).fold(f64::MAX, f64::min);

        let mut kernel = from_fn(&space, |c, _| Outcome::timed(log_regret(c).exp() * (1.0 + 0.05 * rng.f64())));
        let mut settings = settings(30);
        (settings.seed, settings.lookahead) = (seed, 1);
        let problem = Problem::new(1, space.point(space.base()));
        let summary = search(&space, &[problem], &settings, &mut kernel, &mut |_| ()).unwrap();
        found += log_regret(&space.config(&summary.choices[0].point));
    }
    assert!(found < random / 3.0, "{found} against {random} for random search with no noise");
}
