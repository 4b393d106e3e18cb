//! The kernel parameters for one batch size.

use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Error;

/// The kernel parameters for one batch size: a JSON object that keeps its keys, known or not, in their order.
///
/// Two entries are equal when they hold the same keys and values, in any order.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Entry(pub(crate) Map<String, Value>);

impl Entry {
    /// An entry with no keys.
    pub fn new() -> Self {
        Self::default()
    }

    /// The entry for a struct or map, with its fields in the order declared.
    pub fn from_typed<T: Serialize + ?Sized>(config: &T) -> Result<Self, Error> {
        match serde_json::to_value(config) {
            Ok(Value::Object(map)) => Ok(Self(map)),
            Ok(_) => Err(Error::Entry("the config is not a struct or a map".into())),
            Err(error) => Err(Error::Entry(error.to_string())),
        }
    }

    /// The entry as the caller's own type.
    pub fn to_typed<T: DeserializeOwned>(&self) -> Result<T, Error> {
        T::deserialize(&self.0).map_err(|error| Error::Entry(error.to_string()))
    }

    /// This entry with `key` set. A key that is already there keeps its place.
    #[must_use]
    pub fn with(mut self, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.0.insert(key.into(), value.into());
        self
    }

    /// This entry with `key` left out.
    #[must_use]
    pub fn without(mut self, key: &str) -> Self {
        self.0.shift_remove(key);
        self
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// The keys and values, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }
}

impl<K: Into<String>, V: Into<Value>> FromIterator<(K, V)> for Entry {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

/// JSON on one line.
impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}
