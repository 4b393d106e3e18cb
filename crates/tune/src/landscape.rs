//! A landscape: the time of every config of a space at every batch size, as a CSV file.

mod cell;
mod read;
mod record;
mod replay;
mod write;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{BuildFacts, Error};
pub use replay::{Replay, ReplayChoice};

/// The largest file. One of 20,000 configs at 18 batch sizes has 4 MB.
const MAX_BYTES: u64 = 64 << 20;

/// A recorded search space, on which a search can be replayed with no device.
///
/// Each row of the file is a config. The columns are its parameters, then `status`, `compile_s`, `shared_bytes`,
/// `registers`, `local_bytes`, `default_for`, and for each batch size M `quick_M` (one reading, in microseconds) and
/// `final_M` (a careful one, for the contenders). Only the parameters, `status` and one `quick_M` are required.
///
/// ```
/// use tiletune_space::Space;
/// use tiletune_tune::{Landscape, Settings};
///
/// let csv = "block,status,default_for,quick_8\n16,ok,8,30.5\n32,ok,,21.0\n64,compile_error,,\n";
/// let landscape = Landscape::parse(csv.as_bytes())?;
/// let space = Space::new(16).axis("block", [16, 32, 64, 128], |block| block);
/// let replay = landscape.replay(&space, &Settings::default())?;
/// assert_eq!(replay.choices[0].config, [("block".to_owned(), 32)]);
/// assert_eq!(replay.mean_regret, 1.0);
/// # Ok::<(), tiletune_tune::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Landscape {
    columns: Vec<String>,
    batch_sizes: Vec<u32>,
    rows: Vec<Row>,
}

#[derive(Clone, Debug, PartialEq)]
struct Row {
    /// One value for each of the landscape's columns.
    config: Vec<u32>,
    /// In lower case.
    status: String,
    build: Option<BuildFacts>,
    default_for: Vec<u32>,
    /// One for each of the landscape's batch sizes.
    quick_us: Vec<Option<f64>>,
    final_us: Vec<Option<f64>>,
}

/// The words of the `status` column.
mod status {
    pub const OK: &str = "ok";
    pub const COMPILE_ERROR: &str = "compile_error";
    pub const TOO_MUCH_SHARED: &str = "too_much_shared";
    pub const REJECTED: &str = "rejected";
    pub const WRONG: &str = "wrong";
    pub const CRASHED: &str = "crashed";
    pub const TIMED_OUT: &str = "timed_out";
    /// Begins the status of a config that was never compiled.
    pub const SKIPPED: &str = "skipped_";
    pub const ATTEMPTED: [&str; 7] = [OK, COMPILE_ERROR, TOO_MUCH_SHARED, REJECTED, WRONG, CRASHED, TIMED_OUT];
}

/// The columns between `status` and `default_for`.
const BUILD_COLUMNS: [&str; 4] = ["compile_s", "shared_bytes", "registers", "local_bytes"];

impl Landscape {
    /// Reads the CSV file at `path`.
    ///
    /// # Errors
    /// If the file cannot be read, and those of [`parse`](Self::parse).
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        read.map_err(Error::io("read", path))?;
        read::parse(&bytes).map_err(|(line, message)| Error::format(path.display(), line, message))
    }

    /// Parses a CSV file as programs and spreadsheets save it: UTF-8 or UTF-16, any line ending, commas, semicolons,
    /// tabs or bars, any letter case, blank rows, and whole numbers written as `4096.0`.
    ///
    /// # Errors
    /// Names the line and the cell that make no sense. Files over 64 MiB, 1024 columns or a million rows are refused.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        read::parse(bytes).map_err(|(line, message)| Error::format("landscape", line, message))
    }

    /// The names of the config's parameters, as the file spells them.
    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    /// The batch sizes, ascending.
    pub fn batch_sizes(&self) -> &[u32] {
        &self.batch_sizes
    }

    /// The number of configs, whatever their status.
    pub fn config_count(&self) -> usize {
        self.rows.len()
    }
}
