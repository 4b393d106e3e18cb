//! JSON as people really save it.
//!
//! Config files and model configs pass through editors, shells and Python's `json` module, which between them add
//! byte-order marks, UTF-16, `Infinity` and `4096.0`. [`decode`] gives the value that a clean file would, and lists
//! each [`Quirk`] that it passed over, since an engine's own loader is less forgiving.

mod tidy;

use std::borrow::Cow;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::Value;

use crate::Error;

/// The largest file accepted, in bytes. Quantised models that list every layer reach a few megabytes.
pub const MAX_BYTES: usize = 32 << 20;
/// The deepest nesting of objects and lists accepted.
pub const MAX_DEPTH: usize = 64;
/// The most items accepted in one list or object.
pub const MAX_ITEMS: usize = 250_000;
/// The most items accepted in a whole file, which bounds the memory that it takes.
pub const MAX_TOTAL_ITEMS: usize = 2_000_000;

/// A decoded JSON text.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Document {
    /// The value. Whole numbers are integers however they were written; `Infinity`, `-Infinity` and `NaN` are strings.
    pub value: Value,
    /// The first occurrence of each kind of quirk.
    pub quirks: Vec<Quirk>,
}

/// A departure from plain JSON, or from the config format, that was tolerated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quirk {
    /// What was found.
    pub kind: QuirkKind,
    /// Where it was first found, counted from 1.
    pub line: usize,
}

/// The kinds of [`Quirk`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuirkKind {
    /// UTF-8 that opens with a byte-order mark.
    ByteOrderMark,
    /// UTF-16, with or without a byte-order mark.
    Utf16,
    /// A `//` or `/* */` comment.
    Comment,
    /// A comma before a closing bracket.
    TrailingComma,
    /// `Infinity`, `-Infinity` or `NaN`.
    NonFinite,
    /// A whole number written as a float, such as `64.0`.
    WholeFloat,
    /// A batch size written as a float, such as `"64.0"`.
    FloatKey,
    /// A tile size or launch option written as a string, such as `"64"`.
    QuotedNumber,
}

impl QuirkKind {
    /// Whether an engine's loader raises on a file with this quirk. If not, the file loads, but the value reaches
    /// the kernel as a Python float or string, which is no use as a tile size.
    pub fn stops_loader(self) -> bool {
        !matches!(self, Self::NonFinite | Self::WholeFloat | Self::QuotedNumber)
    }
}

impl fmt::Display for Quirk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            QuirkKind::ByteOrderMark => "a byte-order mark",
            QuirkKind::Utf16 => "UTF-16 text",
            QuirkKind::Comment => "a comment",
            QuirkKind::TrailingComma => "a comma before a closing bracket",
            QuirkKind::NonFinite => "Infinity or NaN",
            QuirkKind::WholeFloat => "a whole number written as a float",
            QuirkKind::FloatKey => "a batch size written as a float",
            QuirkKind::QuotedNumber => "a number in quotes",
        };
        let effect = if self.kind.stops_loader() { "cannot load" } else { "would not read as an integer" };
        write!(f, "line {}: {what}, which an engine {effect}", self.line)
    }
}

/// Reads and [`decode`]s a file. Errors name it.
pub fn read(path: &Path) -> Result<Document, Error> {
    decode(&read_bytes(path)?).map_err(|error| error.in_file(path))
}

/// Decodes JSON in UTF-8 or UTF-16, within the limits of this module.
pub fn decode(bytes: &[u8]) -> Result<Document, Error> {
    decode_with_lines(bytes).map(|(document, _)| document)
}

/// Reads just enough of a file to tell whether it is over the limit.
pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(Error::io("read", path))?;
    Ok(bytes)
}

/// The plain JSON that a document was parsed from, line for line with the original.
pub(crate) struct Lines(String);

impl Lines {
    /// The line of a key, given with the keys of the objects around it. It scans the text, so keep it for faults.
    pub(crate) fn of(&self, keys: &[&str]) -> usize {
        let mut offset = 0;
        for key in keys {
            let quoted = Value::from(*key).to_string();
            let rest = &self.0[offset..];
            let is_key = |&at: &usize| rest[at + quoted.len()..].trim_start().starts_with(':');
            offset += rest.match_indices(&quoted).map(|(at, _)| at).find(is_key).unwrap_or(0);
        }
        line_after(&self.0.as_bytes()[..offset])
    }
}

