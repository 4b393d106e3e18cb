//! The layer: its weights, its table of configs, and the forward call.

use std::fmt;

use half::bf16;
use tiletune_tunecfg::{ConfigFile, Engine, Table};

use crate::element::Float;
use crate::error::{Error, check_length, check_size};
use crate::file::{file_name, processor_name};
use crate::forward::Forward;
use crate::kernel::Kernel;
use crate::memory::{Buffer, pieces};
use crate::pack::{Packer, Source};
use crate::scratch::Extent;
use crate::weights::{Form, Formats};
use crate::{Activation, Batch, Config, Element, Expert, Path, Pool, Quant, Shape};

/// The less common choices for a [`Layer`]. Start from the default and set fields.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// The most tokens to size scratch memory for; 4096 by default. Longer calls work in chunks, and so do calls that
    /// would need more than 256 MiB.
    pub max_len: usize,
    /// Slot `p` is filled from stored expert `expert_map[p]`. Several slots may hold the same expert. By default slot
    /// `p` holds expert `p`.
    pub expert_map: Option<Vec<usize>>,
    /// Slots that live elsewhere, such as on a GPU. They take no memory, and ids that name them are skipped.
    pub skipped: Vec<usize>,
    /// Forces an instruction-set path, whatever a config says.
    pub path: Option<Path>,
    /// What the experts do between their products; SiLU by default. A checkpoint or a saved layer brings its own.
    pub activation: Activation,
    /// Whether the experts [have biases](Expert::with_biases). A checkpoint or a saved layer knows by itself.
    pub biases: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_len: 4096,
            expert_map: None,
            skipped: Vec::new(),
            path: None,
            activation: Activation::Silu,
            biases: false,
        }
    }
}

impl Options {
    /// The stored expert of each slot, or `None` where it is skipped.
    pub(crate) fn slots(&self, experts: usize) -> Result<Vec<Option<usize>>, Error> {
        let stored = self.expert_map.clone().unwrap_or_else(|| (0..experts).collect());
        check_length("expert_map", stored.len(), experts)?;
        let mut slots: Vec<_> = stored.into_iter().map(Some).collect();
        for &slot in &self.skipped {
            let refusal = || Error::Parameter { name: "a skipped slot", value: slot, rule: format!("below {experts}") };
            *slots.get_mut(slot).ok_or_else(refusal)? = None;
        }
        Ok(slots)
    }
}

/// One Mixture-of-Experts layer. The [crate's documentation](crate) has an example.
pub struct Layer {
    pub(crate) extent: Extent,
    pub(crate) activation: Activation,
    pub(crate) pool: Pool,
    /// The experts, one after the other. An expert's place here is its *home*.
    pub(crate) packed: Buffer<u8>,
    /// The home of each slot that is computed here.
    pub(crate) homes: Vec<Option<usize>>,
    /// The stored expert in each home.
    pub(crate) stored: Vec<usize>,
    /// Whether an expert map was given, so that the model may have more experts than the layer has slots.
    is_mapped: bool,
    /// Homes that are yet to be loaded.
    missing: Vec<usize>,
    forced: Option<Path>,
    default: Config,
    table: Table<Config>,
}

impl Layer {
    /// A layer with no weights yet, and the default config.
    pub fn new(shape: Shape, quant: Quant, pool: &Pool, options: &Options) -> Result<Self, Error> {
        Self::empty(shape, [quant.into(); 2], pool, options)
    }

    /// `forms` are those of the gate-and-up matrix and of the down matrix.
    pub(crate) fn empty(shape: Shape, forms: [Form; 2], pool: &Pool, options: &Options) -> Result<Self, Error> {
        let mut layer = Self::unfilled(shape, forms, pool, options)?;
        for (home, stored) in layer.homes.iter_mut().zip(options.slots(shape.experts)?) {
            *home = stored.map(|_| layer.stored.len());
            layer.stored.extend(stored);
        }
        layer.missing = (0..layer.stored.len()).collect();
        // A huge page would hold the shares of several nodes.
        let huge = pool.lock().0.nodes() == 1;
        layer.packed.reserve_in(layer.stored.len() * layer.extent.formats.expert_bytes(), huge)?;
        Ok(layer)
    }

