//! A Gaussian process over a growing list of sites, updated one observation at a time.
//!
//! An observation is announced before its value is known. That lowers the variance around it at once, which keeps
//! proposals that are still compiling from being proposed again in slight variations.
//!
//! With `L` the Cholesky factor of the observations' covariance, row `j` of `L^-1 K(observed, sites)` is kept for all
//! sites. Announcing costs one new row, and the posterior mean is the rows weighted by the whitened residuals.

/// The variance of a common offset. All variances are relative to that of the local term.
const OFFSET_VARIANCE: f32 = 1.5;
/// The variance of the prior mean's slope, which lets the data overrule a cost model.
const SLOPE_VARIANCE: f32 = 2.5;
/// The variance of all the effects that one axis has whatever the others are.
const ADDITIVE_VARIANCE: f32 = 0.35;
/// A reading is believed only up to this many deviations above its prediction, since disturbances only ever add time.
const MOST_SURPRISE: f32 = 2.0;
/// The prior deviation counts as this many observations.
const PRIOR_WEIGHT: f32 = 4.0;

/// Where a config lies.
pub(super) struct Site {
    /// Coordinates in which a distance of 0.7 halves the correlation.
    pub position: Vec<f32>,
    /// The place on each axis, in `0..=1`.
    pub places: Vec<f32>,
    /// The prior mean.
    pub prior: f32,
}

/// Sites stored by coordinate, so that the loops over them vectorise.
#[derive(Default)]
struct Sites {
    positions: Vec<Vec<f32>>,
    places: Vec<Vec<f32>>,
    priors: Vec<f32>,
}

impl Sites {
    fn push(&mut self, site: &Site) {
        for (columns, values) in [(&mut self.positions, &site.position), (&mut self.places, &site.places)] {
            columns.resize_with(values.len(), Vec::new);
            columns.iter_mut().zip(values).for_each(|(column, &value)| column.push(value));
        }
        self.priors.push(site.prior);
    }

    fn get(&self, index: usize) -> Site {
        let gather = |columns: &[Vec<f32>]| columns.iter().map(|column| column[index]).collect();
        Site { position: gather(&self.positions), places: gather(&self.places), prior: self.priors[index] }
    }

    /// The prior covariance of each site with `site`.
    fn covariances(&self, site: &Site) -> Vec<f32> {
        let mut sums = vec![0.0; self.priors.len()];
        for (column, at) in self.positions.iter().zip(&site.position) {
            sums.iter_mut().zip(column).for_each(|(squared, other)| *squared += (at - other) * (at - other));
        }
        for (sum, prior) in sums.iter_mut().zip(&self.priors) {
            // The local term is a rational quadratic, a mixture of all length scales: times have cliffs and plains.
            *sum = 1.0 / (1.0 + 2.0 * *sum) + OFFSET_VARIANCE + ADDITIVE_VARIANCE + SLOPE_VARIANCE * site.prior * prior;
        }
        let share = ADDITIVE_VARIANCE / self.places.len() as f32;
        for (column, at) in self.places.iter().zip(&site.places) {
            sums.iter_mut().zip(column).for_each(|(sum, other)| *sum -= share * (at - other).abs());
        }
        sums
    }
}

struct Observation {
    site: usize,
    /// This observation's row of `L`, up to and on the diagonal.
    factors: Vec<f32>,
    pivot: f32,
    /// Its row of `L^-1 K`, with one entry for each site.
    row: Vec<f32>,
}

pub(super) struct Process {
    sites: Sites,
    observed: Sites,
    observations: Vec<Observation>,
    variances: Vec<f32>,
    means: Vec<f32>,
    noise_variance: f32,
    prior_scale: f32,
    scale: f32,
}

impl Process {
    /// `scale` is the expected deviation of the local term, and `noise` that of a reading as a share of it.
    pub fn new(scale: f32, noise: f32) -> Self {
        Self {
            sites: Sites::default(),
            observed: Sites::default(),
            observations: Vec::new(),
            variances: Vec::new(),
            means: Vec::new(),
            noise_variance: noise * noise,
            prior_scale: scale,
            scale,
        }
    }

    pub fn observations(&self) -> usize {
        self.observations.len()
    }

