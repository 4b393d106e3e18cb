//! The search's targets, through each family's own space and cost model, on times recorded on an H100.

use std::path::Path;

use tiletune::Replay;

/// Twenty seeds on every landscape.
fn replays(budget: usize) -> Vec<(String, Vec<Replay>)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/landscapes");
    let files = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let on_file = |file: &Path| {
        let runs: Vec<_> = (0..20).map(|seed| tiletune::replay(file, seed, budget).unwrap()).collect();
        assert!(runs.iter().all(|run| run.evaluated <= budget && run.failed.is_empty()), "{}", file.display());
        (file.display().to_string(), runs)
    };
    let all: Vec<_> = files.filter(|file| file.extension().unwrap() == "csv").map(|file| on_file(&file)).collect();
    assert_eq!(all.len(), 9);
    all
}

fn median(runs: &[Replay], regret: fn(&Replay) -> f64) -> f64 {
    let mut regrets: Vec<_> = runs.iter().map(regret).collect();
    regrets.sort_by(f64::total_cmp);
    regrets[regrets.len() / 2]
}

#[test]
fn the_median_run_of_64_configs_is_within_one_and_a_half_percent() {
    for (file, runs) in replays(64) {
        let (mean, worst) = (median(&runs, |run| run.mean_regret), median(&runs, |run| run.worst_regret));
        assert!(mean <= 1.015 && worst <= 1.06, "{file}: {mean} on average, {worst} at worst");
    }
}

#[test]
fn nine_in_ten_runs_of_128_configs_are_within_one_percent() {
    for (file, runs) in replays(128) {
        let within = runs.iter().filter(|run| run.mean_regret <= 1.01).count();
        assert!(within >= 18, "{file}: {within} of 20");
    }
}