    /// A layer whose slots have no homes yet.
    pub(crate) fn unfilled(shape: Shape, forms: [Form; 2], pool: &Pool, options: &Options) -> Result<Self, Error> {
        check_size("max_len", options.max_len, 1, u32::MAX as usize)?;
        options.activation.check()?;
        let formats = Formats::new(shape, forms, options.activation.is_gated(), options.biases);
        let threads = pool.threads().min(Pool::available_threads());
        let layer = Self {
            extent: Extent::new(shape, formats, options.max_len),
            activation: options.activation,
            pool: pool.clone(),
            packed: Buffer::default(),
            homes: vec![None; shape.experts],
            stored: Vec::new(),
            is_mapped: options.expert_map.is_some(),
            missing: Vec::new(),
            forced: options.path,
            default: Config::new(shape, options.path.unwrap_or_else(Path::best), threads),
            table: Table::new(),
        };
        layer.prepare(&layer.default)?;
        Ok(layer)
    }

    /// Quantises stored expert `index` into every slot that holds it, which may be none. It keeps no copy of `expert`,
    /// so a loader needs only one expert's source in memory at a time. With no expert map, `index` must be a slot.
    pub fn load_expert(&mut self, index: usize, expert: &Expert<'_>) -> Result<(), Error> {
        let Extent { shape, formats, .. } = self.extent;
        if !self.is_mapped && index >= shape.experts {
            let rule = format!("below {}", shape.experts);
            return Err(Error::Parameter { name: "the expert", value: index, rule });
        }
        expert.check(shape, formats.gated)?;
        let refuse = |reason: &str| Err(Error::Mismatch(format!("expert {index} {reason}")));
        match (expert.biases.is_some(), formats.biases) {
            _ if formats.gate_up.is_kept() || formats.down.is_kept() => {
                refuse("is floats, but the layer holds a 4-bit checkpoint's own values")
            }
            (true, false) => refuse("has biases, but the layer's options have none"),
            (false, true) => refuse("has no biases, but the layer's options have them"),
            _ => self.pack(index, expert.matrices().each_ref().map(|matrix| matrix as &dyn Source), expert.biases),
        }
    }

    /// The sizes of the matrices and biases must be the layer's.
    pub(crate) fn pack(
        &mut self,
        index: usize,
        matrices: [&dyn Source; 3],
        biases: Option<[&[f32]; 3]>,
    ) -> Result<(), Error> {
        let homes: Vec<_> = (0..self.stored.len()).filter(|&home| self.stored[home] == index).collect();
        let Extent { shape, formats, .. } = &self.extent;
        let packer = Packer { kernel: Kernel::new(self.default.path)?, shape: *shape, formats, matrices, biases };
        self.missing.retain(|&home| self.stored[home] != index);
        packer.pack(&mut self.pool.lock().0, &mut self.packed, &homes).map_err(|matrix| {
            self.missing.extend(homes);
            Error::NotFinite { expert: index, matrix }
        })
    }

    pub(crate) fn check_loaded(&self) -> Result<(), Error> {
        self.missing.first().map_or(Ok(()), |&home| Err(Error::NotLoaded { expert: self.stored[home] }))
    }

    /// The quantisation that names the layer's tuned file. A checkpoint's own 4-bit values count as int4.
    fn quant(&self) -> Quant {
        let form = self.extent.formats.gate_up.form;
        Quant::ALL.into_iter().find(|&quant| form == quant.into()).unwrap_or(Quant::INT4)
    }

