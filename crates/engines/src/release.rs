//! An engine's version, beside those that the tables here were read from.

use tiletune_tunecfg::Engine;

type Numbers = [u32; 3];

/// The oldest and the newest release of each engine whose source was read.
const KNOWN: [(Engine, Numbers, Numbers); 3] = [
    (Engine::Vllm, [0, 26, 0], [0, 35, 0]),
    (Engine::Sglang, [0, 5, 12], [1, 0, 1]),
    (Engine::VllmOmni, [0, 24, 0], [0, 30, 0]),
];

/// One release of an engine.
#[derive(Clone, Debug)]
pub struct Release {
    pub(crate) engine: Engine,
    version: Option<String>,
    numbers: Option<Numbers>,
}

fn dotted([major, minor, patch]: Numbers) -> String {
    format!("{major}.{minor}.{patch}")
}

impl Release {
    /// One whose version is not known is taken to be the newest that is.
    pub fn new(engine: Engine, version: Option<String>) -> Self {
        let numbers = version.as_deref().and_then(|version| {
            let digits = |part: &str| part.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
            let mut parts = version.split('.').map(digits);
            Some([parts.next()??, parts.next()??, parts.next().flatten().unwrap_or(0)])
        });
        Self { engine, version, numbers }
    }

    pub fn since(&self, first: Numbers) -> bool {
        self.numbers.is_none_or(|numbers| numbers >= first)
    }

    /// What to say before trusting the tables for this release, unless they were read from it or from both sides of it.
    pub fn doubt(&self) -> Option<String> {
        let &(engine, oldest, newest) = KNOWN.iter().find(|known| known.0 == self.engine)?;
        let (how, nearest) = match self.numbers.zip(self.version.as_ref()) {
            Some((numbers, version)) if numbers > newest => (format!("{engine} {version} is newer than"), newest),
            Some((numbers, version)) if numbers < oldest => (format!("{engine} {version} is older than"), oldest),
            Some(_) => return None,
            None => (format!("no version of {engine} was found to look up in"), newest),
        };
        Some(format!("{how} tiletune's table of default kernels, so they are taken to be those of {}", dotted(nearest)))
    }

    /// Whether the plugin was written for it. SGLang's hook came with 0.5.17.
    pub fn has_plugin(&self) -> bool {
        self.doubt().is_none() && (self.engine != Engine::Sglang || self.since([0, 5, 17]))
    }

    /// Whether it looks for `_down` files.
    pub fn reads_down_files(&self) -> bool {
        self.engine != Engine::Vllm || self.since([0, 34, 0])
    }
}