    /// Adds a site, whose mean is its prior until the next [`fit`](Self::fit).
    pub fn add(&mut self, site: &Site) {
        let mut column = self.observed.covariances(site);
        let mut variance = 1.0 + OFFSET_VARIANCE + ADDITIVE_VARIANCE + SLOPE_VARIANCE * site.prior * site.prior;
        for (index, observation) in self.observations.iter_mut().enumerate() {
            column[index] = (column[index] - dot(&observation.factors, &column[..index])) / observation.pivot;
            observation.row.push(column[index]);
            variance -= column[index] * column[index];
        }
        self.variances.push(variance);
        self.means.push(site.prior);
        self.sites.push(site);
    }

    /// Announces an observation at `site`.
    pub fn announce(&mut self, site: usize) {
        let location = self.sites.get(site);
        self.observed.push(&location);
        let mut row = self.sites.covariances(&location);
        let factors = self.observations.iter().map(|earlier| earlier.row[site]).collect();
        for earlier in &self.observations {
            add_scaled(&mut row, -earlier.row[site], &earlier.row);
        }
        let pivot = (self.variances[site].max(0.0) + self.noise_variance).sqrt();
        for (entry, variance) in row.iter_mut().zip(&mut self.variances) {
            *entry /= pivot;
            *variance -= *entry * *entry;
        }
        self.observations.push(Observation { site, factors, pivot, row });
    }

    /// Recomputes the means and the scale from the value at each observed site. One with no value yet is taken to be
    /// as predicted.
    pub fn fit(&mut self, value: impl Fn(usize) -> Option<f32>) {
        self.means.clone_from(&self.sites.priors);
        let (mut squares, mut count) = (PRIOR_WEIGHT * self.prior_scale * self.prior_scale, PRIOR_WEIGHT);
        for observation in &self.observations {
            let Some(value) = value(observation.site) else { continue };
            let limit = MOST_SURPRISE * (squares / count).sqrt();
            let surprise = ((value - self.means[observation.site]) / observation.pivot).min(limit);
            add_scaled(&mut self.means, surprise, &observation.row);
            squares += surprise * surprise;
            count += 1.0;
        }
        self.scale = (squares / count).sqrt();
    }

    pub fn prior(&self, site: usize) -> f32 {
        self.sites.priors[site]
    }

    pub fn mean(&self, site: usize) -> f32 {
        self.means[site]
    }

    /// The deviation of a new reading at `site`.
    pub fn deviation(&self, site: usize) -> f32 {
        self.scale * (self.variances[site].max(0.0) + self.noise_variance).sqrt()
    }
}

fn add_scaled(sum: &mut [f32], factor: f32, terms: &[f32]) {
    for (sum, term) in sum.iter_mut().zip(terms) {
        *sum += factor * term;
    }
}

/// Sums in eight lanes, since the compiler may not reorder one running sum.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut lanes = [0.0; 8];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        lanes = std::array::from_fn(|lane| lanes[lane] + a[lane] * b[lane]);
    }
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn site(x: f32) -> Site {
        Site { position: vec![x], places: vec![x / 4.0], prior: 0.0 }
    }

    #[test]
    fn a_site_added_late_gets_the_same_posterior() {
        let mut process = Process::new(1.0, 0.05);
        [0.0, 1.0, 3.0, 1.5].into_iter().for_each(|x| process.add(&site(x)));
        (0..3).for_each(|index| process.announce(index));
        process.add(&site(1.5));
        process.fit(|index| Some([0.3, -0.4, 0.5][index]));
        assert!((process.mean(1) + 0.4).abs() < 0.01);
        assert!((process.mean(3) - process.mean(4)).abs() < 1e-5);
        assert!((process.deviation(3) - process.deviation(4)).abs() < 1e-4);
        assert!(process.deviation(1) < process.deviation(3) / 3.0);
    }

    #[test]
    fn a_wild_reading_barely_moves_its_twin() {
        let mut process = Process::new(0.1, 0.1);
        [0.0, 0.01].into_iter().for_each(|x| process.add(&site(x)));
        (0..2).for_each(|index| process.announce(index));
        process.fit(|index| Some([0.0, 5.0][index]));
        assert!(process.mean(0) < 0.05);
    }
}
