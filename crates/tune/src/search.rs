//! The search: screen configs as a model proposes them, compare the contenders, hold a final.

mod finals;
mod gaussian;
mod model;
mod pool;
mod screen;
mod trials;

use std::collections::HashSet;

use tiletune_space::{Point, Space};

use crate::{Error, Evaluator, Problem, Progress, Settings, Summary};
use pool::{AnySpace, Pool};
use trials::Trials;

/// Finds the fastest config of `space` for each of `problems`, which are the batch sizes of one shape.
///
/// A config is proposed once and screened at every batch size where it could win. The contenders of each batch size
/// are then re-measured together, and the best few meet the incumbent and the default in a final. Only a config timed
/// in that final is chosen, and a challenger only if it beats the incumbent by more than the measured spread.
///
/// Unless a time limit cuts it short, the search makes the same requests whenever it has the same seed and outcomes.
/// The [crate's documentation](crate) has an example.
///
/// # Errors
/// If a batch size appears twice, a point does not have one value for each axis, or the evaluator breaks. Configs
/// that fail are counted in the summary.
pub fn search<C: Clone>(
    space: &Space<C>,
    problems: &[Problem],
    settings: &Settings,
    evaluator: &mut dyn Evaluator,
    progress: &mut dyn FnMut(Progress),
) -> Result<Summary, Error> {
    let mut batch_sizes = HashSet::new();
    if let Some(twice) = problems.iter().find(|problem| !batch_sizes.insert(problem.batch_size)) {
        return Err(Error::Invalid(format!("batch size {} is listed twice", twice.batch_size)));
    }
    let axes = space.axes().len();
    let mut baselines = problems.iter().flat_map(|problem| [&problem.default, &problem.incumbent]);
    if let Some(point) = baselines.find(|point| point.0.len() != axes) {
        return Err(Error::Invalid(format!("{point} does not have one value for each of the {axes} axes")));
    }
    search_among(space, None, problems, settings, evaluator, progress)
}

/// Like [`search`], over the `listed` points in place of the grid if there are any. No other point is ever requested.
pub(crate) fn search_among(
    space: &dyn AnySpace,
    listed: Option<&[Point]>,
    problems: &[Problem],
    settings: &Settings,
    evaluator: &mut dyn Evaluator,
    progress: &mut dyn FnMut(Progress),
) -> Result<Summary, Error> {
    let mut pool = Pool::new(space, listed, settings)?;
    let mut trials = Trials::new(problems, evaluator, progress);
    screen::run(&mut pool, &mut trials, settings)?;
    finals::run(&pool, trials, settings)
}
