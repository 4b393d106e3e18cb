//! A forward call allocates nothing. The count is the whole process's, so this file holds one test.

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tiletune_cpu_moe::{Batch, Config, Expert, Layer, Options, Path, Pool, Quant, Shape, bf16};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn no_call_allocates_whatever_its_length() {
    let (shape, mut options) = (Shape::new(8, 96, 40, 2).unwrap(), Options::default());
    options.max_len = 100;
    let mut layer = Layer::new(shape, Quant::INT4, &Pool::new(2).unwrap(), &options).unwrap();
    let matrix = vec![bf16::ONE; 96 * 40];
    (0..8).for_each(|index| layer.load_expert(index, &Expert::new(&matrix, &matrix, &matrix)).unwrap());
    // The most blocks that there can be.
    let mut config = Config::new(shape, Path::best(), 2);
    config.m_block = 1;
    layer.set_config(config).unwrap();

    let (input, mut output) = (vec![bf16::ONE; 1000 * 96], vec![bf16::ZERO; 1000 * 96]);
    let (ids, weights): (Vec<i64>, _) = ((0..8).cycle().take(2000).collect(), vec![0.5; 2000]);
    // A thread allocates as it starts, and so does the test harness.
    std::thread::sleep(std::time::Duration::from_millis(300));

    let region = Region::new(ALLOCATOR);
    for tokens in [1, 7, 100, 1000] {
        let batch = Batch::new(&input[..tokens * 96], &ids[..tokens * 2], &weights[..tokens * 2]);
        layer.forward(&batch, &mut output[..tokens * 96]).unwrap();
    }
    let change = region.change();
    assert_eq!((change.allocations, change.reallocations), (0, 0));
    assert!(output.iter().all(|&value| value == output[0] && value > bf16::ZERO));
}
