//! From JSON to a config file.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::error::excerpt;
use crate::file::{COMMENT_KEY, TRITON_KEY, VERSION_KEY, nested};
use crate::json::{self, Lines, Quirk, QuirkKind};
use crate::{ConfigFile, Entry, Error, FORMAT_VERSION, Format, Section, Table};

pub(crate) fn config_file(bytes: &[u8]) -> Result<ConfigFile, Error> {
    let (document, lines) = json::decode_with_lines(bytes)?;
    let Value::Object(mut top) = document.value else {
        return Err(Error::malformed(Some(1), "not a config file, which is a JSON object keyed by batch size"));
    };
    let mut parser = Parser { lines, quirks: document.quirks };

    let mut file = ConfigFile::new(match top.shift_remove(VERSION_KEY) {
        Some(version) => parser.check_version(&version).map(|()| Format::Native)?,
        None if top.keys().any(|key| section_key(key).is_some()) => Format::Mot,
        None if nested::is_nested(&top) => Format::Nested,
        None => Format::Flat,
    });
    file.triton_version = top.shift_remove(TRITON_KEY);
    if file.format == Format::Mot {
        file.sections = top.into_iter().map(|(key, value)| parser.section(&key, value)).collect::<Result<_, _>>()?;
    } else if file.format == Format::Nested {
        file.sections = parser.nested(top)?;
    } else {
        file.table = parser.table(None, top)?;
    }
    file.quirks = parser.quirks;
    Ok(file)
}

/// The keys of a nested file's table, of which only that of experts has a last.
type Place = ([u32; 4], Option<u32>);

struct Parser {
    lines: Lines,
    quirks: Vec<Quirk>,
}

impl Parser {
    fn fault(&self, keys: &[&str], fault: &str) -> Error {
        let key = excerpt(keys.last().copied().unwrap_or_default());
        Error::malformed(Some(self.lines.of(keys)), format!("{key:?} {fault}"))
    }

    fn check_version(&self, version: &Value) -> Result<(), Error> {
        match version.as_u64() {
            Some(found) if found > FORMAT_VERSION.into() => Err(Error::NewerVersion { path: None, found }),
            Some(1..) => Ok(()),
            _ => Err(self.fault(&[VERSION_KEY], "must be a whole number, 1 or more")),
        }
    }

    fn section(&mut self, key: &str, value: Value) -> Result<(Section, Table), Error> {
        let mut section = section_key(key).ok_or_else(|| self.fault(&[key], "is not a shape of the form K_N"))?;
        let Value::Object(mut rows) = value else {
            return Err(self.fault(&[key], "must hold an object keyed by batch size"));
        };
        section.comment = rows.shift_remove(COMMENT_KEY).map(|comment| match comment {
            Value::String(text) => text,
            other => other.to_string(),
        });
        Ok((section, self.table(Some(key), rows)?))
    }

    fn table(&mut self, section: Option<&str>, rows: Map<String, Value>) -> Result<Table, Error> {
        let row = |(key, value): (String, Value)| {
            let keys: Vec<_> = section.into_iter().chain([key.as_str()]).collect();
            Ok((self.number(&keys, "a batch size")?, self.entry(&keys, value)?))
        };
        rows.into_iter().map(row).collect()
    }

    fn nested(&mut self, top: Map<String, Value>) -> Result<Vec<(Section, Table)>, Error> {
        let mut rows = BTreeMap::new();
        self.descend(top, &[], &[], &mut rows)?;
        let section = |(([slots, slices, k, n], width), rows): (Place, Vec<_>)| {
            (Section { width, ..Section::of_lora(slots, slices, k, n) }, Table::from_iter(rows))
        };
        Ok(rows.into_iter().map(section).collect())
    }

    /// `keys` and their `numbers` lead to `level`. Adds the entries below it to `rows`, under all but their batch size.
    fn descend(
        &mut self,
        level: Map<String, Value>,
        keys: &[&str],
        numbers: &[u32],
        rows: &mut BTreeMap<Place, Vec<(u32, Entry)>>,
    ) -> Result<(), Error> {
        let names =
            ["a number of adapter slots", "a number of slices", "a batch size", "a size K", "a size N", "a width"];
        for (key, value) in level {
            let keys = [keys, &[key.as_str()]].concat();
            let numbers = [numbers, &[self.number(&keys, names[numbers.len()])?]].concat();
            match (&numbers[..], value) {
                (&[slots, slices, size, k, n, ref width @ ..], entry)
                    if !(width.is_empty() && nested::is_level(&entry)) =>
                {
                    rows.entry(([slots, slices, k, n], width.first().copied()))
                        .or_default()
                        .push((size, self.entry(&keys, entry)?));
                }
                (_, Value::Object(inner)) if !inner.is_empty() => self.descend(inner, &keys, &numbers, rows)?,
                _ => return Err(self.fault(&keys, &format!("must hold an object keyed by {}", names[numbers.len()]))),
            }
        }
        Ok(())
    }

    /// The last of `keys`, as `what` it must be.
    fn number(&mut self, keys: &[&str], what: &str) -> Result<u32, Error> {
        let key = keys.last().map_or("", |key| key.trim());
        let digits = match key.split_once('.') {
            Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => {
                json::note(&mut self.quirks, QuirkKind::FloatKey, || self.lines.of(keys));
                whole
            }
            _ => key,
        };
        digits.parse().map_err(|_| self.fault(keys, &format!("is not {what}, a whole number from 0 to 4294967295")))
    }

    fn entry(&mut self, keys: &[&str], value: Value) -> Result<Entry, Error> {
        let Value::Object(mut entry) = value else {
            return Err(self.fault(keys, "must hold an object of kernel parameters"));
        };
        if unquote_numbers(&mut entry) {
            json::note(&mut self.quirks, QuirkKind::QuotedNumber, || self.lines.of(keys));
        }
        Ok(Entry(entry))
    }
}

/// Turns `"64"` into 64 under the keys that are always numbers, and says whether it did. Others, such as Intel's
/// `grf_mode`, are strings by right.
fn unquote_numbers(entry: &mut Map<String, Value>) -> bool {
    let mut any = false;
    for (key, value) in entry {
        if let Some(number) = value.as_str().and_then(|text| text.trim().parse::<u32>().ok())
            && ["block_", "group_", "split_", "num_", "maxnreg"]
                .iter()
                .any(|start| key.to_lowercase().starts_with(start))
        {
            *value = number.into();
            any = true;
        }
    }
    any
}

/// The engine finds a section by comparing strings, so only the plain spelling of a shape is one.
fn section_key(key: &str) -> Option<Section> {
    let (k, n) = key.split_once('_')?;
    Some(Section::new(k.parse().ok()?, n.parse().ok()?)).filter(|section| section.to_string() == key)
}
