//! Experts from the files that models are published in.

mod blocks;
mod files;
mod gguf;
mod int4;
mod matrix;
mod names;
mod settings;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use self::files::Tensors;
use self::names::Stored;
use self::settings::Settings;
use crate::pack::Source;
use crate::weights::Form;
use crate::{Error, Layer, Options, Pool, Quant, Shape};

/// A model's files, mapped but not read: nothing may rewrite them in place while it lasts.
///
/// ```no_run
/// use tiletune_cpu_moe::{Checkpoint, Options, Pool};
///
/// let (checkpoint, pool) = (Checkpoint::open("Qwen3-30B-A3B-Q4_K_M.gguf")?, Pool::new(8)?);
/// for number in checkpoint.layers() {
///     let layer = checkpoint.load(number, None, &pool, &Options::default())?;
/// }
/// # Ok::<_, tiletune_cpu_moe::Error>(())
/// ```
pub struct Checkpoint {
    path: PathBuf,
    tensors: Tensors,
    settings: Settings,
    /// What the names of each layer's experts start with.
    prefixes: BTreeMap<usize, String>,
}

impl Checkpoint {
    /// Opens a GGUF file, any part of a split one, a folder that holds one such model, or a folder of safetensors
    /// files and their `config.json`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref().to_owned();
        let open = || {
            let (tensors, metadata) = Tensors::open(&path)?;
            let prefixes = names::prefixes(&tensors)?;
            let settings = match metadata {
                Some(metadata) => Settings::of_gguf(&metadata)?,
                None => Settings::of_folder(files::folder_of(&path))?,
            };
            Ok(Self { path: path.clone(), tensors, settings, prefixes })
        };
        open().map_err(|reason| Error::Weights { path: path.clone(), reason })
    }

    /// The numbers of the layers that have routed experts, in order.
    pub fn layers(&self) -> Vec<usize> {
        self.prefixes.keys().copied().collect()
    }

    /// Loads the routed experts of one layer, with the model's own activation and biases.
    ///
    /// With no `quant`, 4-bit weights keep their values exactly wherever their format allows, and all others become
    /// int8.
    pub fn load(&self, layer: usize, quant: Option<Quant>, pool: &Pool, options: &Options) -> Result<Layer, Error> {
        let refuse = |reason: String| Error::Weights { path: self.path.clone(), reason };
        let prefix = self.prefixes.get(&layer).ok_or_else(|| refuse(format!("layer {layer} has no routed experts")))?;
        let count = names::count(&self.tensors, prefix);
        let slots = options.expert_map.as_ref().map_or(count, Vec::len);
        let read = |index: usize| match index < count {
            true => Stored::find(&self.tensors, prefix, index, self.settings.gptq_offset).map_err(refuse),
            false => Err(refuse(format!("layer {layer} has {count} experts, so there is no expert {index}"))),
        };
        let wanted: BTreeSet<_> = options.slots(slots)?.into_iter().flatten().collect();
        let experts = wanted.into_iter().map(|index| Ok((index, read(index)?))).collect::<Result<Vec<_>, Error>>()?;

        let (first, activation) = (read(0)?, self.settings.activation);
        let outline = first.outline().map_err(refuse)?;
        if first.gate.is_some() != activation.is_gated() {
            return Err(refuse(format!("the matrices of layer {layer} do not fit its activation, {activation:?}")));
        }
        let mut kept = first.kept();
        for (index, expert) in &experts {
            if expert.outline().map_err(refuse)? != outline {
                return Err(refuse(format!("expert {index} of layer {layer} has other sizes than expert 0")));
            }
            kept = [0, 1].map(|at| kept[at].filter(|&kept| expert.kept()[at] == Some(kept)));
        }
        let forms = kept.map(|kept| quant.map(Form::from).or(kept.map(Form::Kept)).unwrap_or(Form::Int8));
        let shape = Shape::new(slots, outline.hidden, outline.intermediate, self.settings.top_k)?;
        let options = Options { activation, biases: outline.biases, ..options.clone() };

        let mut loaded = Layer::empty(shape, forms, pool, &options)?;
        for (index, Stored { gate, up, down }) in &experts {
            let parts = [gate.as_ref().unwrap_or(up), up, down];
            let biases = outline.biases.then(|| parts.map(|part| part.biases()));
            let biases = biases.as_ref().map(|biases| biases.each_ref().map(Vec::as_slice));
            loaded.pack(*index, parts.map(|part| part as &dyn Source), biases)?;
        }
        Ok(loaded)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("path", &self.path).finish_non_exhaustive()
    }
}
