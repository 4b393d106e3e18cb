//! Launching a binary from the cache, with the argument list that its compiler expects.

use std::collections::HashMap;
use std::path::PathBuf;

use tiletune_launch::cache::{self, Binary};
use tiletune_launch::driver::{Failure, Function, Geometry, Module, native_argument, triton_map};

use super::driver::{Arguments, Device};
use super::memory::Memory;
use crate::protocol::{Launch, Value};

/// An exhaustive search loads thousands of binaries; beyond this many, all are unloaded between requests.
const MOST_LOADED: usize = 512;

/// Null pointers after those that Triton is known to add, in case a later one adds more.
const SPARE_POINTERS: u32 = 4;

#[derive(Default)]
pub struct Kernels(HashMap<PathBuf, Loaded>);

struct Loaded {
    binary: Binary,
    function: Function,
    _module: Module,
}

impl Kernels {
    /// Loads whichever of these binaries are not loaded yet.
    pub fn load<'a>(&mut self, launches: impl Iterator<Item = &'a Launch>) -> Result<(), Failure> {
        if self.0.len() > MOST_LOADED {
            self.0.clear();
        }
        for path in launches.map(|launch| &launch.binary) {
            if !self.0.contains_key(path) {
                let Some((Ok(binary), cubin)) = cache::read(path) else {
                    return Err(Failure::new(format!("cannot read {}", path.display())));
                };
                let module = Module::load(cubin)?;
                let function = module.function(&binary.symbol, binary.shared_bytes)?;
                self.0.insert(path.clone(), Loaded { binary, function, _module: module });
            }
        }
        Ok(())
    }

    /// The most registers and the most spilled bytes among these launches.
    pub fn resources(&self, launches: &[Launch]) -> Result<(u32, u32), Failure> {
        launches.iter().try_fold((0, 0), |most, launch| {
            let (registers, local_bytes) = self.0[&launch.binary].function.registers_and_local_bytes()?;
            Ok((registers.max(most.0), local_bytes.max(most.1)))
        })
    }

    /// Enqueues loaded launches once for each turn, on that turn's copies of their tensors.
    pub fn enqueue(
        &self,
        device: &Device,
        memory: &Memory,
        launches: &[Launch],
        turns: std::ops::Range<u32>,
    ) -> Result<(), Failure> {
        let all = turns.flat_map(|turn| launches.iter().map(move |launch| (turn, launch)));
        for (index, (turn, launch)) in all.enumerate() {
            let Loaded { binary, function, .. } = &self.0[&launch.binary];
            // The first launch has no kernel ahead of it to overlap with.
            let dependent = launch.dependent && index > 0;
            let geometry =
                Geometry { grid: launch.grid, threads: binary.threads, shared_bytes: binary.shared_bytes, dependent };
            device.launch(*function, geometry, arguments(memory, binary, &launch.values, turn)?)?;
        }
        Ok(())
    }
}

/// A slot is little-endian and zeroed, so a 64-bit integer also serves a 32-bit parameter.
fn arguments(memory: &Memory, binary: &Binary, values: &[Value], turn: u32) -> Result<Arguments, Failure> {
    let mut layouts = binary.descriptors.iter();
    let mut arguments = Arguments::default();
    for value in values {
        arguments = match value {
            Value::Int(number) => arguments.with(*number),
            Value::Pointer(tensor) => arguments.with(memory.get(tensor)?.address(turn)),
            Value::Native(value) => {
                let address = value.data().map_or(Ok(0), |name| memory.get(name).map(|stored| stored.address(turn)))?;
                arguments.with(native_argument(value.map(|_| address))?)
            }
            Value::Descriptor { tensor, shape } => {
                let layout =
                    layouts.next().ok_or_else(|| Failure::new("the binary has no layout for a TMA descriptor"))?;
                let extents = shape.iter().map(|&extent| u64::from(extent));
                let strides: Vec<u64> = (1..=shape.len()).map(|axis| extents.clone().skip(axis).product()).collect();
                let map = triton_map(memory.get(tensor)?.address(turn), shape, layout)?;
                extents.chain(strides).fold(arguments.with(map), Arguments::with)
            }
        };
    }
    let spare = if values.iter().any(|value| matches!(value, Value::Native(_))) { 0 } else { SPARE_POINTERS };
    Ok((0..binary.scratch_pointers + spare).fold(arguments, |arguments, _| arguments.with(0_u64)))
}
