//! The worker's side: everything that touches the driver.

mod driver;
mod launch;
mod memory;
mod reference;
mod timer;

use std::io::{self, BufRead, Write};
use std::sync::mpsc;
use std::time::Duration;
use std::{process, thread};

use driver::Device;
use launch::Kernels;
use memory::Memory;
use reference::References;
use tiletune_launch::driver::{Failure, devices};

use crate::child::{Link, NoAnswer};
use crate::protocol::{Ask, Reply, VERSION};

/// Answers a parent on standard input and output: the whole of a worker executable.
///
/// It ends the process as soon as standard input closes, even in the middle of a kernel, so that a parent that is
/// killed leaves nothing on the GPU.
pub fn serve() -> io::Result<()> {
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        io::stdin().lock().lines().map_while(Result::ok).try_for_each(|line| sender.send(line)).ok();
        process::exit(0);
    });
    let mut server = Server::default();
    for line in lines {
        let mut reply = serde_json::to_vec(&server.answer(&serde_json::from_str(&line)?))?;
        reply.push(b'\n');
        io::stdout().write_all(&reply)?;
    }
    Ok(())
}

#[derive(Default)]
pub(crate) struct Server(Option<Opened>);

/// The device stands last, since its context must outlive the rest.
struct Opened {
    kernels: Kernels,
    references: References,
    memory: Memory,
    device: Device,
}

impl Server {
    fn answer(&mut self, ask: &Ask) -> Reply {
        self.attempt(ask).unwrap_or_else(|failure| Reply::Failed(failure.to_string()))
    }

    fn attempt(&mut self, ask: &Ask) -> Result<Reply, Failure> {
        let opened = match (ask, &mut self.0) {
            (Ask::Devices, _) => return Ok(Reply::Devices { version: VERSION.into(), devices: devices()? }),
            (Ask::Open { ordinal, harness, seed }, opened) => {
                let device = Device::open(*ordinal, harness)?;
                let (memory, references) = (Memory::new(*seed), References::new()?);
                opened.insert(Opened { kernels: Kernels::default(), references, memory, device })
            }
            (_, Some(opened)) => opened,
            (_, None) => return Err(Failure::new("no device is open")),
        };
        let Opened { kernels, references, memory, device } = opened;
        device.make_current()?;
        match ask {
            Ask::Devices | Ask::Open { .. } => {}
            Ask::Clear => {
                *kernels = Kernels::default();
                references.clear();
                memory.clear();
                return Ok(Reply::Cleared { free_bytes: device.free_bytes()? });
            }
            Ask::Tensor { spec, lists } => memory.make(device, spec, lists)?,
            Ask::Prepare { tensor, launch } => {
                kernels.load(std::iter::once(launch))?;
                kernels.enqueue(device, memory, std::slice::from_ref(launch), 0..memory.get(tensor)?.copies as u32)?;
            }
            Ask::Reference(reference) => references.compute(device, memory, kernels, reference)?,
            Ask::Measure(measure) => {
                return Ok(Reply::Measured(timer::measure(device, memory, references, kernels, measure)?));
            }
        }
        device.synchronize()?;
        Ok(Reply::Done)
    }
}

impl Link for Server {
    fn ask(&mut self, ask: &Ask, _: Duration) -> Result<Reply, NoAnswer> {
        Ok(self.answer(ask))
    }
}
