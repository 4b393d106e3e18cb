//! A config file in memory, and its text.

mod nested;
mod parse;
mod section;

use std::fmt;
use std::path::Path;

use serde::Serialize;
use serde_json::ser::PrettyFormatter;
use serde_json::{Map, Serializer, Value};

pub use self::section::Section;
use crate::atomic::{FolderLock, expect_file};
use crate::json::{self, Quirk, QuirkKind};
use crate::{Error, FORMAT_VERSION, Table};

pub(crate) const VERSION_KEY: &str = "format_version";
pub(crate) const TRITON_KEY: &str = "triton_version";
pub(crate) const COMMENT_KEY: &str = "_comment";

/// How the tables are arranged in a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// One table: the fused MoE, W8A8 and LoRA files of vLLM and SGLang.
    Flat,
    /// One table for each [`Section`]: vllm-omni's MoT files.
    Mot,
    /// One table and a format version: the files of tiletune's own kernels.
    Native,
    /// Keyed by adapter slots, slices, batch size, K and N: vLLM's LoRA files. Each [`Section`] is one of its tables.
    #[doc(hidden)]
    Nested,
}

impl Format {
    fn has_sections(self) -> bool {
        matches!(self, Self::Mot | Self::Nested)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Flat => "flat engine",
            Self::Mot => "MoT",
            Self::Native => "native",
            Self::Nested => "nested LoRA",
        })
    }
}

/// A config file of any [`Format`]. It displays as the text that is saved.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigFile {
    pub(crate) format: Format,
    pub(crate) triton_version: Option<Value>,
    /// Empty in a file with sections.
    pub(crate) table: Table,
    pub(crate) sections: Vec<(Section, Table)>,
    pub(crate) quirks: Vec<Quirk>,
}

impl ConfigFile {
    /// A file with no entries.
    pub fn new(format: Format) -> Self {
        Self { format, triton_version: None, table: Table::new(), sections: Vec::new(), quirks: Vec::new() }
    }

    /// Parses a file's contents, telling the format from its keys. `{}` is taken to be flat.
    pub fn parse(bytes: impl AsRef<[u8]>) -> Result<Self, Error> {
        parse::config_file(bytes.as_ref())
    }

