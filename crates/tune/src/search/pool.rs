//! The points that a search may propose, and where they lie relative to one another.

use std::collections::HashMap;

use fastrand::Rng;
use tiletune_space::{Axis, Estimate, Point, Rejection, Space};

use crate::{Error, Settings};

/// A grid up to this size is enumerated; asking the cost model about it takes some 10 ms for each batch size.
const ENUMERATED: u64 = 1 << 15;
/// Random points that stand for a larger grid, until the search adds relatives of its leaders.
const SAMPLED: usize = 1 << 14;
/// At a millisecond each, this many configs take an exhaustive search over half an hour for one batch size.
const EXHAUSTIBLE: u64 = 1 << 21;
/// Random changes of several axes that each leader adds to a sampled pool.
const MUTANTS: usize = 32;

/// A point's index in the [`Pool`].
pub(super) type Id = usize;

/// What the search needs of a space, whatever its config type, so that the search is compiled once.
pub(crate) trait AnySpace {
    fn axes(&self) -> &[Axis];
    fn size(&self) -> u64;
    fn points(&self) -> Vec<Point>;
    fn neighbours(&self, point: &Point) -> Vec<Point>;
    fn predict(&self, point: &Point, batch_size: u32) -> Result<Option<Estimate>, Rejection>;
}

impl<C: Clone> AnySpace for Space<C> {
    fn axes(&self) -> &[Axis] {
        self.axes()
    }

    fn size(&self) -> u64 {
        self.size()
    }

    fn points(&self) -> Vec<Point> {
        self.points().collect()
    }

    fn neighbours(&self, point: &Point) -> Vec<Point> {
        self.neighbours(point)
    }

    fn predict(&self, point: &Point, batch_size: u32) -> Result<Option<Estimate>, Rejection> {
        self.predict(point, batch_size)
    }
}

/// A space and the points of it met so far.
pub(super) struct Pool<'a> {
    space: &'a dyn AnySpace,
    axes: &'a [Axis],
    points: Vec<Point>,
    ids: HashMap<Point, Id>,
    /// A seeded number in `0..1` for each point, which breaks ties alike at all batch sizes.
    lots: Vec<f32>,
    /// Whether points beyond the first ones are refused.
    closed: bool,
    sampled: bool,
    rng: Rng,
}

impl<'a> Pool<'a> {
    pub fn new(space: &'a dyn AnySpace, listed: Option<&[Point]>, settings: &Settings) -> Result<Self, Error> {
        let size = space.size();
        if listed.is_none() && settings.exhaustive && size > EXHAUSTIBLE {
            return Err(Error::Invalid(format!("{size} configs are too many to try all; the limit is {EXHAUSTIBLE}")));
        }
        let mut pool = Self {
            axes: space.axes(),
            space,
            points: Vec::new(),
            ids: HashMap::new(),
            lots: Vec::new(),
            closed: false,
            sampled: listed.is_none() && !settings.exhaustive && size > ENUMERATED,
            rng: Rng::with_seed(settings.seed),
        };
        let points: Vec<Point> = match listed {
            Some(points) => points.to_vec(),
            None if pool.sampled => {
                let mut draw = || Point(space.axes().iter().map(|axis| any_value(axis, &mut pool.rng)).collect());
                (0..SAMPLED).map(|_| draw()).collect()
            }
            None => space.points(),
        };
        for point in &points {
            pool.intern(point);
        }
        pool.closed = listed.is_some();
        Ok(pool)
    }

    pub fn len(&self) -> usize {
        self.points.len()
    }

    pub fn point(&self, id: Id) -> &Point {
        &self.points[id]
    }

    pub fn lot(&self, id: Id) -> f32 {
        self.lots[id]
    }

    pub fn find(&self, point: &Point) -> Option<Id> {
        self.ids.get(point).copied()
    }

    /// The id of `point`, which is added if it is new and the pool is open.
    pub fn intern(&mut self, point: &Point) -> Option<Id> {
        if self.closed || self.ids.contains_key(point) {
            return self.find(point);
        }
        self.ids.insert(point.clone(), self.points.len());
        self.points.push(point.clone());
        self.lots.push(self.rng.f32());
        Some(self.points.len() - 1)
    }

    pub fn predict(&self, id: Id, batch_size: u32) -> Result<Option<Estimate>, Rejection> {
        self.space.predict(&self.points[id], batch_size)
    }

    pub fn axis_count(&self) -> usize {
        self.axes.len()
    }

    /// The points that differ from `id` on this axis only.
    pub fn line(&mut self, id: Id, axis: usize) -> Vec<Id> {
        let mut point = self.points[id].clone();
        let along = self.axes[axis].values().iter().filter_map(|&value| {
            point.0[axis] = value;
            self.intern(&point)
        });
        along.filter(|&other| other != id).collect()
    }

    /// The known points one step from `id`.
    pub fn neighbours(&self, id: Id) -> Vec<Id> {
        self.space.neighbours(&self.points[id]).iter().filter_map(|point| self.find(point)).collect()
    }

    /// The points worth considering once `id` has done well.
    pub fn relatives(&mut self, id: Id) -> Vec<Id> {
        let mut relatives: Vec<Id> = (0..self.axes.len()).flat_map(|axis| self.line(id, axis)).collect();
        for _ in 0..if self.sampled { MUTANTS } else { 0 } {
            let mut mutant = self.points[id].clone();
            for _ in 0..self.rng.usize(2..=4) {
                let axis = self.rng.usize(..self.axes.len());
                mutant.0[axis] = any_value(&self.axes[axis], &mut self.rng);
            }
            relatives.extend(self.intern(&mutant));
        }
        relatives
    }

    /// The point's place on each axis, in `0..=1` by rank. A value off the grid lies between its neighbours.
    pub fn places(&self, id: Id) -> impl Iterator<Item = f32> {
        self.axes.iter().zip(&self.points[id].0).map(|(axis, value)| {
            let rank = axis.values().binary_search(value).map_or_else(|above| above as f32 - 0.5, |at| at as f32);
            rank / (axis.values().len() - 1).max(1) as f32
        })
    }
}

fn any_value(axis: &Axis, rng: &mut Rng) -> u32 {
    axis.values()[rng.usize(..axis.values().len())]
}
