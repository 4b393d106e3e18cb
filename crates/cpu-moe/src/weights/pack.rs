//! Shares out the packing of one expert among the threads.

use std::array::from_fn;
use std::sync::{Mutex, OnceLock};

use half::bf16;

use super::quantise::{Source, pack_panel};
use super::{Formats, HALF_PANEL, PANEL};
use crate::crew::Crew;
use crate::kernel::Kernel;
use crate::pool::lock;
use crate::{Expert, Shape};

/// Fails with the name of a matrix that holds a weight that is not finite.
pub(crate) fn pack_expert(
    crew: &mut Crew,
    kernel: Kernel,
    shape: Shape,
    formats: &Formats,
    expert: &Expert<'_>,
    packed: &mut [u8],
) -> Result<(), &'static str> {
    let (gate_up, down) = packed.split_at_mut(formats.gate_up.bytes());
    let panels = gate_up.chunks_mut(formats.gate_up.panel_bytes()).chain(down.chunks_mut(formats.down.panel_bytes()));
    let panels: Vec<_> = panels.map(Mutex::new).collect();
    let fault = OnceLock::new();
    crew.run(usize::MAX, panels.len(), &|_, task| {
        let (format, names, source): (_, _, Source) = match task.checked_sub(formats.gate_up.panels) {
            None => {
                let matrix = |column| if column < HALF_PANEL { expert.gate } else { expert.up };
                let source =
                    from_fn(|column| row(matrix(column), task * HALF_PANEL + column % HALF_PANEL, shape.hidden));
                (&formats.gate_up, ["gate", "up"], source)
            }
            Some(panel) => {
                let source = from_fn(|column| row(expert.down, panel * PANEL + column, shape.intermediate));
                (&formats.down, ["down"; 2], source)
            }
        };
        let packed = kernel.vectorise(
            #[inline(always)]
            || pack_panel(format, &source, &mut vec![[0.0; PANEL]; format.depth], &mut lock(&panels[task])),
        );
        if let Err(column) = packed {
            fault.get_or_init(|| names[column / HALF_PANEL]);
        }
    });
    fault.into_inner().map_or(Ok(()), Err)
}

/// Empty past the last row.
fn row(matrix: &[bf16], index: usize, len: usize) -> &[bf16] {
    matrix.get(index * len..(index + 1) * len).unwrap_or_default()
}
