//! The space: axes over a typed config, its constraints and its cost model.

use std::fmt;
use std::sync::Arc;

use crate::{Axis, AxisValue, Estimate, Point};

/// Why a config cannot run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Rejection(String);

impl Rejection {
    /// A rejection with a one-line reason.
    pub fn new(reason: impl Into<String>) -> Self {
        Self(reason.into())
    }

    /// A rejection for `reason`, unless a rule `holds`.
    pub fn unless(holds: bool, reason: &str) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(reason)) }
    }
}

type Reader<C> = Arc<dyn Fn(&mut C) -> u32 + Send + Sync>;
/// Returns false, and writes nothing, if the number stands for no value of the field's type.
type Writer<C> = Arc<dyn Fn(&mut C, u32) -> bool + Send + Sync>;
type Rule<C, T> = Arc<dyn Fn(&C, u32) -> T + Send + Sync>;

/// The configs of type `C` that a search may try. The [crate's documentation](crate) has an example.
#[derive(Clone)]
pub struct Space<C> {
    base: C,
    axes: Vec<Axis>,
    fields: Vec<(Reader<C>, Writer<C>)>,
    constraints: Vec<Rule<C, Result<(), Rejection>>>,
    cost_model: Option<Rule<C, Estimate>>,
}

impl<C: Clone> Space<C> {
    /// A space that holds only `base`. Fields that get no axis keep their value from it.
    pub fn new(base: C) -> Self {
        Self { base, axes: Vec::new(), fields: Vec::new(), constraints: Vec::new(), cost_model: None }
    }

    /// Tunes the field that `field` selects over `values`, in any order. With no values, it keeps the base's.
    ///
    /// An earlier axis of the same name is replaced, in its place.
    #[must_use]
    pub fn axis<V: AxisValue>(
        mut self,
        name: impl Into<String>,
        values: impl IntoIterator<Item = V>,
        field: impl Fn(&mut C) -> &mut V + Send + Sync + 'static,
    ) -> Self {
        let mut values: Vec<u32> = values.into_iter().map(V::to_u32).collect();
        if values.is_empty() {
            values.push(field(&mut self.base).to_u32());
        }
        let axis = Axis::new(name.into(), values);
        let read_field = Arc::new(field);
        let write_field = Arc::clone(&read_field);
        let reader: Reader<C> = Arc::new(move |config| read_field(config).to_u32());
        let writer: Writer<C> =
            Arc::new(move |config, number| V::from_u32(number).map(|value| *write_field(config) = value).is_some());
        match self.axes.iter().position(|earlier| earlier.name() == axis.name()) {
            Some(index) => (self.axes[index], self.fields[index]) = (axis, (reader, writer)),
            None => {
                self.axes.push(axis);
                self.fields.push((reader, writer));
            }
        }
        self
    }

    /// Adds a constraint on a config at a batch size. Reject only what cannot run; what is merely slow is the cost
    /// model's business.
    #[must_use]
    pub fn require(mut self, constraint: impl Fn(&C, u32) -> Result<(), Rejection> + Send + Sync + 'static) -> Self {
        self.constraints.push(Arc::new(constraint));
        self
    }

    /// Sets the cost model, which predicts a config's time at a batch size. It only orders the search, and is asked
    /// only about configs that the constraints admit.
    #[must_use]
    pub fn estimate(mut self, cost_model: impl Fn(&C, u32) -> Estimate + Send + Sync + 'static) -> Self {
        self.cost_model = Some(Arc::new(cost_model));
        self
    }

    /// The same space on another grid: each axis has the values that `points` have on it, or its own if they have none.
    #[must_use]
    pub fn spanning(mut self, points: &[Point]) -> Self {
        for (index, axis) in self.axes.iter_mut().enumerate() {
            let values: Vec<u32> = points.iter().filter_map(|point| point.0.get(index).copied()).collect();
            if !values.is_empty() {
                *axis = Axis::new(axis.name().to_owned(), values);
            }
        }
        self
    }

    /// The axes, in the order of a point's values.
    pub fn axes(&self) -> &[Axis] {
        &self.axes
    }

    /// The names of the axes, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.axes.iter().map(Axis::name)
    }

    /// The config that the space was built on.
    pub fn base(&self) -> &C {
        &self.base
    }

    /// The config at `point`. A value that is missing, or that its field cannot hold, stays as in the base;
    /// [`admit`](Self::admit) rejects such points.
    pub fn config(&self, point: &Point) -> C {
        let mut config = self.base.clone();
        for ((_, write), &number) in self.fields.iter().zip(&point.0) {
            write(&mut config, number);
        }
        config
    }

    /// The point of `config`, on the grid or off it.
    pub fn point(&self, config: &C) -> Point {
        let mut config = config.clone();
        Point(self.fields.iter().map(|(read, _)| read(&mut config)).collect())
    }

    /// Whether `point` may be run at `batch_size`.
    ///
    /// # Errors
    /// The reason of the first constraint that fails, or that the point does not belong to these axes.
    pub fn admit(&self, point: &Point, batch_size: u32) -> Result<(), Rejection> {
        self.admitted(point, batch_size).map(drop)
    }

    /// Like [`admit`](Self::admit), and gives the cost model's prediction if the space has one.
    ///
    /// # Errors
    /// Those of [`admit`](Self::admit).
    pub fn predict(&self, point: &Point, batch_size: u32) -> Result<Option<Estimate>, Rejection> {
        let config = self.admitted(point, batch_size)?;
        Ok(self.cost_model.as_ref().map(|model| model(&config, batch_size)))
    }

    fn admitted(&self, point: &Point, batch_size: u32) -> Result<C, Rejection> {
        if point.0.len() != self.axes.len() {
            return Err(Rejection(format!("the point has {} values for {} axes", point.0.len(), self.axes.len())));
        }
        let mut config = self.base.clone();
        for ((axis, (_, write)), &number) in self.axes.iter().zip(&self.fields).zip(&point.0) {
            if !write(&mut config, number) {
                return Err(Rejection(format!("{} cannot be {number}", axis.name())));
            }
        }
        self.constraints.iter().try_for_each(|constraint| constraint(&config, batch_size))?;
        Ok(config)
    }

    /// How many points the grid has, admitted or not. Saturates at `u64::MAX`.
    pub fn size(&self) -> u64 {
        self.axes.iter().fold(1, |size, axis| size.saturating_mul(axis.values().len() as u64))
    }

    /// Every point of the grid, admitted or not, in ascending order.
    pub fn points(&self) -> impl Iterator<Item = Point> {
        (0..self.size()).map(|mut rest| {
            let mut values = vec![0; self.axes.len()];
            for (value, axis) in values.iter_mut().zip(&self.axes).rev() {
                let count = axis.values().len() as u64;
                *value = axis.values()[(rest % count) as usize];
                rest /= count;
            }
            Point(values)
        })
    }

    /// The points one step from `point` along one axis, admitted or not.
    pub fn neighbours(&self, point: &Point) -> Vec<Point> {
        let mut neighbours = Vec::new();
        for (index, (axis, &value)) in self.axes.iter().zip(&point.0).enumerate() {
            for step in axis.around(value) {
                let mut neighbour = point.clone();
                neighbour.0[index] = step;
                neighbours.push(neighbour);
            }
        }
        neighbours
    }
}

impl<C: fmt::Debug> fmt::Debug for Space<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Space").field("base", &self.base).field("axes", &self.axes).finish_non_exhaustive()
    }
}
