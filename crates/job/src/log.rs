//! The config files that a server's log says it did not find.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytes;
use tiletune_engines::Missed;

use crate::Error;

/// The most that is read of a log, and of a line at once. The warnings come at a server's start.
const MOST_BYTES: u64 = 1 << 30;
const MOST_LINE_BYTES: u64 = 1 << 20;
const MOST_MISSES: usize = 1024;

#[derive(Debug, Default)]
pub struct Log {
    pub(crate) path: PathBuf,
    pub missed: Missed,
    /// The lines that named the misses.
    pub warnings: String,
}

impl Log {
    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        let fault = |reason: String| Error::new(format!("{}: {reason}", path.display()));
        let file = File::open(path).map_err(Error::io("read", path))?;
        if file.metadata().is_ok_and(|metadata| metadata.len() > MOST_BYTES) {
            return Err(fault("it is over the limit of 1 GiB; keep the server's start, as with `head`".into()));
        }
        let mut lines = BufReader::new(DecodeReaderBytes::new(file.take(MOST_BYTES)));
        let (mut log, mut line) = (Self { path: path.to_owned(), ..Self::default() }, Vec::new());
        while (&mut lines).take(MOST_LINE_BYTES).read_until(b'\n', &mut line).map_err(Error::io("read", path))? > 0 {
            // A log that was copied from a web page has non-breaking spaces.
            let (text, known) = (String::from_utf8_lossy(&line).replace('\u{a0}', " "), log.missed.misses.len());
            log.missed.scan(&text).map_err(fault)?;
            if log.missed.misses.len() > known {
                log.warnings += &text;
            }
            if log.missed.misses.len() + log.missed.notes.len() > MOST_MISSES {
                return Err(fault(format!("it names more than the limit of {MOST_MISSES} files")));
            }
            line.clear();
        }
        match (log.missed.misses.is_empty(), log.missed.notes.first()) {
            (false, _) => Ok(log),
            (true, Some(note)) => Err(fault(note.clone())),
            (true, None) => Err(fault(
                "it has no warning of a missing config, such as \"Config file not found at\", so the server found \
                 its files or ran kernels that read none"
                    .into(),
            )),
        }
    }
}
