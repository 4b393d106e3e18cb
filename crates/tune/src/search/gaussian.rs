//! A Gaussian process over a growing list of sites, updated one observation at a time.
//!
//! An observation is announced before its value is known. That lowers the variance around it at once, which keeps
//! proposals that are still compiling from being proposed again in slight variations.
//!
//! With `L` the Cholesky factor of the observations' covariance, row `j` of `L^-1 K(observed, sites)` is kept for all
//! sites. Announcing costs one new row, and the posterior mean is the rows weighted by the whitened residuals.

/// The variance of a common offset. All variances are relative to that of the local term.
const OFFSET_VARIANCE: f32 = 2.0;
/// The variance of the prior mean's slope, which lets the data overrule a cost model.
const SLOPE_VARIANCE: f32 = 4.0;
/// The variance of all the effects that one axis has whatever the others are.
const ADDITIVE_VARIANCE: f32 = 0.5;
/// A reading is believed only up to this many deviations above its prediction, since disturbances only ever add time.
const MOST_SURPRISE: f32 = 2.0;
/// The prior deviation counts as this many observations.
const PRIOR_WEIGHT: f32 = 4.0;

/// Where a config lies.
pub(super) struct Site {
    /// Coordinates in which a distance of 1 halves the correlation.
    pub position: Vec<f32>,
    /// The place on each axis, in `0..=1`.
    pub places: Vec<f32>,
    /// The prior mean.
    pub prior: f32,
}

impl Site {
    fn covariance(&self, other: &Self) -> f32 {
        let squared: f32 = self.position.iter().zip(&other.position).map(|(a, b)| (a - b) * (a - b)).sum();
        // Matern 3/2: times are continuous in the parameters, but not smooth.
        let distance = (3.0 * squared).sqrt();
        let local = (1.0 + distance) * (-distance).exp();
        let apart: f32 = self.places.iter().zip(&other.places).map(|(a, b)| (a - b).abs().min(1.0)).sum();
        let additive = 1.0 - apart / self.places.len().max(1) as f32;
        local + ADDITIVE_VARIANCE * additive + OFFSET_VARIANCE + SLOPE_VARIANCE * self.prior * other.prior
    }
}

struct Observation {
    site: usize,
    /// The diagonal entry of `L`.
    pivot: f32,
    /// This observation's row, with one entry for each site.
    row: Vec<f32>,
}

pub(super) struct Process {
    sites: Vec<Site>,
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
            sites: Vec::new(),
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
    pub fn add(&mut self, site: Site) {
        let mut column: Vec<f32> = Vec::with_capacity(self.observations.len());
        for observation in &self.observations {
            let earlier = self.observations.iter().zip(&column);
            let explained: f32 = earlier.map(|(earlier, entry)| earlier.row[observation.site] * entry).sum();
            column.push((site.covariance(&self.sites[observation.site]) - explained) / observation.pivot);
        }
        self.variances.push(site.covariance(&site) - column.iter().map(|entry| entry * entry).sum::<f32>());
        for (observation, entry) in self.observations.iter_mut().zip(column) {
            observation.row.push(entry);
        }
        self.means.push(site.prior);
        self.sites.push(site);
    }

    /// Announces an observation at `site`.
    pub fn announce(&mut self, site: usize) {
        let mut row: Vec<f32> = self.sites.iter().map(|other| other.covariance(&self.sites[site])).collect();
        for earlier in &self.observations {
            add_scaled(&mut row, -earlier.row[site], &earlier.row);
        }
        let pivot = (self.variances[site].max(0.0) + self.noise_variance).sqrt();
        for (entry, variance) in row.iter_mut().zip(&mut self.variances) {
            *entry /= pivot;
            *variance -= *entry * *entry;
        }
        self.observations.push(Observation { site, pivot, row });
    }

    /// Recomputes the means and the scale from the value at each observed site. One with no value yet is taken to be
    /// as predicted.
    pub fn fit(&mut self, value: impl Fn(usize) -> Option<f32>) {
        self.means.clear();
        self.means.extend(self.sites.iter().map(|site| site.prior));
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
        self.sites[site].prior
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

#[cfg(test)]
mod tests {
    use super::*;

    fn site(x: f32) -> Site {
        Site { position: vec![x], places: vec![x / 4.0], prior: 0.0 }
    }

    #[test]
    fn a_site_added_late_gets_the_same_posterior() {
        let mut process = Process::new(1.0, 0.05);
        [0.0, 1.0, 3.0, 1.5].into_iter().for_each(|x| process.add(site(x)));
        (0..3).for_each(|index| process.announce(index));
        process.add(site(1.5));
        process.fit(|index| Some([0.3, -0.4, 0.5][index]));
        assert!((process.mean(1) + 0.4).abs() < 0.01);
        assert!((process.mean(3) - process.mean(4)).abs() < 1e-5);
        assert!((process.deviation(3) - process.deviation(4)).abs() < 1e-4);
        assert!(process.deviation(1) < process.deviation(3) / 3.0);
    }

    #[test]
    fn a_wild_reading_barely_moves_its_twin() {
        let mut process = Process::new(0.1, 0.1);
        [0.0, 0.01].into_iter().for_each(|x| process.add(site(x)));
        (0..2).for_each(|index| process.announce(index));
        process.fit(|index| Some([0.0, 5.0][index]));
        assert!(process.mean(0) < 0.05);
    }
}
