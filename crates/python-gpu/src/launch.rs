//! From the words of one call to its launches. `_gpu.py` puts the stream and the workspace first, and `_kernels.py` has
//! the order of the rest. An address of 0 stands for none.

use tiletune::native::{Stream, fused_moe, lora_csgmv, mot, w8a8};

use crate::Outcome;
use crate::prepare::{Input, Kernel};

const ALIGNMENT: u64 = 256;

impl Input {
    fn value_bytes(&self, tokens: u32) -> u64 {
        (u64::from(tokens) * u64::from(self.columns)).next_multiple_of(ALIGNMENT)
    }

    /// Gives the addresses of the values and of their column-major scales.
    unsafe fn quantise(&self, stream: Stream, tokens: u32, x: u64, workspace: u64) -> Outcome<[u64; 2]> {
        let scales = workspace + self.value_bytes(tokens);
        // SAFETY: the crate's contract.
        unsafe { self.quantiser.launch(stream, tokens, x, workspace, scales, [1, tokens]) }?;
        Ok([workspace, scales])
    }
}

pub fn workspace_bytes(kernel: &Kernel, tokens: u32) -> u64 {
    match kernel {
        Kernel::Linear(_, input) | Kernel::Mot(_, Some(input)) => {
            input.value_bytes(tokens) + 4 * u64::from(tokens) * u64::from(input.scales)
        }
        Kernel::Experts(layer) => layer.workspace_bytes(tokens),
        Kernel::Lora(_) | Kernel::Mot(_, None) => 0,
    }
}

unsafe fn read<const N: usize>(words: *const u64) -> [u64; N] {
    // SAFETY: the crate's contract.
    unsafe { words.cast::<[u64; N]>().read_unaligned() }
}

fn given(address: u64) -> Option<u64> {
    (address != 0).then_some(address)
}

fn size(word: u64) -> Outcome<u32> {
    Ok(u32::try_from(word).map_err(|_| format!("{word} is too large a size for one launch"))?)
}

pub unsafe fn launch(kernel: &Kernel, words: *const u64) -> Outcome<()> {
    // SAFETY: the crate's contract.
    unsafe {
        let ([stream, workspace], words) = (read(words), words.add(2));
        let stream = Stream::from_raw(stream as *mut ());
        match kernel {
            Kernel::Linear(product, input) => {
                let [tokens, x, weight, scales, output, x_scales, row_stride, block_stride] = read(words);
                let tokens = size(tokens)?;
                let a = if x_scales == 0 { input.quantise(stream, tokens, x, workspace)? } else { [x, x_scales] };
                let mut operands = w8a8::Operands::new(tokens, a, [weight, scales], output);
                if x_scales != 0 {
                    operands.a_scale_strides = [size(row_stride)?, size(block_stride)?];
                }
                Ok(product.launch(stream, operands)?)
            }
            Kernel::Experts(layer) => {
                let [tokens, x, ids, weights, gate_up, down, up_scales, down_scales, output, first, factor] =
                    read(words);
                let mut experts = fused_moe::Experts::new(gate_up, down);
                (experts.scales, experts.first) = (given(up_scales).map(|up| [up, down_scales]), size(first)?);
                let routing = fused_moe::Routing::Chosen { ids, weights };
                let mut operands = fused_moe::Operands::new(size(tokens)?, x, routing, experts, output, workspace);
                operands.factor = f64::from_bits(factor) as f32;
                Ok(layer.launch(stream, operands)?)
            }
            Kernel::Lora(product) => {
                let [tokens, count, x, weights, bounds, slots, ranks, order, scalings, output, stride] = read(words);
                let segments = lora_csgmv::Segments::new(size(tokens)?, size(count)?, [bounds, slots], ranks, order);
                let mut operands = lora_csgmv::Operands::shrink(x, weights, output, segments);
                (operands.scalings, operands.output_stride) = (given(scalings), given(stride).map(size).transpose()?);
                Ok(product.launch(stream, operands)?)
            }
            Kernel::Mot(product, input) => {
                let [tokens, x, output, per_channel] = read(words);
                let side = |at| {
                    let [count, rows, weights, scales, bias] = read(words.add(at));
                    let mut side = mot::Side::new(weights, rows, size(count)?);
                    (side.scales, side.bias) = (given(scales), given(bias));
                    Outcome::Ok(side)
                };
                let mut operands = mot::Operands::new(x, output, side(4)?, side(9)?);
                operands.per_channel = per_channel != 0;
                if let Some(input) = input {
                    let [values, scales] = input.quantise(stream, size(tokens)?, x, workspace)?;
                    (operands.a, operands.a_scales) = (values, Some(scales));
                }
                Ok(product.launch(stream, operands)?)
            }
        }
    }
}
