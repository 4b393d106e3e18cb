//! Times added up over all the layers of a model.

use std::collections::BTreeMap;

use serde::Serialize;
use tiletune_tunecfg::Engine;

use crate::{Family, Report, TaskReport, geometric_mean};

/// The time of all of a model's layers of some families, on one rank.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// The model and its layout.
    pub model: Option<String>,
    /// Whose kernels.
    pub engine: Engine,
    /// One family, or all those of the model that have the same batch sizes.
    pub families: Vec<Family>,
    /// By batch size.
    pub times: BTreeMap<u32, Total>,
}

/// The microseconds of all those layers at one batch size.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Total {
    /// With the default configs.
    pub default_us: f64,
    /// As the engine comes: with the files that it ships, and the defaults where it has none.
    pub shipped_us: f64,
    /// With the tuned ones.
    pub tuned_us: f64,
}

impl Totals {
    /// A rival's time over the tuned one, by geometric mean over the batch sizes.
    pub fn gain_over(&self, rival: impl Fn(&Total) -> f64) -> f64 {
        geometric_mean(self.times.values().map(|total| rival(total) / total.tuned_us)).unwrap_or(1.0)
    }

    /// Whether a file that the engine ships makes any difference.
    pub fn has_shipped(&self) -> bool {
        self.times.values().any(|total| total.shipped_us != total.default_us)
    }
}

impl Report {
    /// The totals of each family whose layers are all here, at the batch sizes that they all have.
    pub fn totals(&self) -> Vec<Totals> {
        let mut wholes: Vec<Vec<&TaskReport>> = Vec::new();
        for report in self.tasks.iter().filter(|report| report.task.whole.is_some()) {
            match wholes.iter_mut().find(|parts| parts[0].task.whole == report.task.whole) {
                Some(parts) => parts.push(report),
                None => wholes.push(vec![report]),
            }
        }
        let mut totals: Vec<_> = wholes.iter().filter_map(|parts| of_family(parts)).collect();
        let together: Vec<_> = totals.iter().filter_map(|first| of_model(first, &totals)).collect();
        totals.extend(together);
        totals
    }
}

fn add(parts: impl Iterator<Item = BTreeMap<u32, Total>>) -> Option<BTreeMap<u32, Total>> {
    let sum = parts.reduce(|mut sum, part| {
        sum.retain(|size, _| part.contains_key(size));
        for (size, total) in &mut sum {
            total.default_us += part[size].default_us;
            total.shipped_us += part[size].shipped_us;
            total.tuned_us += part[size].tuned_us;
        }
        sum
    });
    sum.filter(|sum| !sum.is_empty())
}

fn of_family(parts: &[&TaskReport]) -> Option<Totals> {
    let task = &parts[0].task;
    if task.whole.as_ref()?.parts != parts.len() {
        return None;
    }
    let (downs, layers): (Vec<&TaskReport>, _) = parts.iter().partition(|part| part.task.is_down());
    let of_layer = |first: &&TaskReport| {
        // A down task times the same two products as its layer's first, and has the last word on them.
        let same_layer = |down: &&&TaskReport| down.task.is_down_of(&first.task);
        let (last, count) = (downs.iter().find(same_layer).unwrap_or(first), first.task.count.map(f64::from));
        let pairs = first.measurements.iter().filter_map(|before| {
            let after = last.measurements.iter().find(|after| after.batch_size == before.batch_size)?;
            let (count, default) = (count?, before.default_us?);
            let [default_us, shipped_us, tuned_us] =
                [default, before.shipped_us.unwrap_or(default), after.time_us].map(|us| count * us);
            Some((before.batch_size, Total { default_us, shipped_us, tuned_us }))
        });
        pairs.collect()
    };
    let times = add(layers.iter().map(of_layer))?;
    Some(Totals { model: task.model.clone(), engine: task.engine, families: vec![task.family], times })
}

/// All of a model's families that serve the same batches, if it has several and `first` is the first of them by name.
fn of_model(first: &Totals, all: &[Totals]) -> Option<Totals> {
    let alike = |each: &&Totals| {
        each.families[0].is_keyed_by_steps() && (&each.model, each.engine) == (&first.model, first.engine)
    };
    let mut parts: Vec<_> = all.iter().filter(alike).collect();
    parts.sort_by_key(|part| part.families[0].as_str());
    let families: Vec<_> = parts.iter().map(|part| part.families[0]).collect();
    // With a family twice, the model was tuned on several devices, and they cannot be paired.
    if families.len() < 2 || families[0] != first.families[0] || families.windows(2).any(|pair| pair[0] == pair[1]) {
        return None;
    }
    Some(Totals { families, times: add(parts.iter().map(|part| part.times.clone()))?, ..first.clone() })
}
