//! A made-up kernel, and an evaluator that remembers what it was asked.

use tiletune_space::{Point, Space};
use tiletune_tune::{BuildFacts, Effort, Error, Evaluator, Outcome, Problem, Request, Settings, Summary, search};

pub const DEFAULT: [u32; 2] = [1, 1];

/// An 8 x 8 grid.
pub fn space() -> Space<[u32; 2]> {
    Space::new(DEFAULT).axis("x", 1..=8, |c| &mut c[0]).axis("y", 1..=8, |c| &mut c[1])
}

pub fn point(config: [u32; 2]) -> Point {
    Point(config.to_vec())
}

pub fn problems(batch_sizes: &[u32]) -> Vec<Problem> {
    batch_sizes.iter().map(|&batch_size| Problem::new(batch_size, point(DEFAULT))).collect()
}

/// Least at x = the batch size and y = 5.
pub fn bowl([x, y]: [u32; 2], batch_size: u32) -> Outcome {
    Outcome::timed(f64::from(100 + 3 * x.abs_diff(batch_size).pow(2) + 2 * y.abs_diff(5).pow(2)))
}

pub fn settings(budget: usize) -> Settings {
    let mut settings = Settings::default();
    (settings.budget, settings.lookahead) = (budget, 4);
    settings
}

pub fn run(problems: &[Problem], settings: &Settings, evaluator: &mut dyn Evaluator) -> Summary {
    search(&space(), problems, settings, evaluator, &mut |_| ()).unwrap()
}

type Kernel = Box<dyn FnMut([u32; 2], u32, Effort) -> Outcome>;

pub struct Fake {
    kernel: Kernel,
    pub evaluated: Vec<Request>,
    /// Each with the number of requests evaluated before it.
    pub prepared: Vec<(usize, Request)>,
    /// The run breaks when this many requests have been evaluated.
    pub lifetime: usize,
}

impl Fake {
    pub fn new(kernel: impl FnMut([u32; 2], u32, Effort) -> Outcome + 'static) -> Self {
        Self { kernel: Box::new(kernel), evaluated: Vec::new(), prepared: Vec::new(), lifetime: usize::MAX }
    }

    pub fn bowl() -> Self {
        Self::new(|config, batch_size, _| bowl(config, batch_size))
    }

    /// The batch size of each request of this effort that held `config`.
    pub fn asked(&self, config: [u32; 2], effort: Effort) -> Vec<u32> {
        let requests = self.evaluated.iter().filter(|r| r.effort == effort && r.points.contains(&point(config)));
        requests.map(|request| request.batch_size).collect()
    }
}

impl Evaluator for Fake {
    fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, Error> {
        if self.evaluated.len() == self.lifetime {
            return Err(Error::evaluator("the device is gone"));
        }
        self.evaluated.push(request.clone());
        Ok(request.points.iter().map(|p| (self.kernel)([p.0[0], p.0[1]], request.batch_size, request.effort)).collect())
    }

    fn prepare(&mut self, upcoming: &Request) {
        self.prepared.push((self.evaluated.len(), upcoming.clone()));
    }

    fn build_facts(&self, point: &Point) -> Option<BuildFacts> {
        let facts = BuildFacts { compile_s: 0.25, shared_bytes: 1024 * point.0[0], registers: 40, local_bytes: 0 };
        self.evaluated.iter().any(|request| request.points.contains(point)).then_some(facts)
    }
}
