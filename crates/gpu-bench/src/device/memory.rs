//! The tensors of the task in hand.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use tiletune_launch::driver::Failure;
use tiletune_launch::tensor::{Contents, MOST_TURNS, Random, Spec};

use super::driver::{Arguments, Buffer, Device};
use crate::Dtype;

/// Copies start at this multiple, as an allocation of PyTorch's does.
const ALIGNMENT: u64 = 512;
/// Some engine kernels read a little past their weights, which PyTorch's pool forgives.
const SLACK_BYTES: u64 = 64 << 10;

pub struct Memory {
    seed: u64,
    tensors: HashMap<String, Stored>,
}

pub struct Stored {
    pub spec: Spec,
    buffer: Buffer,
    pub copies: u64,
    stride_bytes: u64,
}

impl Stored {
    /// The copy that launch number `turn` uses.
    pub fn address(&self, turn: u32) -> u64 {
        self.buffer.address() + u64::from(turn) % self.copies * self.stride_bytes
    }
}

impl Memory {
    pub fn new(seed: u64) -> Self {
        Self { seed, tensors: HashMap::new() }
    }

    pub fn clear(&mut self) {
        self.tensors.clear();
    }

    pub fn get(&self, name: &str) -> Result<&Stored, Failure> {
        self.tensors.get(name).ok_or_else(|| Failure::new(format!("no tensor is named {name}")))
    }

    /// The first copy of a tensor, or null.
    pub fn address_or_null(&self, name: Option<&String>) -> Result<u64, Failure> {
        name.map_or(Ok(0), |name| Ok(self.get(name)?.address(0)))
    }

    pub fn make(&mut self, device: &Device, spec: &Spec, lists: &[Vec<i32>]) -> Result<(), Failure> {
        let old = self.tensors.remove(&spec.name).map(|stored| stored.buffer);
        let stored = if spec.contents == Contents::Indices {
            upload(device, spec, lists)?
        } else if let Contents::Addresses { tensor, elements } = &spec.contents {
            addresses(device, spec, self.get(tensor)?, elements)?
        } else {
            let (copies, stride_bytes) =
                (spec.copies(device.limits.l2_bytes), spec.bytes().next_multiple_of(ALIGNMENT));
            let bytes = copies * stride_bytes + SLACK_BYTES;
            let buffer = old.filter(|old| old.bytes() >= bytes).map_or_else(|| Buffer::new(bytes), Ok)?;
            Stored { spec: spec.clone(), buffer, copies, stride_bytes }
        };
        if let Contents::Random(random) = &spec.contents {
            (0..stored.copies as u32).try_for_each(|copy| self.fill(device, &stored, random, copy, spec.len))?;
        }
        self.tensors.insert(spec.name.clone(), stored);
        Ok(())
    }

    /// Fills the start of an output with NaN or, if kernels add to it, with its first contents.
    pub fn reset(&self, device: &Device, name: &str, len: u64) -> Result<(), Failure> {
        let stored = self.get(name)?;
        match &stored.spec.contents {
            Contents::Random(random) => self.fill(device, stored, random, 0, len.min(stored.spec.len)),
            _ => device.set_bytes(&stored.buffer, len * u64::from(stored.spec.dtype.bytes()), 0xff),
        }
    }

    fn fill(&self, device: &Device, stored: &Stored, random: &Random, copy: u32, len: u64) -> Result<(), Failure> {
        let mut seed = DefaultHasher::new();
        (self.seed, &random.stream).hash(&mut seed);
        let arguments = Arguments::default()
            .with(stored.address(copy))
            .with(stored.spec.dtype as u32)
            .with(len)
            .with(seed.finish())
            .with(u32::from(random.bell))
            .with(random.offset)
            .with(random.spread)
            .with(self.address_or_null(random.rows.as_ref().map(|(order, _)| order))?)
            .with(random.rows.as_ref().map_or(1, |&(_, width)| width));
        device.launch_harness("fill", device.full_grid(), arguments)
    }
}

/// A table for each turn, on lines of its own.
fn addresses(device: &Device, spec: &Spec, target: &Stored, elements: &[u64]) -> Result<Stored, Failure> {
    let (stride_bytes, size) = (spec.bytes().next_multiple_of(ALIGNMENT), u64::from(target.spec.dtype.bytes()));
    let table = |turn: u32| {
        let own = elements.iter().map(move |element| target.address(turn) + element * size);
        own.chain(std::iter::repeat(0)).take(stride_bytes as usize / size_of::<u64>())
    };
    let buffer = device.upload(&(0..=MOST_TURNS).flat_map(table).collect::<Vec<_>>())?;
    Ok(Stored { spec: spec.clone(), buffer, copies: u64::from(MOST_TURNS) + 1, stride_bytes })
}

fn upload(device: &Device, spec: &Spec, lists: &[Vec<i32>]) -> Result<Stored, Failure> {
    let stride = lists.iter().map(Vec::len).max().unwrap_or(0).max(1).next_multiple_of(ALIGNMENT as usize);
    let padded = lists.iter().flat_map(|list| list.iter().copied().chain(std::iter::repeat(0)).take(stride));
    let buffer = match spec.dtype {
        Dtype::I64 | Dtype::U64 => device.upload(&padded.map(i64::from).collect::<Vec<_>>()),
        Dtype::F32 => device.upload(&padded.map(|value| value as f32).collect::<Vec<_>>()),
        _ => device.upload(&padded.collect::<Vec<_>>()),
    }?;
    let stride_bytes = stride as u64 * u64::from(spec.dtype.bytes());
    Ok(Stored { spec: spec.clone(), buffer, copies: lists.len().max(1) as u64, stride_bytes })
}
