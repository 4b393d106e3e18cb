//! Batch sizes to configs, and the engines' rule for the sizes in between.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;

use crate::{Entry, Error};

/// A map from batch size to config that answers any batch size with the nearest key.
///
/// A tie goes to the key that came first in the file (or in the iterator that the table was collected from), as in
/// the engines. Files are written with their keys ascending, so after any change ties go to the smaller key.
///
/// ```
/// # use tiletune_tunecfg::Table;
/// let table: Table<&str> = [(32, "large"), (16, "small")].into_iter().collect();
/// assert_eq!(table.lookup(1), Some(&"small"));
/// assert_eq!(table.nearest(24), Some((32, &"large")));
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Table<T = Entry> {
    /// Ascending. Kept apart from the configs so that a search touches a cache line or two.
    keys: Vec<u32>,
    configs: Vec<T>,
    /// The keys, ascending, that came earlier in the file than the next smaller key, and so win the tie with it.
    early: Vec<u32>,
}

impl<T> Table<T> {
    /// A table with no entries.
    pub const fn new() -> Self {
        Self { keys: Vec::new(), configs: Vec::new(), early: Vec::new() }
    }

    /// The config that an engine would take for `batch_size`; `None` only if the table is empty. Never allocates.
    #[inline]
    pub fn lookup(&self, batch_size: u32) -> Option<&T> {
        self.nearest(batch_size).map(|(_, config)| config)
    }

    /// As [`lookup`](Self::lookup), with the key that was taken.
    #[inline]
    pub fn nearest(&self, batch_size: u32) -> Option<(u32, &T)> {
        let last = self.keys.len().checked_sub(1)?;
        let above = self.keys.partition_point(|&key| key < batch_size).min(last);
        let below = above.saturating_sub(1);
        let (up, down) = (self.keys[above].abs_diff(batch_size), self.keys[below].abs_diff(batch_size));
        let take_above = up < down || (up == down && self.early.binary_search(&self.keys[above]).is_ok());
        let index = if take_above { above } else { below };
        Some((self.keys[index], &self.configs[index]))
    }

    /// The config whose key is exactly `batch_size`.
    pub fn get(&self, batch_size: u32) -> Option<&T> {
        self.keys.binary_search(&batch_size).ok().map(|index| &self.configs[index])
    }

    /// Sets each of `entries`, then adds each of `fillers` whose batch size still has no entry. All else is kept.
    pub fn merge(&mut self, entries: impl IntoIterator<Item = (u32, T)>, fillers: impl IntoIterator<Item = (u32, T)>) {
        let mut merged: BTreeMap<u32, T> = self.keys.drain(..).zip(self.configs.drain(..)).collect();
        merged.extend(entries);
        for (batch_size, filler) in fillers {
            merged.entry(batch_size).or_insert(filler);
        }
        (self.keys, self.configs) = merged.into_iter().unzip();
        self.early.clear();
    }

    /// The batch sizes, ascending.
    pub fn batch_sizes(&self) -> &[u32] {
        &self.keys
    }

    /// The entries, by ascending batch size.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (u32, &T)> {
        self.keys.iter().copied().zip(&self.configs)
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Whether the keys came in ascending order.
    pub fn is_ascending(&self) -> bool {
        self.early.is_empty()
    }
}

impl Table<Entry> {
    /// The same table with each entry converted to the caller's type, so that a lookup parses nothing.
    pub fn to_typed<T: DeserializeOwned>(&self) -> Result<Table<T>, Error> {
        let convert = |(batch_size, entry): (u32, &Entry)| {
            T::deserialize(&entry.0).map_err(|error| Error::Entry(format!("{error} at batch size {batch_size}")))
        };
        let configs = self.iter().map(convert).collect::<Result<_, _>>()?;
        Ok(Table { keys: self.keys.clone(), configs, early: self.early.clone() })
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self::new()
    }
}

/// A repeated key keeps its first place and its last config, as in a Python dictionary.
impl<T> FromIterator<(u32, T)> for Table<T> {
    fn from_iter<I: IntoIterator<Item = (u32, T)>>(entries: I) -> Self {
        let mut sorted = BTreeMap::new();
        for (place, (key, config)) in entries.into_iter().enumerate() {
            let first_place = sorted.get(&key).map_or(place, |&(first, _)| first);
            sorted.insert(key, (first_place, config));
        }
        let mut table = Self::new();
        let mut previous_place = 0;
        for (key, (place, config)) in sorted {
            if place < previous_place {
                table.early.push(key);
            }
            previous_place = place;
            table.keys.push(key);
            table.configs.push(config);
        }
        table
    }
}
