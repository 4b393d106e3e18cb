//! Tunes a kernel that tiletune knows nothing about: a blocked transpose.
//!
//! `cargo run --release --example own_kernel`

use std::time::Instant;

use tiletune::{Custom, Outcome, Space};

const WIDTH: usize = 2048;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
struct Block {
    rows: u32,
    columns: u32,
}

fn transpose(from: &[u32], to: &mut [u32], block: &Block) {
    let (height, rows, columns) = (from.len() / WIDTH, block.rows as usize, block.columns as usize);
    for (top, left) in
        (0..height).step_by(rows).flat_map(|top| (0..WIDTH).step_by(columns).map(move |left| (top, left)))
    {
        for column in left..left + columns {
            (top..height.min(top + rows)).for_each(|row| to[column * height + row] = from[row * WIDTH + column]);
        }
    }
}

fn main() -> anyhow::Result<()> {
    let space = Space::new(Block { rows: 1, columns: 64 })
        .axis("rows", [1, 4, 8, 16, 32, 64], |block| &mut block.rows)
        .axis("columns", [4, 8, 16, 32, 64, 128], |block| &mut block.columns);
    let from: Vec<u32> = (0..1024 * WIDTH as u32).collect();
    let measure = |block: &Block, height: u32| {
        let (height, mut to) = (height as usize, vec![u32::MAX; height as usize * WIDTH]);
        let start = Instant::now();
        transpose(&from[..height * WIDTH], &mut to, block);
        let time_us = 1e6 * start.elapsed().as_secs_f64();
        let right = to.iter().enumerate().all(|(at, &value)| value == from[at % height * WIDTH + at / height]);
        if right { Outcome::timed(time_us) } else { Outcome::Wrong("not the transpose".into()) }
    };

    let kernel = Custom::new("transpose", [("width", WIDTH)], &tiletune::cpu_moe::processor_name(), "1");
    let table = kernel.tune(&space, &[16, 128, 1024], tempfile::tempdir()?, measure)?;
    println!("for 900 rows: {:?}", table.lookup(900));
    Ok(())
}
