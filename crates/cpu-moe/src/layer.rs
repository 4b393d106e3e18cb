//! The layer: its weights, its table of configs, and the forward call.

use std::fmt;

use half::bf16;
use tiletune_tunecfg::{ConfigFile, Engine, Table};

use crate::error::{Error, check_length, check_size};
use crate::file::{file_name, processor_name};
use crate::forward::Forward;
use crate::kernel::Kernel;
use crate::memory::{Buffer, pieces};
use crate::scratch::Extent;
use crate::weights::{Formats, pack_expert};
use crate::{Batch, Config, Expert, Path, Pool, Quant, Shape};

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
}

impl Default for Options {
    fn default() -> Self {
        Self { max_len: 4096, expert_map: None, skipped: Vec::new(), path: None }
    }
}

/// One Mixture-of-Experts layer. The [crate's documentation](crate) has an example.
pub struct Layer {
    pub(crate) extent: Extent,
    quant: Quant,
    pool: Pool,
    pub(crate) packed: Buffer<u8>,
    /// For each slot: whether it is computed here, and the stored expert that it holds.
    pub(crate) served: Vec<bool>,
    stored: Vec<usize>,
    /// Served slots that are yet to be loaded.
    missing: Vec<usize>,
    forced: Option<Path>,
    default: Config,
    table: Table<Config>,
}

impl Layer {
    /// A layer with no weights yet, and the default config.
    pub fn new(shape: Shape, quant: Quant, pool: &Pool, options: &Options) -> Result<Self, Error> {
        check_size("max_len", options.max_len, 1, u32::MAX as usize)?;
        let stored = options.expert_map.clone().unwrap_or_else(|| (0..shape.experts).collect());
        check_length("expert_map", stored.len(), shape.experts)?;
        let mut served = vec![true; shape.experts];
        for &slot in &options.skipped {
            let rule = || format!("below {}", shape.experts);
            *served.get_mut(slot).ok_or_else(|| Error::Parameter {
                name: "a skipped slot",
                value: slot,
                rule: rule(),
            })? = false;
        }

        let formats = Formats::new(shape, quant);
        let mut packed = Buffer::default();
        packed.reserve(shape.experts * formats.expert_bytes())?;
        let threads = pool.threads().min(Pool::available_threads());
        let layer = Self {
            extent: Extent::new(shape, formats, options.max_len),
            quant,
            pool: pool.clone(),
            packed,
            missing: (0..shape.experts).filter(|&slot| served[slot]).collect(),
            served,
            stored,
            forced: options.path,
            default: Config::new(shape, options.path.unwrap_or_else(Path::best), threads),
            table: Table::new(),
        };
        layer.prepare(&layer.default)?;
        Ok(layer)
    }

    /// Quantises stored expert `index` into every slot that holds it, which may be none. It keeps no copy of `expert`,
    /// so a loader needs only one expert's source in memory at a time.
    pub fn load_expert(&mut self, index: usize, expert: &Expert<'_>) -> Result<(), Error> {
        let Extent { shape, formats, .. } = self.extent;
        expert.check(shape)?;
        let slots: Vec<_> =
            (0..shape.experts).filter(|&slot| self.served[slot] && self.stored[slot] == index).collect();
        let Some((&first, copies)) = slots.split_first() else { return Ok(()) };

        let size = formats.expert_bytes();
        let home = first * size..(first + 1) * size;
        let kernel = Kernel::new(self.default.path)?;
        let packed =
            pack_expert(&mut self.pool.lock().0, kernel, shape, &formats, expert, &mut self.packed[home.clone()]);
        self.missing.retain(|slot| !slots.contains(slot));
        if let Err(matrix) = packed {
            self.missing.push(first);
            return Err(Error::NotFinite { expert: index, matrix });
        }
        for slot in copies {
            self.packed.copy_within(home.clone(), slot * size);
        }
        Ok(())
    }

    /// Takes the table that was tuned for this processor, shape, quantisation and pool size from a save folder.
    /// Returns false, and changes nothing, if the folder has none.
    pub fn load_tuned(&mut self, folder: impl AsRef<std::path::Path>) -> Result<bool, Error> {
        let name = file_name(self.extent.shape, self.quant, self.pool.threads());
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

    /// Runs a batch of any length into `output`, which is `[tokens][hidden]`. It allocates nothing.
    ///
    /// A token's result depends only on that token and its routing, to the last bit.
    pub fn forward(&self, batch: &Batch<'_>, output: &mut [bf16]) -> Result<(), Error> {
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
    pub(crate) fn run(
        &self,
        config: &Config,
        kernel: Kernel,
        batch: &Batch<'_>,
        output: &mut [bf16],
    ) -> Result<(), Error> {
        let Extent { shape, chunk, .. } = self.extent;
        let tokens = batch.tokens(shape, output)?;
        if let Some(&slot) = self.missing.first() {
            return Err(Error::NotLoaded { expert: self.stored[slot] });
        }
        if tokens == 0 {
            return Ok(());
        }
        let (extent, packed, served) = (&self.extent, &*self.packed, &*self.served);
        let forward = Forward { extent, packed, served, config, kernel, decode: tokens == 1 };
        let (crew, scratch) = &mut *self.pool.lock();
        // Even chunks, since each reads all the weights however few tokens it has.
        for part in pieces(0..tokens, tokens.div_ceil(tokens.div_ceil(chunk))) {
            let output = &mut output[part.start * shape.hidden..part.end * shape.hidden];
            forward.run(crew, scratch, &batch.slice(shape, part), output);
        }
        Ok(())
    }
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layer").field("shape", &self.extent.shape).field("quant", &self.quant).finish_non_exhaustive()
    }
}
