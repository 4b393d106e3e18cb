//! A task from its space to a file that a layer loads.

#![cfg(feature = "tune")]

use tiletune_cpu_moe::{Config, Error, Layer, Options, Pool, Quant, Shape, Task, processor_name};
use tiletune_tune::{Effort, Evaluator, Outcome, Request};
use tiletune_tunecfg::{ConfigFile, Engine, Entry, Layout};

fn task(experts: usize, hidden: usize, intermediate: usize, top_k: usize, quant: Quant) -> Task {
    let mut task = Task::new(Shape::new(experts, hidden, intermediate, top_k).unwrap(), quant);
    (task.threads, task.layer_num) = (2, Some(1));
    task
}

fn changed(mut config: Config, change: impl FnOnce(&mut Config)) -> Config {
    change(&mut config);
    config
}

#[test]
fn decode_and_prefill_search_their_own_parameters() {
    let task = task(128, 2048, 768, 8, Quant::Int8);
    let blocks_searched = |tokens| {
        let space = task.space(tokens);
        let default = space.point(&task.default_config());
        assert!(space.axes().iter().zip(&default.0).all(|(axis, value)| axis.values().contains(value)));
        assert!(space.points().step_by(97).all(|point| space.predict(&point, tokens).unwrap().unwrap().us() > 0.0));
        let searched = space.axes().iter().filter(|axis| axis.name().contains("block") && axis.values().len() > 1);
        searched.map(|axis| axis.name().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(blocks_searched(1), ["n_block_up_gate", "n_block_down", "n_block", "k_block"]);
    assert_eq!(blocks_searched(256), ["n_block", "m_block", "k_block", "n_block_up_gate_prefi", "n_block_down_prefi"]);
}

#[test]
fn every_neighbour_of_the_default_is_timed_and_right() {
    for (quant, tokens) in [(Quant::Int8, 1), (Quant::INT4, 40)] {
        let task = task(6, 300, 260, 2, quant);
        let space = task.space(tokens);
        let points = space.neighbours(&space.point(&task.default_config()));
        let request = Request { batch_size: tokens, points, effort: Effort::Screen, bar_us: None };
        let outcomes = task.bench(40).unwrap().evaluate(&request).unwrap();
        assert_eq!(outcomes.len(), request.points.len());
        for outcome in outcomes {
            let timing = outcome.timing().unwrap_or_else(|| panic!("{outcome:?}"));
            assert!(timing.median_us > 0.0 && timing.error > 0.0 && timing.error < quant.tolerance());
        }
    }
}

#[test]
fn a_hopeless_config_gets_one_sample() {
    let task = task(6, 64, 64, 2, Quant::Int8);
    let points = vec![task.space(4).point(&task.default_config())];
    let request = Request { batch_size: 4, points, effort: Effort::Compare, bar_us: Some(1e-9) };
    assert_eq!(task.bench(4).unwrap().evaluate(&request).unwrap()[0].timing().unwrap().spread_us, 0.0);
}

#[test]
fn configs_off_the_grid_are_timed_and_invalid_ones_refused() {
    let mut task = task(6, 100, 70, 2, Quant::INT4);
    (task.warm_up_iter, task.test_iter) = (Some(5), Some(2));
    let default = task.default_config();
    let configs = [
        changed(default, |config| (config.m_block, config.k_block, config.n_block_down) = (320, 7168, 96)),
        changed(default, |config| config.n_block_down = 40),
        changed(default, |config| config.threads = 3),
    ];
    let mut bench = task.bench(8).unwrap();
    let outcomes = bench.measure(&configs, 8, Effort::Final).unwrap();
    assert!(matches!(outcomes[0], Outcome::Timed(_)));
    assert_eq!(outcomes[1].reason(), Some("n_block_down is 40, but must be a multiple of 32 from 32 to 65536"));
    assert_eq!(outcomes[2].reason(), Some("threads is 3, but the pool has 2"));
    assert!(matches!(bench.measure(&[default], 9, Effort::Screen).unwrap()[0], Outcome::Rejected(_)));
}

/// Every row has a spare line of 64 bytes and a scale.
fn int8_expert_bytes(hidden: u64, intermediate: u64) -> u64 {
    2 * intermediate * (hidden + 68) + hidden * (intermediate + 68)
}

#[test]
fn memory_is_bounded_for_long_calls_and_a_huge_layer_is_refused() {
    let mut task = task(256, 7168, 2048, 8, Quant::Int8);
    task.max_len = 25600;
    let (weights, tokens) = (256 * int8_expert_bytes(7168, 2048), 25600 * 7168 * 4);
    assert!((weights + tokens..weights + tokens + (400 << 20)).contains(&task.memory_bytes(25600)));

    task.layer_num = Some(1_000_000);
    if cfg!(target_os = "linux") {
        assert!(
            matches!(task.bench(1), Err(Error::TooLarge { needed_bytes, .. }) if needed_bytes == task.memory_bytes(1))
        );
    }
}

#[test]
fn rates_count_each_expert_once() {
    let task = task(128, 2048, 768, 8, Quant::Int8);
    let (expert_gb, giga_weights) = (int8_expert_bytes(2048, 768) as f64 / 1e9, 3.0 * 2048.0 * 768.0 / 1e9);
    for (tokens, experts) in [(1, 8.0), (1024, 128.0)] {
        let rates = task.rates(tokens, 1e6);
        assert_eq!(rates.tokens_per_s, f64::from(tokens));
        assert!((1.0..1.01).contains(&(rates.gb_per_s / (experts * expert_gb))));
        assert!((rates.gop_per_s / (2.0 * 8.0 * giga_weights * f64::from(tokens)) - 1.0).abs() < 1e-9);
    }
}

#[test]
fn a_layer_finds_the_file_of_its_own_task_only() {
    let (task, folder) = (task(6, 100, 70, 2, Quant::INT4), tempfile::tempdir().unwrap());
    let name = task.file_name();
    let path = folder.path().join(name.path(Engine::Native, &processor_name(), None).unwrap());
    let tuned = changed(task.default_config(), |config| config.k_block = 64);
    ConfigFile::update(path, name.format(), |file| {
        let fillers = task.standard_batch_sizes().into_iter().map(|tokens| (tokens, task.default_entry(tokens)));
        file.table_mut(None)?.merge([(32, Entry::from_typed(&tuned)?)], fillers);
        Ok::<_, tiletune_tunecfg::Error>(())
    })
    .unwrap();

    let layer =
        |quant, threads| Layer::new(task.shape, quant, &Pool::new(threads).unwrap(), &Options::default()).unwrap();
    let mut own = layer(Quant::INT4, 2);
    assert!(own.load_tuned(folder.path()).unwrap());
    assert_eq!([own.config(30), own.config(1000)], [tuned, task.default_config()]);
    assert!(!layer(Quant::Int8, 2).load_tuned(folder.path()).unwrap());
    assert!(!layer(Quant::INT4, 1).load_tuned(folder.path()).unwrap());
}
