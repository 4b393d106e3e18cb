//! What a cost model says about one config at one batch size.

use std::ops::Add;

const MAX_FEATURES: usize = 8;

/// A cost model's prediction. The search starts from it and learns where it is wrong, so only the ratios between the
/// configs of one batch size matter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    us: f64,
    build_cost: f64,
    features: [f32; MAX_FEATURES],
    feature_count: usize,
}

impl Estimate {
    /// A predicted time in microseconds. A config whose time is infinite, or otherwise not a positive number, is tried
    /// only by an exhaustive search, or when nothing else runs.
    pub fn new(us: f64) -> Self {
        Self { us, build_cost: 1.0, features: [0.0; MAX_FEATURES], feature_count: 0 }
    }

    /// Says that the config takes `times` as long to compile as a typical one. It must promise that much more to be
    /// tried.
    #[must_use]
    pub fn with_build_cost(mut self, times: f64) -> Self {
        self.build_cost = times;
        self
    }

    /// Adds a quantity derived from the config, such as the logarithm of its occupancy. The search expects the model
    /// to err alike for configs with like features, so scale each one to make a difference of 1 a real change. Features
    /// after the eighth are ignored.
    #[must_use]
    pub fn with_feature(mut self, value: f64) -> Self {
        if let Some(slot) = self.features.get_mut(self.feature_count) {
            *slot = value as f32;
            self.feature_count += 1;
        }
        self
    }

    /// The predicted time in microseconds.
    pub fn us(&self) -> f64 {
        self.us
    }

    /// The expected compile time, as a multiple of a typical config's.
    pub fn build_cost(&self) -> f64 {
        self.build_cost
    }

    /// The derived quantities, in the order they were added.
    pub fn features(&self) -> &[f32] {
        &self.features[..self.feature_count]
    }
}

/// Two launches in a row: the times add, the slower build counts, and the features are the first launch's.
impl Add for Estimate {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let described = if self.feature_count == 0 { other } else { self };
        Self { us: self.us + other.us, build_cost: self.build_cost.max(other.build_cost), ..described }
    }
}
