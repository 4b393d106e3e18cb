//! How the search and the cost model fare on times measured on an H100. The facade's tests hold the search to its
//! targets, through the families' own spaces.

use std::collections::HashSet;

use tiletune_tune::{Outcome, Problem, Settings, from_fn, search};

use crate::recorded::{NAMES, distorted, landscape, replays, rows, space, wide_space, without_cost_model};

#[test]
fn a_poor_cost_model_or_none_costs_little() {
    let poor = NAMES.map(|name| replays(name, 64, 0..3, |seed| distorted(&space(name), 1.3, seed)));
    let none = NAMES.map(|name| replays(name, 64, 0..3, |_| without_cost_model(&space(name))));
    for runs in [poor.concat(), none.concat()] {
        let average = runs.iter().map(|run| run.mean_regret).sum::<f64>() / runs.len() as f64;
        assert!(average <= 1.02, "{average}; random search gets about 1.06");
    }
}

#[test]
fn the_cost_model_rules_out_nothing_that_ran() {
    for name in NAMES {
        let space = space(name);
        for (point, batch_sizes) in rows(name) {
            for batch_size in batch_sizes {
                let prediction = space.predict(&point, batch_size);
                assert!(matches!(prediction, Ok(Some(e)) if e.us().is_finite()), "{name}: {point} at {batch_size}");
            }
        }
    }
}

#[test]
fn a_wide_grid_is_searched_without_compiling_tiles_that_spill_heavily() {
    for name in [NAMES[0], NAMES[3]] {
        let space = wide_space(name);
        let truth = distorted(&space, 1.15, 1);
        let mut tiles = HashSet::new();
        let mut kernel = from_fn(&space, |c, batch_size| {
            tiles.insert(c.tile);
            let us = truth.predict(&space.point(c), batch_size).unwrap().unwrap().us();
            Outcome::timed(if c.maxnreg > 0 { 0.9 * us } else { us })
        });
        let default = space.point(space.base());
        let problems: Vec<_> =
            landscape(name).batch_sizes().iter().map(|&m| Problem::new(m, default.clone())).collect();
        let summary = search(&space, &problems, &Settings::default(), &mut kernel, &mut |_| ()).unwrap();
        drop(kernel);
        assert!(summary.choices.iter().all(|choice| space.config(&choice.point).maxnreg > 0));
        assert!(tiles.iter().all(|tile| tile.block_m * tile.block_n / (32 * tile.warps) < 256));
    }
}
