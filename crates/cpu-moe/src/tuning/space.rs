//! The values worth trying for each field of a config.

use tiletune_space::{AxisValue, Estimate, Rejection, Space};

use super::Task;
use crate::weights::{DEPTH_STEP, HALF_PANEL, PANEL};
use crate::{Config, Path, Prefetch};

/// Numbers the variants of an enum by their place in a list. Journals keep the numbers, so new variants go last.
macro_rules! axis_value {
    ($kind:ident: $($variant:ident),*) => {
        impl AxisValue for $kind {
            fn to_u32(self) -> u32 {
                [$(Self::$variant),*].iter().take_while(|&&variant| variant != self).count() as u32
            }

            fn from_u32(number: u32) -> Option<Self> {
                [$(Self::$variant),*].get(number as usize).copied()
            }
        }
    };
}
axis_value!(Path: Portable, Avx2, AvxVnni, Avx512Vnni, Amx, NeonDot, NeonI8mm);
axis_value!(Prefetch: Off, L1, L2);

/// Powers of two from `least` to `most`, up to the first that covers `side`.
fn doublings(least: usize, most: usize, side: usize) -> Vec<u32> {
    let last = side.next_power_of_two().clamp(least, most);
    (least.ilog2()..=last.ilog2()).map(|power| 1 << power).collect()
}

/// The two fastest paths: the wider one can lose to its lower clock or its padding, but never by two generations.
fn paths(task: &Task) -> Vec<Path> {
    match task.path {
        Some(path) => vec![path],
        None => Path::available().take(2).filter(|&path| path != Path::Portable).collect(),
    }
}

impl Task {
    /// The configs to try at a token count.
    ///
    /// Every field of [`Config`] is an axis at every token count, so any config has a point. Fields that cannot matter
    /// at this count have only their default on the grid.
    pub fn space(&self, tokens: u32) -> Space<Config> {
        build(self, tokens)
    }
}

fn build(task: &Task, tokens: u32) -> Space<Config> {
    let (default, shape, paths) = (task.default_config(), task.shape, paths(task));
    let (decode, longest) = (tokens <= 1, shape.hidden.max(shape.intermediate));
    // What the busiest expert gets, with room for chance.
    let rows = (tokens as usize).min(2 * (tokens as usize * shape.top_k).div_ceil(shape.experts) + 4);

    let up_gate = doublings(HALF_PANEL, 2048, shape.intermediate);
    let down = doublings(PANEL, 1024, shape.hidden / default.threads.max(1) as usize);
    let m_blocks = doublings(32, 1024, rows);
    let micro_tiles =
        paths.iter().flat_map(|path| [2, 3, 4].map(|quarters| path.max_micro_tile() as u32 * quarters / 4));
    let threads = (1..=4).map(|quarters| (task.threads * quarters).div_ceil(4) as u32);

    // The default stands in for the value that covers a whole side, if it is larger still: the two would run alike.
    let grid = |matters: bool, values: &[u32], default: u32| {
        let distinct = values.len().saturating_sub(values.iter().all(|&value| value < default).into());
        [&values[..if matters { distinct } else { 0 }], &[default]].concat()
    };
    let limit = task.threads;
    Space::new(default)
        .axis("n_block_up_gate", grid(decode, &up_gate, default.n_block_up_gate), |c| &mut c.n_block_up_gate)
        .axis("n_block_down", grid(decode, &down, default.n_block_down), |c| &mut c.n_block_down)
        .axis("n_block", grid(true, &doublings(PANEL, 512, longest), default.n_block), |c| &mut c.n_block)
        .axis("m_block", grid(rows > 32, &m_blocks, default.m_block), |c| &mut c.m_block)
        .axis("k_block", grid(true, &doublings(2 * DEPTH_STEP, 8192, longest), default.k_block), |c| &mut c.k_block)
        .axis("n_block_up_gate_prefi", grid(!decode, &up_gate, default.n_block_up_gate_prefi), |c| {
            &mut c.n_block_up_gate_prefi
        })
        .axis("n_block_down_prefi", grid(!decode, &down, default.n_block_down_prefi), |c| &mut c.n_block_down_prefi)
        .axis("micro_tile", grid(!decode, &micro_tiles.collect::<Vec<_>>(), default.micro_tile), |c| &mut c.micro_tile)
        .axis("path", paths, |c| &mut c.path)
        .axis("prefetch", [Prefetch::Off, Prefetch::L1, Prefetch::L2], |c| &mut c.prefetch)
        .axis("threads", threads.chain([default.threads]), |c| &mut c.threads)
        .require(move |config, _| admit(config, limit))
        .estimate({
            let task = task.clone();
            move |config, tokens| estimate(&task, config, tokens)
        })
}

/// The point of the grid that needs the most scratch memory.
pub(super) fn largest(task: &Task, tokens: u32) -> Config {
    let space = build(task, tokens);
    space.config(&tiletune_space::Point(space.axes().iter().filter_map(|axis| axis.values().last().copied()).collect()))
}

pub(super) fn admit(config: &Config, thread_limit: usize) -> Result<(), Rejection> {
    config.validate().and_then(|()| config.path.check()).map_err(|error| Rejection::new(error.to_string()))?;
    match config.threads as usize <= thread_limit {
        true => Ok(()),
        false => Err(Rejection::new(format!("threads is {}, but the pool has {thread_limit}", config.threads))),
    }
}

/// A roofline of a typical core. It only has to steer the search away from narrow paths and idle threads.
fn estimate(task: &Task, config: &Config, tokens: u32) -> Estimate {
    const CORE_GB_PER_S: f64 = 15.0;
    let core_gop_per_s = match config.path {
        Path::Amx => 2000.0,
        Path::Avx512Vnni => 500.0,
        Path::AvxVnni => 250.0,
        Path::NeonI8mm => 200.0,
        Path::Avx2 | Path::NeonDot => 100.0,
        Path::Portable => 20.0,
    };
    // A rate for one microsecond, over a core's rate, is that core's time in microseconds.
    let work = task.rates(tokens, 1.0);
    let (memory_us, multiply_us) = (work.gb_per_s / CORE_GB_PER_S, work.gop_per_s / core_gop_per_s);
    let down_tasks = task.shape.hidden.div_ceil(PANEL * config.task_panels(tokens <= 1).1) as f64;
    let threads = f64::from(config.threads);
    // Down is a third of the work, and its tasks run in waves.
    let share = 2.0 / 3.0 / threads + (down_tasks / threads).ceil() / down_tasks / 3.0;
    Estimate::new(memory_us.hypot(multiply_us) * share).with_feature((config.tile_rows() as f64).log2())
}