    /// Reads and [`parse`](Self::parse)s a file. Errors name the file and the line.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        Self::parse(json::read_bytes(path)?).map_err(|error| error.in_file(path))
    }

    /// Reads the file at `path` (or starts an empty one), lets `change` edit it, and saves it, making any missing folder.
    ///
    /// Other threads and processes that update a file in the same folder wait meanwhile, so none loses another's
    /// entries, and `change` must not itself update one. The old file is replaced in one step. It stays as it was if
    /// it cannot be read, if it has another format, if `change` fails, or if the disk fills or the process dies.
    pub fn update<T, E: From<Error>>(
        path: impl AsRef<Path>,
        format: Format,
        change: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let path = path.as_ref();
        let lock = FolderLock::around(path)?;
        expect_file(path).map_err(Error::io("read", path))?;
        let before = match Self::read(path) {
            Ok(file) if file.format == format => file,
            Ok(file) if file.format == Format::Flat && file.table.is_empty() => Self::new(format),
            Ok(file) => {
                let reason = format!("a {} file, where a {format} file was expected; move it away", file.format);
                return Err(Error::malformed(Some(1), reason).in_file(path).into());
            }
            Err(error) if error.is_not_found() => Self::new(format),
            Err(error) => return Err(error.into()),
        };
        let mut file = before.clone();
        let result = change(&mut file)?;
        if file != before || !before.quirks.is_empty() {
            lock.replace(path, file.to_string().as_bytes())?;
        }
        Ok(result)
    }

    /// The file's format.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The table of a MoT file's `section`, or with `None` the one table of any other file.
    pub fn table(&self, section: Option<&Section>) -> Option<&Table> {
        let shape = section.map(Section::shape);
        self.tables().find(|(known, _)| known.map(Section::shape) == shape).map(|(_, table)| table)
    }

    /// As [`table`](Self::table), to [`merge`](Table::merge) into. A missing section is added, and so is its comment.
    pub fn table_mut(&mut self, section: Option<&Section>) -> Result<&mut Table, Error> {
        let section = match (self.format, section) {
            (Format::Mot, Some(section @ Section { lora: None, .. })) => section,
            (Format::Nested, Some(section @ Section { lora: Some(_), .. })) => section,
            (Format::Nested, _) => return Err(Error::Section("a nested LoRA file has a table for each layer")),
            (Format::Mot, None) => return Err(Error::Section("a MoT file has a table for each shape: name the shape")),
            (_, Some(_)) => return Err(Error::Section("only a MoT file has a table for each shape")),
            (_, None) => return Ok(&mut self.table),
        };
        let index = self.sections.iter().position(|(known, _)| known.shape() == section.shape()).unwrap_or_else(|| {
            self.sections.push((Section { comment: None, ..*section }, Table::new()));
            self.sections.len() - 1
        });
        let (known, table) = &mut self.sections[index];
        if let Some(comment) = &section.comment {
            known.add_comment(comment);
        }
        Ok(table)
    }

    /// Every table in the file, with its section if it has one.
    pub fn tables(&self) -> impl Iterator<Item = (Option<&Section>, &Table)> {
        let only = (!self.format.has_sections()).then_some((None, &self.table));
        only.into_iter().chain(self.sections.iter().map(|(section, table)| (Some(section), table)))
    }

    /// The Triton version that the file says it was tuned with.
    pub fn triton_version(&self) -> Option<&str> {
        self.triton_version.as_ref().map(|version| version.as_str().unwrap_or_default())
    }

    /// States the Triton version, or removes it. Most loaders crash on the key: see
    /// [`FileName::takes_triton_version`](crate::FileName::takes_triton_version).
    pub fn set_triton_version(&mut self, version: Option<&str>) {
        self.triton_version = version.map(Value::from);
    }

    /// What was tolerated in reading the file that an engine would not take as meant.
    pub fn quirks(&self) -> &[Quirk] {
        &self.quirks
    }

    fn to_json(&self) -> Map<String, Value> {
        fn rows(table: &Table) -> impl Iterator<Item = (String, Value)> {
            table.iter().map(|(batch_size, entry)| (batch_size.to_string(), Value::Object(entry.0.clone())))
        }
        let mut top = Map::new();
        top.extend((self.format == Format::Native).then(|| (VERSION_KEY.into(), FORMAT_VERSION.into())));
        top.extend(self.triton_version.clone().map(|version| (TRITON_KEY.into(), version)));
        if self.format == Format::Nested {
            top.extend(nested::to_json(&self.sections));
            return top;
        }
        top.extend(rows(&self.table));
        for (section, table) in &self.sections {
            let comment = section.comment.as_deref().map(|comment| (COMMENT_KEY.into(), comment.into()));
            top.insert(section.to_string(), comment.into_iter().chain(rows(table)).collect());
        }
        top
    }
}

/// As Python's `json.dump` writes it for the engines' tuners: indented, in ASCII, with a final newline.
impl fmt::Display for ConfigFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indent: &[u8] = if self.format == Format::Mot { b"  " } else { b"    " };
        let mut bytes = Vec::new();
        let mut serializer = Serializer::with_formatter(&mut bytes, PrettyFormatter::with_indent(indent));
        self.to_json().serialize(&mut serializer).map_err(|_| fmt::Error)?;

        let had_non_finite = self.quirks.iter().any(|quirk| quirk.kind == QuirkKind::NonFinite);
        for line in String::from_utf8_lossy(&bytes).lines() {
            let unquoted = if had_non_finite { unquote_non_finite(line) } else { None };
            // The engines open files in the locale's encoding, so only ASCII reads the same everywhere.
            for unit in unquoted.as_deref().unwrap_or(line).encode_utf16() {
                match u8::try_from(unit) {
                    Ok(byte) if byte.is_ascii() => fmt::Write::write_char(f, byte.into())?,
                    _ => write!(f, "\\u{unit:04x}")?,
                }
            }
            f.write_str("\n")?;
        }
        Ok(())
    }
}

/// Undoes the quoting that let `Infinity` or `NaN` be read, if the line ends with one, so that its entry is kept.
fn unquote_non_finite(line: &str) -> Option<String> {
    let (body, comma) = line.strip_suffix(',').map_or((line, ""), |body| (body, ","));
    let (start, word) = body.strip_suffix('"')?.rsplit_once(" \"")?;
    matches!(word, "Infinity" | "-Infinity" | "NaN").then(|| format!("{start} {word}{comma}"))
}
