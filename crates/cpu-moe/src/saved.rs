//! A layer's packed experts as a file that can be mapped back.
//!
//! ```text
//! "tiletune-experts"    16 bytes
//! version               u32, little-endian like all that follows
//! length, checksum      u32 each: of the description, by CRC-32
//! description           JSON
//! zeros                 up to a multiple of 65536, the largest page in common use
//! experts               one after the other, as `weights` lays them out
//! ```

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use tiletune_tunecfg::FolderLock;

use crate::memory::{Buffer, open_file};
use crate::pack::place_copy;
use crate::shape::MAX_SIZE;
use crate::weights::{Form, GROUP};
use crate::{Activation, Error, Layer, Options, Pool, Shape};

const MAGIC: &[u8; 16] = b"tiletune-experts";
const VERSION: u32 = 1;
const PREAMBLE_BYTES: usize = MAGIC.len() + 12;
const ALIGNMENT: usize = 1 << 16;
/// More than the description of the largest layer takes.
const MAX_DESCRIPTION: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Description {
    hidden: usize,
    intermediate: usize,
    top_k: usize,
    activation: Activation,
    biases: bool,
    gate_up: Form,
    down: Form,
    /// For each slot, the place of its expert in the file.
    slots: Vec<Option<usize>>,
    /// For each expert in the file, its number in the model, and the CRC-32 of its bytes.
    experts: Vec<usize>,
    checksums: Vec<u32>,
}

impl Layer {
    /// Writes the packed experts to a file, in one step, for [`open`](Self::open). Any processor can read it.
    pub fn save(&self, file: impl AsRef<Path>) -> Result<(), Error> {
        self.check_loaded()?;
        let (shape, formats) = (self.shape(), &self.extent.formats);
        let description = Description {
            hidden: shape.hidden,
            intermediate: shape.intermediate,
            top_k: shape.top_k,
            activation: self.activation,
            biases: formats.biases,
            gate_up: formats.gate_up.form,
            down: formats.down.form,
            slots: self.homes.clone(),
            experts: self.stored.clone(),
            checksums: self.checksums(),
        };
        let text = serde_json::to_vec(&description).expect("a description is numbers and names");
        let numbers = [VERSION, text.len() as u32, crc32fast::hash(&text)].map(u32::to_le_bytes);
        let mut header = [MAGIC, numbers.as_flattened(), &text].concat();
        header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
        let folder = FolderLock::new(file.as_ref().parent().unwrap_or(Path::new("")))?;
        Ok(folder.replace_with_parts(file.as_ref(), &[&header, &self.packed])?)
    }

    /// Maps a file that [`save`](Self::save) wrote, and verifies every byte of its experts.
    ///
    /// The layer reads the system's own copy of the file, which other processes share. So nothing may rewrite the file
    /// in place meanwhile; replacing or removing it is fine. Only a pool [across nodes](Pool::across_nodes) copies it.
    ///
    /// The slots are those that were saved, less `options.skipped`, unless `options.expert_map` chooses anew.
    pub fn open(file: impl AsRef<Path>, pool: &Pool, options: &Options) -> Result<Self, Error> {
        let refuse = |reason: String| Error::Weights { path: file.as_ref().to_owned(), reason };
        let (handle, description, start) = describe(file.as_ref()).map_err(|cause| refuse(cause.to_string()))?;
        let Description { hidden, intermediate, top_k, activation, biases, gate_up, down, slots, experts, .. } =
            description;
        let shape = Shape::new(options.expert_map.as_ref().map_or(slots.len(), Vec::len), hidden, intermediate, top_k)?;
        let mut layer =
            Self::unfilled(shape, [gate_up, down], pool, &Options { activation, biases, ..options.clone() })?;

        let find = |slot: usize, stored: usize| match options.expert_map {
            None => Ok(slots[slot]),
            Some(_) => {
                let found = experts.iter().position(|&expert| expert == stored);
                found.map(Some).ok_or_else(|| refuse(format!("it does not hold expert {stored}")))
            }
        };
        for (slot, stored) in options.slots(shape.experts)?.into_iter().enumerate() {
            layer.homes[slot] = stored.map_or(Ok(None), |stored| find(slot, stored))?;
        }

        let len = experts.len() * layer.extent.formats.expert_bytes();
        let (expected, found) = (start + len as u64, handle.metadata().map_or(0, |facts| facts.len()));
        if found != expected {
            return Err(refuse(format!("it has {found} bytes, but should have {expected}")));
        }
        layer.packed = Buffer::map(&handle, start, len).map_err(|cause| refuse(cause.to_string()))?;
        layer.stored = experts;
        if let Some(home) = layer.checksums().iter().zip(&description.checksums).position(|(found, kept)| found != kept)
        {
            return Err(refuse(format!("expert {} is damaged: its checksum differs", layer.stored[home])));
        }

        let crew = &mut pool.lock().0;
        if crew.nodes() > 1 {
            let mut placed = Buffer::default();
            placed.reserve_in(len, false)?;
            place_copy(crew, &layer.extent.formats, &layer.packed, &mut placed);
            layer.packed = placed;
        }
        Ok(layer)
    }

    fn checksums(&self) -> Vec<u32> {
        let (size, sums) = (self.extent.formats.expert_bytes(), vec![OnceLock::new(); self.stored.len()]);
        self.pool.lock().0.run(usize::MAX, sums.len(), &|_, home| {
            sums[home].get_or_init(|| crc32fast::hash(&self.packed[home * size..][..size]));
        });
        sums.into_iter().filter_map(OnceLock::into_inner).collect()
    }
}

/// The open file, its description, and where its experts start.
fn describe(path: &Path) -> io::Result<(File, Description, u64)> {
    let require = |holds: bool, reason: &str| if holds { Ok(()) } else { Err(io::Error::other(reason.to_owned())) };
    let (mut file, mut preamble) = (open_file(path)?, [0; PREAMBLE_BYTES]);
    let is_ours = file.read_exact(&mut preamble).is_ok() && preamble.starts_with(MAGIC);
    require(is_ours, "it is not a file of saved experts")?;
    let [version, len, checksum] = [0, 1, 2].map(|at| u32::from_le_bytes(preamble[MAGIC.len()..].as_chunks().0[at]));
    require(version == VERSION, &format!("its format is version {version}, and this build reads version {VERSION}"))?;

    let (mut text, damaged) = (vec![0; MAX_DESCRIPTION.min(len as usize)], "its description is damaged");
    require(file.read_exact(&mut text).is_ok() && crc32fast::hash(&text) == checksum, damaged)?;
    let description: Description = serde_json::from_slice(&text)?;
    let shift_fits = |form: Form| match form {
        Form::Int8 => true,
        Form::Coded { shift } => (GROUP.ilog2()..=MAX_SIZE.ilog2()).contains(&shift),
        Form::Kept(kept) => (GROUP.ilog2()..=MAX_SIZE.ilog2()).contains(&kept.shift()),
    };
    let count = description.experts.len();
    let is_whole = description.checksums.len() == count && description.slots.iter().flatten().all(|&home| home < count);
    require(is_whole && shift_fits(description.gate_up) && shift_fits(description.down), damaged)?;
    Ok((file, description, (PREAMBLE_BYTES + text.len()).next_multiple_of(ALIGNMENT) as u64))
}
