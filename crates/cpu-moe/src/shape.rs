//! The sizes of a layer and the form of its weights.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, check_size};

/// The most experts, or the longest side of a matrix. A row this long cannot overflow a 32-bit sum.
pub(crate) const MAX_SIZE: usize = 65536;

/// The sizes of one Mixture-of-Experts layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub(crate) experts: usize,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) top_k: usize,
}

impl Shape {
    /// Fails if a size is 0 or above 65536, or if `top_k` exceeds `experts`. No size needs to be a round number.
    pub fn new(experts: usize, hidden: usize, intermediate: usize, top_k: usize) -> Result<Self, Error> {
        check_size("expert_num", experts, 1, MAX_SIZE)?;
        check_size("hidden_size", hidden, 1, MAX_SIZE)?;
        check_size("intermediate_size", intermediate, 1, MAX_SIZE)?;
        check_size("num_experts_per_tok", top_k, 1, experts)?;
        Ok(Self { experts, hidden, intermediate, top_k })
    }

    /// The number of experts, E.
    pub fn experts(&self) -> usize {
        self.experts
    }

    /// The width of a token, H.
    pub fn hidden(&self) -> usize {
        self.hidden
    }

    /// The width inside an expert, I.
    pub fn intermediate(&self) -> usize {
        self.intermediate
    }

    /// The number of experts that each token is routed to.
    pub fn top_k(&self) -> usize {
        self.top_k
    }
}

/// How weights are stored. Its names are `int8`, `int4` (groups of 32), `int4-g64`, `int4-g128` and `int4-row`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quant {
    /// Eight bits a weight, and a scale for each row.
    #[default]
    Int8,
    /// Four bits a weight, and a step and zero point for each group.
    Int4(Group),
}

/// The weights of one row that share an int4 step and zero point.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Group {
    /// 32 weights: 4.25 bits each.
    #[default]
    Of32,
    /// 64 weights.
    Of64,
    /// 128 weights.
    Of128,
    /// The whole row, as in KTransformers.
    Row,
}

impl Group {
    /// The base-2 logarithm of the number of weights.
    pub(crate) fn shift(self) -> u32 {
        match self {
            Self::Of32 => 5,
            Self::Of64 => 6,
            Self::Of128 => 7,
            Self::Row => MAX_SIZE.ilog2(),
        }
    }
}

impl Quant {
    /// int4 in groups of 32.
    pub const INT4: Self = Self::Int4(Group::Of32);

    pub(crate) const ALL: [Self; 5] =
        [Self::Int8, Self::INT4, Self::Int4(Group::Of64), Self::Int4(Group::Of128), Self::Int4(Group::Row)];

    /// The most error that a correct layer shows on normally distributed weights and inputs, as mean absolute error
    /// over mean absolute reference.
    pub fn tolerance(self) -> f64 {
        match self {
            Self::Int8 => 0.05,
            Self::Int4(Group::Of32) => 0.17,
            Self::Int4(Group::Of64 | Group::Of128) => 0.22,
            Self::Int4(Group::Row) => 0.35,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Int8 => "int8",
            Self::Int4(Group::Of32) => "int4",
            Self::Int4(Group::Of64) => "int4-g64",
            Self::Int4(Group::Of128) => "int4-g128",
            Self::Int4(Group::Row) => "int4-row",
        }
    }
}

impl fmt::Display for Quant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Quant {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|quant| quant.name().eq_ignore_ascii_case(&name.replace('_', "-"))).ok_or_else(
            || Error::Name {
                kind: "quantisation",
                name: name.to_owned(),
                expected: "int8, int4, int4-g64, int4-g128 or int4-row",
            },
        )
    }
}
