//! What a measurement depends on.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Named facts that a time depends on besides its config and batch size: the kernel's source, the compiler, the
/// device, the shape. Trials are reused only under an equal fingerprint. The order of adding does not matter.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Fingerprint(BTreeMap<String, String>);

impl Fingerprint {
    /// A fingerprint with no facts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the fact called `name`.
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.0.insert(name.into(), value.to_string());
        self
    }

    /// The fact called `name`.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The names and values, ordered by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }
}
