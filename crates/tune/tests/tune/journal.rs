use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tiletune_space::Space;
use tiletune_tune::{Effort, Evaluator, Fingerprint, Journal, Outcome, Request, Summary, search};

use crate::fake::{Fake, point, problems, run, settings, space};

const VERSION_1: &str = include_str!("journal_v1.jsonl");

fn scratch() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("deep/journal.jsonl");
    fs::create_dir(path.parent().unwrap()).unwrap();
    (folder, path)
}

fn fingerprint() -> Fingerprint {
    Fingerprint::new().with("kernel", "bowl").with("device", "fake")
}

fn resume(path: &Path, fake: &mut Fake) -> Summary {
    let mut evaluator = Journal::open(path).unwrap().resume(&fingerprint(), &space(), fake);
    run(&problems(&[2, 7]), &settings(10), &mut evaluator)
}

fn screen(config: [u32; 2]) -> Request {
    Request { batch_size: 2, points: vec![point(config)], effort: Effort::Screen, bar_us: None }
}

fn notes(journal: &Journal) -> Vec<String> {
    journal.notes().unwrap().into_iter().map(|(_, note)| note).collect()
}

#[test]
fn a_run_cut_short_anywhere_resumes_to_the_same_end() {
    let (_folder, path) = scratch();
    let mut alone = Fake::bowl();
    let summary = resume(&path, &mut alone);
    let whole = fs::read(&path).unwrap();
    let line_ends = (0..whole.len()).filter(|&at| whole[at] == b'\n');
    for length in (0..whole.len()).step_by(97).chain(line_ends).chain([whole.len()]) {
        fs::write(&path, &whole[..length]).unwrap();
        let kept = whole.iter().take(length + 1).filter(|&&byte| byte == b'\n').count().saturating_sub(1);
        let mut fake = Fake::bowl();
        assert_eq!(resume(&path, &mut fake), summary);
        assert_eq!(fake.evaluated, alone.evaluated[kept..]);
        assert!(fake.prepared.len() <= fake.evaluated.len());
        assert_eq!(fs::read(&path).unwrap().trim_ascii_end(), whole.trim_ascii_end());
    }
}

#[test]
fn a_broken_evaluator_loses_nothing() {
    let (_folder, path) = scratch();
    let mut dying = Fake::bowl();
    dying.lifetime = 7;
    let mut evaluator = Journal::open(&path).unwrap().resume(&fingerprint(), &space(), dying);
    let error = search(&space(), &problems(&[2, 7]), &settings(10), &mut evaluator, &mut |_| ()).unwrap_err();
    assert_eq!(error.to_string(), "the device is gone");
    assert_eq!(Journal::read(&path).unwrap().trials().unwrap().len(), 7);
}

#[test]
fn only_the_same_fingerprint_and_axes_are_reused() {
    let (_folder, path) = scratch();
    let journal = Journal::open(&path).unwrap();
    let measured = |fingerprint: &Fingerprint, space: &Space<[u32; 2]>| {
        let mut fake = Fake::bowl();
        journal.resume(fingerprint, space, &mut fake).evaluate(&screen([1, 2])).unwrap();
        !fake.evaluated.is_empty()
    };
    assert!(measured(&fingerprint(), &space()));
    assert!(!measured(&Fingerprint::new().with("device", "fake").with("kernel", "bowl"), &space()));
    assert!(measured(&fingerprint().with("device", "other"), &space()));
    assert!(measured(&fingerprint(), &Space::new([1, 1]).axis("y", [1], |c| &mut c[1]).axis("x", [1], |c| &mut c[0])));
}

#[test]
fn repeated_requests_get_the_newest_runs_answers_in_order() {
    let (_folder, path) = scratch();
    let journal = Journal::open(&path).unwrap();
    let mut clock = 0.0;
    let mut fake = Fake::new(move |_, _, _| {
        clock += 1.0;
        Outcome::timed(clock)
    });
    let thrice =
        |evaluator: &mut dyn Evaluator| [(); 3].map(|()| evaluator.evaluate(&screen([1, 1])).unwrap().remove(0));
    thrice(&mut journal.record(&fingerprint(), &space(), &mut fake));
    thrice(&mut journal.record(&fingerprint(), &space(), &mut fake));
    assert_eq!(thrice(&mut journal.resume(&fingerprint(), &space(), &mut fake)), [4.0, 5.0, 6.0].map(Outcome::timed));
}

