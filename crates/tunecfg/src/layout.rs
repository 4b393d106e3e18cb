//! What a kernel family must say for its results to be saved.

use crate::{Entry, FileName, Section, Table};

/// The batch sizes, in tokens, that the engines' own tuners cover.
pub const STANDARD_BATCH_SIZES: [u32; 18] =
    [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096];

/// Where one tuning task's table is saved, and what it holds at the batch sizes that were not tuned.
///
/// An engine takes the nearest key however far away it is, so a table needs an entry at every standard batch size.
pub trait Layout {
    /// The file that holds the table.
    fn file_name(&self) -> FileName;

    /// The table's place in a file that holds several.
    fn section(&self) -> Option<Section> {
        None
    }

    /// The batch sizes at which the table must have an entry, ascending.
    fn standard_batch_sizes(&self) -> Vec<u32>;

    /// What the engine uses at `batch_size` when it finds no file.
    fn default_entry(&self, batch_size: u32) -> Entry;

    /// Tables that the file must hold beside this one, for the layers that were not tuned.
    #[doc(hidden)]
    fn fallbacks(&self) -> Vec<(Section, Table)> {
        Vec::new()
    }

    /// Other places in the file that must hold this same table.
    #[doc(hidden)]
    fn copies(&self) -> Vec<Section> {
        Vec::new()
    }
}