    /// Takes the table that was tuned for this processor, shape, quantisation and pool size from a save folder.
    /// Returns false, and changes nothing, if the folder has none.
    pub fn load_tuned(&mut self, folder: impl AsRef<std::path::Path>) -> Result<bool, Error> {
        let name = file_name(self.extent.shape, self.quant(), self.pool.threads());
        let file = match ConfigFile::read(folder.as_ref().join(name.path(Engine::Native, &processor_name(), None)?)) {
            Err(error) if error.is_not_found() => return Ok(false),
            file => file?,
        };
        let Some(table) = file.table(None) else { return Ok(false) };
        self.set_table(&table.to_typed()?).map(|()| true)
    }

    /// From now on, each call takes the config whose key is nearest to its token count. An empty table restores the
    /// default. If any entry cannot run here, nothing changes.
    pub fn set_table(&mut self, table: &Table<Config>) -> Result<(), Error> {
        let entries = table.iter().map(|(tokens, config)| {
            let config = Config { path: self.forced.unwrap_or(config.path), ..*config };
            self.prepare(&config).map(|()| (tokens, config))
        });
        self.table = entries.collect::<Result<_, _>>()?;
        Ok(())
    }

    /// Uses one config for every token count.
    pub fn set_config(&mut self, config: Config) -> Result<(), Error> {
        self.set_table(&Table::from_iter([(1, config)]))
    }

    /// The config that a call with this many tokens uses.
    pub fn config(&self, tokens: usize) -> Config {
        *self.table.lookup(tokens.try_into().unwrap_or(u32::MAX)).unwrap_or(&self.default)
    }

    /// The layer's sizes.
    pub fn shape(&self) -> Shape {
        self.extent.shape
    }

    /// Runs a batch of any length into `output`, which is `[tokens][hidden]`. It allocates nothing, but for the jobs
    /// of a [borrowing](Pool::borrowing) pool.
    ///
    /// A token's result depends only on that token and its routing, to the last bit.
    pub fn forward(&self, batch: &Batch<'_>, output: &mut [bf16]) -> Result<(), Error> {
        self.forward_into(batch, output)
    }

    /// As [`forward`](Self::forward), for any type of output. It need not be the input's.
    pub fn forward_into<T: Element>(&self, batch: &Batch<'_>, output: &mut [T]) -> Result<(), Error> {
        let config = self.config(batch.input.len() / self.extent.shape.hidden);
        self.run(&config, Kernel::new(config.path)?, batch, output)
    }

    /// Checks `config`, and makes room for it.
    pub(crate) fn prepare(&self, config: &Config) -> Result<(), Error> {
        config.validate()?;
        config.path.check()?;
        self.pool.lock().1.reserve(&self.extent, config)
    }

    /// `config` must have been [prepared](Self::prepare).
    pub(crate) fn run<T: Element>(
        &self,
        config: &Config,
        kernel: Kernel,
        batch: &Batch<'_>,
        output: &mut [T],
    ) -> Result<(), Error> {
        let tokens = batch.tokens(self.extent.shape, output.len())?;
        self.check_loaded()?;
        let Self { extent, activation, packed, homes, .. } = self;
        let forward = Forward { extent, activation: *activation, packed, homes, config, kernel, decode: tokens == 1 };
        if tokens > 0 {
            self.run_chunks(&forward, tokens, batch, T::FLOAT, bytemuck::cast_slice_mut(output));
        }
        Ok(())
    }

    /// Not generic, so that it is compiled with this crate's optimisation and not with its user's.
    fn run_chunks(&self, forward: &Forward<'_>, tokens: usize, batch: &Batch<'_>, float: Float, output: &mut [u8]) {
        let Extent { shape, chunk, .. } = self.extent;
        let (crew, scratch) = &mut *self.pool.lock();
        let (_there, row_bytes) = (crew.settle(), shape.hidden * float.size());
        // Even chunks, since each reads all the weights however few tokens it has.
        for part in pieces(0..tokens, tokens.div_ceil(tokens.div_ceil(chunk))) {
            let output = &mut output[part.start * row_bytes..part.end * row_bytes];
            forward.run(crew, scratch, &batch.slice(shape, part), float, output);
        }
    }
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layer").field("shape", &self.extent.shape).field("quant", &self.quant()).finish_non_exhaustive()
    }
}