#[test]
fn writers_keep_each_others_lines() {
    let (_folder, path) = scratch();
    let shared = Journal::open(&path).unwrap();
    std::thread::scope(|scope| {
        for writer in 0..6 {
            // A handle of its own locks the file as another process would.
            let journal = if writer % 2 == 0 { shared.clone() } else { Journal::open(&path).unwrap() };
            scope.spawn(move || {
                let mut evaluator = journal.record(&fingerprint(), &space(), Fake::bowl());
                (0..100).for_each(|y| drop(evaluator.evaluate(&screen([writer, y])).unwrap()));
            });
        }
    });
    let mut points: Vec<_> = shared.trials().unwrap().into_iter().map(|trial| trial.point).collect();
    points.sort();
    assert_eq!(points, (0..600).map(|index| point([index / 100, index % 100])).collect::<Vec<_>>());
}

#[test]
fn absorbing_twice_adds_once() {
    let ((_a, ours), (_b, theirs)) = (scratch(), scratch());
    let summary = resume(&theirs, &mut Fake::bowl());
    let (journal, shard) = (Journal::open(&ours).unwrap(), Journal::open(&theirs).unwrap());
    journal.note(&fingerprint(), &"ours").unwrap();
    ["a", "b", "a"].iter().for_each(|note| shard.note(&fingerprint(), note).unwrap());
    for other in [&shard, &shard, &journal] {
        journal.absorb(other).unwrap();
    }
    assert_eq!(notes(&journal), ["ours", "a", "b", "a"]);
    assert_eq!(journal.trials().unwrap(), shard.trials().unwrap());
    let mut fake = Fake::bowl();
    assert_eq!((resume(&ours, &mut fake), fake.evaluated.len()), (summary, 0));
}

#[test]
fn reading_creates_and_writes_nothing() {
    let (_folder, path) = scratch();
    let journal = Journal::read(&path).unwrap();
    assert!(journal.trials().unwrap().is_empty() && journal.note(&fingerprint(), &1).is_err() && !path.exists());
}

#[test]
fn version_1_stays_readable() {
    let (_folder, path) = scratch();
    fs::write(&path, VERSION_1).unwrap();
    let journal = Journal::open(&path).unwrap();
    let trials = journal.trials().unwrap();
    assert_eq!((trials.len(), &*trials[0].fingerprint, trials[0].axes.join(" ")), (8, &fingerprint(), "x y".into()));
    assert_eq!(trials[5].outcome, Outcome::Wrong("error 0.31".to_owned()));
    assert_eq!(notes(&journal), ["chose [2, 5]"]);

    let mut evaluator = journal.resume(&fingerprint(), &space(), Fake::new(|_, _, _| unreachable!()));
    assert_eq!(evaluator.evaluate(&screen([1, 1])).unwrap(), [Outcome::timed(135.5)]);
    assert_eq!(evaluator.build_facts(&point([1, 1])).unwrap().registers, 40);
}

#[test]
fn a_file_that_cannot_be_read_is_named_and_left_alone() {
    let (_folder, path) = scratch();
    let cases = [
        (format!("{VERSION_1}{{\"journal\":2,\"novelty\":1}}\n"), "line 6: journal format 2 is newer than format 1"),
        (VERSION_1.replacen('\n', "\n{\"jour\n", 1), "line 2: not a journal record"),
        (VERSION_1.split_once('\n').unwrap().1.to_owned(), "line 1: no earlier line defines context"),
        ("{\"1\": {\"BLOCK_SIZE_M\": 16}}".to_owned(), "line 1: not a journal record"),
        ("x".repeat(17 << 20), "line 1: a line is longer than 16 MiB"),
    ];
    for (text, expected) in cases {
        fs::write(&path, &text).unwrap();
        let error = Journal::open(&path).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{}, {expected}", path.display())), "{error}");
        assert!(fs::read_to_string(&path).unwrap() == text);
    }
}

#[test]
fn damaged_journals_never_panic() {
    let (_folder, path) = scratch();
    let mut rng = fastrand::Rng::with_seed(8);
    let opened = (0..1000).filter(|_| {
        fs::write(&path, crate::landscape::mutated(VERSION_1, &mut rng)).unwrap();
        Journal::read(&path).and_then(|journal| journal.trials()).is_ok()
    });
    assert!((1..1000).contains(&opened.count()));
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_one_clear_error() {
    let journal = Journal::open("/dev/full").unwrap();
    let error = journal.record(&fingerprint(), &space(), Fake::bowl()).evaluate(&screen([1, 1])).unwrap_err();
    assert!(error.to_string().starts_with("cannot append to /dev/full: No space left"), "{error}");
}
