//! Axes, and the points that they span.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One value for each axis of a [`Space`](crate::Space), in the order of the axes.
///
/// These are the values themselves, not indices, so a point may lie off the grid and still be measured.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Point(pub Vec<u32>);

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

/// A type that a tuned field can have. Implement it for an enum to make that enum an axis.
///
/// The search takes values with neighbouring numbers to behave alike.
pub trait AxisValue: Copy + 'static {
    /// The number that stands for this value in a [`Point`].
    fn to_u32(self) -> u32;

    /// The value that `number` stands for, if any.
    fn from_u32(number: u32) -> Option<Self>;
}

impl AxisValue for u32 {
    fn to_u32(self) -> u32 {
        self
    }

    fn from_u32(number: u32) -> Option<Self> {
        Some(number)
    }
}

/// An axis of these panics on a value that does not fit 32 bits.
impl AxisValue for usize {
    fn to_u32(self) -> u32 {
        self.try_into().expect("an axis's values fit 32 bits")
    }

    fn from_u32(number: u32) -> Option<Self> {
        number.try_into().ok()
    }
}

/// What a bare number is when nothing else gives it a type. An axis of these panics on a negative value.
impl AxisValue for i32 {
    fn to_u32(self) -> u32 {
        self.try_into().expect("an axis's values are not negative")
    }

    fn from_u32(number: u32) -> Option<Self> {
        number.try_into().ok()
    }
}

impl AxisValue for bool {
    fn to_u32(self) -> u32 {
        self.into()
    }

    fn from_u32(number: u32) -> Option<Self> {
        (number <= 1).then_some(number == 1)
    }
}

/// A named parameter and the values to try for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Axis {
    name: String,
    values: Vec<u32>,
}

impl Axis {
    pub(crate) fn new(name: String, mut values: Vec<u32>) -> Self {
        values.sort_unstable();
        values.dedup();
        Self { name, values }
    }

    /// The parameter's name, as files and reports spell it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The values on the grid: ascending, distinct, and at least one.
    pub fn values(&self) -> &[u32] {
        &self.values
    }

    /// The nearest grid values below and above `value`, which need not be on the grid.
    pub(crate) fn around(&self, value: u32) -> impl Iterator<Item = u32> {
        let below = self.values.iter().rev().find(|&&v| v < value);
        let above = self.values.iter().find(|&&v| v > value);
        below.into_iter().chain(above).copied()
    }
}
