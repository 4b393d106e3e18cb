//! Names, formats, lookup and safe merging of tuned kernel config files.
//!
//! A config file maps batch sizes to kernel parameters. [`FileName`] says what an engine calls the file and where it
//! looks for it, [`ConfigFile`] reads and rewrites it, and a [`Table`] answers a batch size as the engine would.
//!
//! ```
//! use tiletune_tunecfg::{ConfigFile, Engine, Entry, FileName};
//!
//! # let save_dir = tempfile::tempdir()?;
//! let name = FileName::W8a8 { n: 4608, k: 7168, block_shape: [128, 128] };
//! let path = save_dir.path().join(name.path(Engine::Vllm, "NVIDIA H100 80GB HBM3", None)?);
//!
//! let tile = |m: u32| Entry::new().with("BLOCK_SIZE_M", m);
//! ConfigFile::update(&path, name.format(), |file| {
//!     file.table_mut(None)?.merge([(1, tile(16))], [(1, tile(64)), (256, tile(64))]);
//!     Ok::<_, tiletune_tunecfg::Error>(())
//! })?;
//!
//! let file = ConfigFile::read(&path)?;
//! assert_eq!(file.table(None).and_then(|table| table.lookup(100)), Some(&tile(16)));
//! # Ok::<_, Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod atomic;
mod catalog;
mod engine;
mod entry;
mod error;
mod file;
pub mod json;
mod layout;
mod name;
mod table;

pub use atomic::{FolderLock, replace_file};
pub use catalog::{Catalog, Tuned};
pub use engine::Engine;
pub use entry::Entry;
pub use error::Error;
pub use file::{ConfigFile, Format, Section};
pub use layout::{Layout, STANDARD_BATCH_SIZES};
pub use name::{Dtype, ExpertProduct, FileName, LoraKernel};
pub use table::Table;

/// The version of the native format that this release writes, and the newest that it reads.
const FORMAT_VERSION: u32 = 1;
