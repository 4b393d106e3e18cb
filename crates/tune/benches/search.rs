//! The tuner's own time, with measurements that cost almost nothing.

// criterion_group! defines a public function with no documentation.
#![allow(missing_docs)]

#[allow(dead_code)]
#[path = "../tests/tune/recorded.rs"]
mod recorded;

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use recorded::{NAMES, landscape, path, wide_space};
use tiletune_space::Point;
use tiletune_tune::{
    Effort, Evaluator, Fingerprint, Journal, Landscape, Outcome, Problem, Request, Settings, from_fn, search,
};

fn searching(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("128 of 19200 configs at 18 batch sizes");
    group.sample_size(10);
    for name in [NAMES[0], NAMES[3]] {
        let space = wide_space(name);
        let default = space.point(space.base());
        let problems: Vec<_> =
            landscape(name).batch_sizes().iter().map(|&m| Problem::new(m, default.clone())).collect();
        let mut settings = Settings::default();
        settings.budget = 128;
        let mut kernel =
            from_fn(&space, |c, m| Outcome::timed(space.predict(&space.point(c), m).unwrap().unwrap().us()));
        group.bench_function(name, |b| {
            b.iter(|| search(&space, &problems, &settings, &mut kernel, &mut |_| ()).unwrap())
        });
    }
}

fn journal(criterion: &mut Criterion) {
    let space = wide_space(NAMES[0]);
    let folder = tempfile::tempdir().unwrap();
    let mut group = criterion.benchmark_group("open a journal");
    group.sample_size(10);
    for trials in [10_000, 100_000] {
        let path = folder.path().join(format!("{trials}.jsonl"));
        let kernel = from_fn(&space, |_, m| Outcome::timed(f64::from(m) / 7.0));
        let mut evaluator = Journal::open(&path).unwrap().record(&Fingerprint::new(), &space, kernel);
        for batch_size in 1..=trials {
            let request =
                Request { batch_size, points: vec![Point(vec![64; 7])], effort: Effort::Screen, bar_us: None };
            evaluator.evaluate(&request).unwrap();
        }
        group.bench_function(format!("{trials} trials"), |b| b.iter(|| Journal::read(&path).unwrap()));
    }
}

fn parsing(criterion: &mut Criterion) {
    let bytes = std::fs::read(path(NAMES[3])).unwrap();
    criterion.bench_function("parse a landscape of 1920 configs", |b| {
        b.iter(|| Landscape::parse(black_box(&bytes)).unwrap())
    });
}

criterion_group!(benches, searching, journal, parsing);
criterion_main!(benches);
