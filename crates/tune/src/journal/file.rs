//! The journal's file: locking, reading what others appended, and appending whole lines.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use super::Fingerprint;
use super::record::{self, Answer, Record};
use crate::Error;

/// The longest line. A comparison of 33 configs takes 4 KB.
const MAX_LINE_BYTES: u64 = 16 << 20;

/// The records read so far. Each byte of the file is parsed once.
#[derive(Debug)]
pub(super) struct JournalFile {
    path: PathBuf,
    /// None for a missing file that was opened only to read.
    file: Option<File>,
    writable: bool,
    /// The bytes and the line feeds that `records` account for.
    offset: u64,
    line_feeds: u64,
    /// Whether those bytes end inside a line, as after an editor that adds no last line feed.
    unterminated: bool,
    /// Each with its line number.
    records: Vec<(u64, Record)>,
    contexts: HashMap<String, Trials>,
    notes: Vec<usize>,
}

/// The indices in `records` of one context's trials.
#[derive(Debug, Default)]
struct Trials {
    by_batch_size: HashMap<u32, Vec<usize>>,
    /// Those that tell of a build.
    built: Vec<usize>,
}

impl JournalFile {
    pub fn open(path: &Path) -> Result<Self, Error> {
        expect_file(path)?;
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
        }
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        Self::load(path, Some(file.map_err(Error::io("open", path))?), true)
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        expect_file(path)?;
        match File::open(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Self::load(path, None, false),
            file => Self::load(path, Some(file.map_err(Error::io("open", path))?), false),
        }
    }

    fn load(path: &Path, file: Option<File>, writable: bool) -> Result<Self, Error> {
        let mut journal = Self {
            path: path.to_owned(),
            file,
            writable,
            offset: 0,
            line_feeds: 0,
            unterminated: false,
            records: Vec::new(),
            contexts: HashMap::new(),
            notes: Vec::new(),
        };
        journal.refresh()?;
        Ok(journal)
    }

    pub fn error(&self, line: Option<u64>, message: impl Into<String>) -> Error {
        Error::format(self.path.display(), line, message)
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().map(|(_, record)| record)
    }

    pub fn has_context(&self, id: &str) -> bool {
        self.contexts.contains_key(id)
    }

    pub fn count(&self) -> usize {
        self.records.len()
    }

    /// The trials at one batch size among the first `count` records.
    pub fn answers(&self, context: &str, batch_size: u32, count: usize) -> impl Iterator<Item = &Answer> {
        let indices = self.contexts.get(context).and_then(|trials| trials.by_batch_size.get(&batch_size));
        self.at(indices.into_iter().flatten().take_while(move |&&index| index < count))
    }

    /// The trials that tell of a build.
    pub fn built(&self, context: &str) -> impl Iterator<Item = &Answer> {
        self.at(self.contexts.get(context).into_iter().flat_map(|trials| &trials.built))
    }

    fn at<'a>(&'a self, indices: impl Iterator<Item = &'a usize>) -> impl Iterator<Item = &'a Answer> {
        indices.filter_map(|&index| match &self.records[index].1 {
            Record::Trials(answer) => Some(answer),
            _ => None,
        })
    }

    /// Each note with its line number.
    pub fn notes(&self) -> impl Iterator<Item = (u64, &Fingerprint, &serde_json::Value)> {
        self.notes.iter().filter_map(|&index| match &self.records[index] {
            (line, Record::Note { fingerprint, note }) => Some((*line, fingerprint, note)),
            _ => None,
        })
    }

    /// Reads what has been appended since the last call.
    pub fn refresh(&mut self) -> Result<(), Error> {
        self.locked(File::lock_shared, |journal, file| journal.catch_up(file).map(drop))
    }

    /// Appends the records that `make` gives on seeing the whole journal: all of them or, unless killed, none.
    pub fn append(&mut self, make: impl FnOnce(&Self) -> Vec<Record>) -> Result<(), Error> {
        if !self.writable {
            return Err(self.error(None, "the journal was opened only for reading"));
        }
        self.locked(File::lock, |journal, mut file| {
            let torn = journal.catch_up(file)?;
            let mut text = String::from(if journal.unterminated { "\n" } else { "" });
            for record in make(journal) {
                let line = record.to_line();
                // What cannot be read back would spoil the whole file.
                let readable = match line.len() as u64 {
                    ..MAX_LINE_BYTES => Record::from_line(line.as_bytes()).map(drop),
                    _ => Err(too_long()),
                };
                readable.map_err(|problem| journal.error(None, format!("cannot append: {problem}")))?;
                text += &line;
            }
            let end = journal.offset;
            let trimmed = if torn { file.set_len(end) } else { Ok(()) };
            let written =
                trimmed.and_then(|()| file.seek(SeekFrom::Start(end))).and_then(|_| file.write_all(text.as_bytes()));
            written.map_err(|cause| {
                // If this fails too, the part that was written is a torn line, which the next writer removes.
                let _ = file.set_len(end);
                Error::io("append to", &journal.path)(cause)
            })
        })
    }

    pub fn sync(&self) -> Result<(), Error> {
        self.file.iter().try_for_each(File::sync_data).map_err(Error::io("write", &self.path))
    }

    fn locked(
        &mut self,
        lock: fn(&File) -> io::Result<()>,
        action: impl FnOnce(&mut Self, &File) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Some(file) = &self.file else { return Ok(()) };
        let file =
            file.try_clone().and_then(|file| lock(&file).map(|()| file)).map_err(Error::io("lock", &self.path))?;
        let result = action(self, &file);
        result.and(file.unlock().map_err(Error::io("unlock", &self.path)))
    }

    /// Parses the lines after `offset`, and says whether a torn one follows them.
    fn catch_up(&mut self, mut file: &File) -> Result<bool, Error> {
        let length = file.metadata().map_err(Error::io("read", &self.path))?.len();
        let Some(unread) = length.checked_sub(self.offset) else {
            return Err(self.error(None, "the journal was cut short while it was open"));
        };
        file.seek(SeekFrom::Start(self.offset)).map_err(Error::io("read", &self.path))?;
        let mut reader = BufReader::new(file.take(unread));
        let mut line = Vec::new();
        loop {
            line.clear();
            let read = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
            let bytes = read.map_err(Error::io("read", &self.path))? as u64;
            if bytes == MAX_LINE_BYTES {
                return Err(self.error(Some(self.line_feeds + 1), too_long()));
            }
            // No record holds a carriage return, so one can only end a line.
            for part in line.split_inclusive(|&byte| byte == b'\r') {
                let (number, fed, returned) = (self.line_feeds + 1, part.ends_with(b"\n"), part.ends_with(b"\r"));
                let text = part.strip_prefix("\u{feff}".as_bytes()).unwrap_or(part);
                if !fed && !returned && record::is_torn(text) {
                    return Ok(true);
                }
                if !text.trim_ascii().is_empty() {
                    let entered = Record::from_line(text).and_then(|record| self.enter(number, record));
                    entered.map_err(|problem| self.error(Some(number), problem))?;
                }
                self.offset += part.len() as u64;
                self.line_feeds += u64::from(fed || returned && !line.ends_with(b"\r\n"));
                self.unterminated = !fed;
            }
            if !line.ends_with(b"\n") {
                return Ok(false);
            }
        }
    }

    fn enter(&mut self, line: u64, record: Record) -> Result<(), String> {
        let index = self.records.len();
        match &record {
            Record::Context(context) => drop(self.contexts.entry(context.id.clone()).or_default()),
            Record::Trials(answer) => match self.contexts.get_mut(&answer.context) {
                Some(trials) => {
                    trials.by_batch_size.entry(answer.batch_size).or_default().push(index);
                    trials.built.extend(answer.build.map(|_| index));
                }
                None => return Err(format!("no earlier line defines context {:?}", answer.context)),
            },
            Record::Note { .. } => self.notes.push(index),
        }
        self.records.push((line, record));
        Ok(())
    }
}

/// Opening a pipe would wait for ever.
fn expect_file(path: &Path) -> Result<(), Error> {
    match fs::metadata(path) {
        #[cfg(unix)]
        Ok(found) if std::os::unix::fs::FileTypeExt::is_fifo(&found.file_type()) => {
            Err(Error::format(path.display(), None, "it is a pipe, not a regular file"))
        }
        _ => Ok(()),
    }
}

fn too_long() -> String {
    format!("a line is longer than {} MiB", MAX_LINE_BYTES >> 20)
}
