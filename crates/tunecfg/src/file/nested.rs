//! The text of vLLM's LoRA files, which are keyed by adapter slots, slices, batch size, K and N, in that order.
//! Those for experts have their width as a sixth key.
//!
//! vLLM takes the nearest batch size before it looks at a shape. So every shape is written at every batch size that
//! another has, or it would get that other's entry there.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use crate::{Section, Table};

/// Whether a file's top level is keyed by numbers at least two deep. No entry of a flat file is.
pub(super) fn is_nested(top: &Map<String, Value>) -> bool {
    top.values().any(is_level)
}

pub(super) fn is_level(value: &Value) -> bool {
    let is_number = |key: &String| key.trim().parse::<f64>().is_ok();
    value.as_object().is_some_and(|inner| !inner.is_empty() && inner.keys().all(is_number))
}

pub(super) fn to_json(sections: &[(Section, Table)]) -> Map<String, Value> {
    let mut sizes: BTreeMap<_, BTreeSet<u32>> = BTreeMap::new();
    for (section, table) in sections {
        sizes.entry(section.lora).or_default().extend(table.batch_sizes());
    }
    let mut entries = BTreeMap::new();
    for (section, table) in sections {
        let [slots, slices] = section.lora.unwrap_or_default();
        let at =
            |&size: &u32| Some((([slots, slices, size, section.k, section.n], section.width), table.lookup(size)?));
        entries.extend(sizes[&section.lora].iter().filter_map(at));
    }
    let mut top = Value::Object(Map::new());
    for ((keys, width), entry) in entries {
        *keys.iter().chain(&width).fold(&mut top, |inner, key| &mut inner[key.to_string()]) =
            Value::Object(entry.0.clone());
    }
    if let Value::Object(top) = top { top } else { Map::new() }
}
