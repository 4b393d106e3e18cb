//! The hot host paths: lookup, parsing and merging, at the usual size and at ten times that.

use std::hint::black_box;

use criterion::{BatchSize, Criterion};
use tiletune_tunecfg::{ConfigFile, Entry, Format, STANDARD_BATCH_SIZES, Table};

fn entry(batch_size: u32) -> (u32, Entry) {
    let keys = ["BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"];
    (batch_size, keys.into_iter().zip([64, 128, 128, 32, 4, 3]).collect())
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for sizes in [STANDARD_BATCH_SIZES.to_vec(), (1..=180).map(|step| step * 23).collect()] {
        let mut group = criterion.benchmark_group(format!("{} entries", sizes.len()));
        let entries: Vec<_> = sizes.iter().copied().map(entry).collect();
        let mut file = ConfigFile::new(Format::Flat);
        file.table_mut(None).expect("a flat file has one table").merge(entries.clone(), []);
        let text = file.to_string();

        // Batch sizes vary, so that the branch predictor cannot learn the answer.
        let typed: Table<[u32; 6]> = sizes.iter().map(|&size| (size, [size; 6])).collect();
        let mut rng = fastrand::Rng::with_seed(1);
        group.bench_function("lookup", |b| b.iter(|| black_box(&typed).lookup(rng.u32(1..5000))));
        group.bench_function("parse", |b| b.iter(|| ConfigFile::parse(black_box(&text))));
        group.bench_function("merge", |b| {
            let inputs = || (Table::from_iter(entries.clone()), entries[..3].to_vec(), entries.clone());
            let merge = |(mut table, measured, fillers): (Table, Vec<_>, Vec<_>)| {
                table.merge(measured, fillers);
                table
            };
            b.iter_batched(inputs, merge, BatchSize::SmallInput)
        });
    }
    criterion.final_summary();
}
