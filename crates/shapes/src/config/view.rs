//! Reading a field as a size, a switch, a word or a list.

use serde_json::Value;

use super::Config;
use super::fields::Field;
use crate::error::shorten;
use crate::{Error, MAX_LAYERS, MAX_SIZE};

/// Fields are read once for each layer, so their length is bounded. This is room to name every layer by number.
const MAX_TEXT_BYTES: usize = 1 << 14;

/// The fields as one layer, or the whole model, sees them. Sizes are at most [`MAX_SIZE`], so a product of two of
/// them and a small factor cannot overflow.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(crate) config: &'a Config,
    /// The layer's index, and the number of layers.
    pub(super) layer: Option<(usize, usize)>,
}

impl<'a> View<'a> {
    pub(crate) fn at_layer(self, index: usize, layers: usize) -> Self {
        Self { layer: Some((index, layers)), ..self }
    }

    /// The layer's index; 0 for the whole model.
    pub(crate) fn index(self) -> usize {
        self.layer.map_or(0, |(index, _)| index)
    }

    fn find(self, field: Field) -> Option<(&'static str, &'a Value)> {
        let measured = self.layer.and_then(|(index, _)| self.config.measured.get(index)?.get(field.name()));
        measured.map(|value| (field.name(), value)).or_else(|| self.config.find(field))
    }

    pub(crate) fn has(self, field: Field) -> bool {
        self.find(field).is_some()
    }

    /// A size that must be given.
    pub(crate) fn size(self, field: Field) -> Result<u64, Error> {
        self.optional_size(field)?.ok_or_else(|| self.missing(field))
    }

    /// A size that may be left out, but not be 0.
    pub(crate) fn optional_size(self, field: Field) -> Result<Option<u64>, Error> {
        self.whole_number(field, 1)
    }

    /// A count or an index, which may be 0.
    pub(crate) fn count(self, field: Field) -> Result<Option<u64>, Error> {
        self.whole_number(field, 0)
    }

    /// The size of a part that a config switches off by giving 0.
    pub(crate) fn nonzero(self, field: Field) -> Result<Option<u64>, Error> {
        Ok(self.count(field)?.filter(|&size| size > 0))
    }

    fn whole_number(self, field: Field, least: u64) -> Result<Option<u64>, Error> {
        let Some(value) = self.scalar(field)? else { return Ok(None) };
        let number = value.as_u64().or_else(|| value.as_str()?.trim().parse().ok());
        match number.filter(|number| (least..=MAX_SIZE.into()).contains(number)) {
            None => Err(self.reject(field, &format!("a whole number from {least} to {MAX_SIZE}"))),
            number => Ok(number),
        }
    }

    pub(crate) fn ratio(self, field: Field) -> Result<Option<f64>, Error> {
        let read = |value: &Value| value.as_f64().filter(|ratio| (0.01..=1000.0).contains(ratio));
        self.read(field, read, "a number from 0.01 to 1000")
    }

    pub(crate) fn switch(self, field: Field) -> Result<Option<bool>, Error> {
        let read = |value: &Value| match value {
            Value::String(word) => word.to_lowercase().parse().ok(),
            _ => value.as_bool().or_else(|| Some(value.as_f64()? != 0.0)),
        };
        self.read(field, read, "true or false")
    }

    pub(crate) fn is_on(self, field: Field) -> Result<bool, Error> {
        Ok(self.switch(field)? == Some(true))
    }

    pub(crate) fn text(self, field: Field) -> Result<Option<&'a str>, Error> {
        self.read(field, Value::as_str, "a word")
    }

    /// The field's items, if it is a list.
    pub(crate) fn list(self, field: Field) -> Option<&'a [Value]> {
        self.find(field)?.1.as_array().map(Vec::as_slice)
    }

    /// Layer numbers, given as a list or as text with commas.
    pub(crate) fn indices(self, field: Field) -> Result<Option<Vec<u64>>, Error> {
        let Some((_, value)) = self.find(field) else { return Ok(None) };
        let indices: Option<Vec<u64>> = match value {
            Value::Array(items) => items.iter().map(Value::as_u64).collect(),
            Value::String(text) if text.len() <= MAX_TEXT_BYTES => {
                text.split_terminator(',').map(|item| item.trim().parse().ok()).collect()
            }
            _ => value.as_u64().map(|only| vec![only]),
        };
        match indices.filter(|indices| indices.len() <= MAX_LAYERS as usize) {
            None => Err(self.reject(field, &format!("a list of at most {MAX_LAYERS} layer numbers"))),
            indices => Ok(indices),
        }
    }

    fn read<T>(self, field: Field, read: impl Fn(&'a Value) -> Option<T>, expected: &str) -> Result<Option<T>, Error> {
        self.scalar(field)?.map(|value| read(value).ok_or_else(|| self.reject(field, expected))).transpose()
    }

    /// The field's value. A list stands for its item for this layer, or for the one value that it repeats.
    pub(crate) fn scalar(self, field: Field) -> Result<Option<&'a Value>, Error> {
        let value = match (self.find(field), self.layer) {
            (Some((_, Value::Array(items))), Some((index, layers))) if items.len() >= layers => items.get(index),
            (Some((_, Value::Array(items))), _) => {
                if items.len() > MAX_LAYERS as usize || items.iter().any(|item| *item != items[0]) {
                    return Err(self.reject(field, "one value, or one for each layer"));
                }
                items.first()
            }
            (found, _) => found.map(|(_, value)| value),
        };
        if value.and_then(Value::as_str).is_some_and(|text| text.len() > MAX_TEXT_BYTES) {
            return Err(self.reject(field, &format!("within the limit of {MAX_TEXT_BYTES} bytes")));
        }
        Ok(value.filter(|value| !value.is_null()))
    }

    pub(crate) fn missing(self, field: Field) -> Error {
        Error::Missing { model: self.config.model.clone(), field: field.name(), flag: field.flag() }
    }

    /// The error for a field whose value is not what is `expected`.
    pub(crate) fn reject(self, field: Field, expected: &str) -> Error {
        let Some((name, value)) = self.find(field) else { return self.missing(field) };
        let (found, flag) = (shorten(&value.to_string()), field.flag());
        self.config.invalid(name, format!("is {found}, but must be {expected}; set it with {flag}"))
    }

    /// A size worked out from others, checked against the limit.
    pub(crate) fn narrow(self, size: u64, what: &str) -> Result<u32, Error> {
        let fitting = u32::try_from(size).ok().filter(|size| (1..=MAX_SIZE).contains(size));
        fitting.ok_or_else(|| {
            self.config.invalid(what, format!("comes to {size}, outside 1 to {MAX_SIZE}; check the sizes"))
        })
    }
}
