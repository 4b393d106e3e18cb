//! What an engine pays for a config on each call.

use std::hint::black_box;

use criterion::Criterion;
use tiletune::{Engine, Entry, FileName};

fn main() {
    let any_shape = FileName::W8a8 { n: 1, k: 1, block_shape: [128, 128] };
    let tuned = tiletune::embedded().tuned(&any_shape, Engine::Vllm, "NVIDIA H100 80GB HBM3", Entry::new()).unwrap();
    let shapes = [[4608, 7168], [7168, 2048], [4096, 512], [2112, 7168]];
    assert!(shapes.iter().all(|&shape| *tuned.get(shape, 1) != Entry::new()));

    let mut criterion = Criterion::default().configure_from_args();
    let mut call = 0_u32;
    criterion.bench_function("shape and batch size", |bencher| {
        bencher.iter(|| {
            call = call.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            tuned.get(black_box(shapes[call as usize >> 30]), black_box(call >> 8 & 4095) >> (call >> 24 & 7))
        });
    });
    criterion.bench_function("miss", |bencher| bencher.iter(|| tuned.get(black_box([5, 5]), black_box(64))));
    criterion.final_summary();
}