pub(crate) fn decode_with_lines(bytes: &[u8]) -> Result<(Document, Lines), Error> {
    if bytes.len() > MAX_BYTES {
        return Err(Error::malformed(None, format!("larger than the limit of {} MiB for JSON", MAX_BYTES >> 20)));
    }
    let mut quirks = Vec::new();
    let text = to_text(bytes, &mut quirks)?;
    if let Some(reason) = mistaken_for_json(text.trim_start()) {
        return Err(Error::malformed(Some(1), reason));
    }
    let plain = tidy::tidy(&text, &mut quirks)?;
    let value = serde_json::from_str(&plain).map_err(|error| {
        let message = error.to_string();
        let reason = message.rsplit_once(" at line ").map_or(&*message, |(reason, _)| reason);
        let reason = reason.replace("EOF while parsing", "the text ends inside");
        Error::malformed(Some(error.line()), format!("not valid JSON: {reason}"))
    })?;
    Ok((Document { value, quirks }, Lines(plain)))
}

/// What a text is, if it is one of the things that people save by mistake when they mean to save JSON.
fn mistaken_for_json(text: &str) -> Option<&'static str> {
    match text {
        "" => Some("empty, where JSON was expected"),
        _ if text.starts_with("version https://git-lfs") => Some("a Git LFS pointer, not the file; run `git lfs pull`"),
        _ if text.starts_with("```") => Some("a Markdown code fence; remove the ``` lines around the JSON"),
        _ if text.starts_with('<') => Some("a web page, not JSON; save the raw file"),
        _ => None,
    }
}

/// Records a quirk, unless one of its kind is there already.
pub(crate) fn note(quirks: &mut Vec<Quirk>, kind: QuirkKind, line: impl FnOnce() -> usize) {
    if quirks.iter().all(|quirk| quirk.kind != kind) {
        quirks.push(Quirk { kind, line: line() });
    }
}

fn line_after(text: &[u8]) -> usize {
    1 + text.iter().filter(|&&byte| byte == b'\n').count()
}

fn to_text<'a>(bytes: &'a [u8], quirks: &mut Vec<Quirk>) -> Result<Cow<'a, str>, Error> {
    let utf8 = |bytes: &'a [u8]| match str::from_utf8(bytes) {
        Ok(text) => Ok(Cow::Borrowed(text)),
        Err(error) => Err(not_text(&bytes[..error.valid_up_to()])),
    };
    // JSON opens with an ASCII character, so a zero in the first two bytes shows UTF-16 and its byte order.
    let (body, unit): (_, fn([u8; 2]) -> u16) = match bytes {
        [0xEF, 0xBB, 0xBF, body @ ..] => {
            note(quirks, QuirkKind::ByteOrderMark, || 1);
            return utf8(body);
        }
        [0xFF, 0xFE, 0, 0, ..] | [0, 0, ..] | [_, 0, 0, 0, ..] => return Err(not_text(b"")),
        [0xFF, 0xFE, body @ ..] | body @ [_, 0, ..] => (body, u16::from_le_bytes),
        [0xFE, 0xFF, body @ ..] | body @ [0, _, ..] => (body, u16::from_be_bytes),
        _ => return utf8(bytes),
    };
    note(quirks, QuirkKind::Utf16, || 1);
    let (pairs, odd_byte) = body.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    for decoded in char::decode_utf16(pairs.iter().map(|&pair| unit(pair))) {
        text.push(decoded.map_err(|_| not_text(text.as_bytes()))?);
    }
    if odd_byte.is_empty() { Ok(Cow::Owned(text)) } else { Err(not_text(text.as_bytes())) }
}

fn not_text(valid: &[u8]) -> Error {
    Error::malformed(Some(line_after(valid)), "not UTF-8 or UTF-16 text; save it as UTF-8")
}
