//! The launches that vLLM makes for an entry, and what they must give.

use tiletune_launch::{Arg, Call, Check, Dtype, Matrix, Piece, Plan, Source, Target, Tensor};
use tiletune_tunecfg::LoraKernel;

use crate::batch::Batch;
use crate::{Config, Layer};

const SHRINK: &str = "_lora_shrink_kernel";
const EXPAND: &str = "_lora_expand_kernel";

pub fn source(kernel: LoraKernel) -> Source {
    match kernel {
        LoraKernel::Shrink => Source::triton("lora_shrink_op.py", &[SHRINK]),
        LoraKernel::Expand => Source::triton("lora_expand_op.py", &[EXPAND]),
    }
}

pub fn plan(layer: &Layer, target: &Target, tokens: u32, config: &Config) -> Plan {
    let (batch, [k, n]) = (Batch { tokens, adapters: layer.adapters }, layer.sides());
    let tiles = tokens.div_ceil(config.block_m) * n.div_ceil(config.block_n);
    let grid = [tiles, layer.slices.len() as u32, layer.adapters + 1];
    let (mut call, check) = match layer.kernel {
        LoraKernel::Shrink => shrink(layer, batch, config, grid),
        LoraKernel::Expand => expand(layer, batch, config, grid),
    };
    let is_unpipelined = layer.kernel == LoraKernel::Expand && layer.caps_stages && target.is_hopper();
    (call.warps, call.stages) = (config.num_warps, if is_unpipelined { 1 } else { config.num_stages });
    let call = routed(call, batch)
        .arg("input_ptr", check.input.values())
        .arg("out_ptr", &check.output)
        .arg("M", Arg::varying(tokens))
        .arg("N", n)
        .arg("K", k)
        .arg("BLOCK_M", config.block_m)
        .arg("BLOCK_N", config.block_n)
        .arg("BLOCK_K", config.block_k)
        .arg("SLICE_NUM", grid[1])
        .each(&["USE_GDC", "launch_pdl"], false);
    Plan::new(call, check)
}

pub fn list(name: String, dtype: Dtype, values: impl Fn() -> Vec<i32> + Send + Sync + 'static) -> Tensor {
    Tensor::indices(name, dtype, move || vec![values()])
}

/// The lists that say which tokens have which adapter. The slots that are not in use come last.
fn routed(call: Call, batch: Batch) -> Call {
    let named = |what: &str| format!("{what} of {}", batch.tokens);
    let padded =
        move |values: Vec<i32>| values.into_iter().chain(std::iter::repeat(0)).take(batch.adapters as usize + 1);
    let counts = move || batch.groups().iter().map(|(_, tokens)| tokens.len() as i32).collect::<Vec<_>>();
    let order = move || batch.groups().into_iter().flat_map(|(_, tokens)| tokens).map(u32::cast_signed).collect();
    let starts = move || {
        let counts = counts();
        let ends = (1..=counts.len()).map(|groups| counts[..groups].iter().sum()).collect();
        [0].into_iter().chain(padded(ends)).collect()
    };
    call.arg("token_indices_sorted_by_lora_ids", &list(named("order"), Dtype::I32, order))
        .arg("num_tokens_per_lora", &list(named("counts"), Dtype::I32, move || padded(counts()).collect()))
        .arg("lora_token_start_loc", &list(named("starts"), Dtype::I32, starts))
        .arg("lora_ids", &list(named("ids"), Dtype::I32, move || batch.slots()))
}

/// A kernel takes the weights of one slice as they are, and those of several as a table of addresses.
fn weights_argument(weights: &Matrix, starts: Vec<u64>) -> Tensor {
    if starts.len() == 1 { weights.values().clone() } else { weights.values().addresses(starts) }
}

/// For each adapter and slice, what `piece` makes of its number, its tokens, and the slice's number.
fn pieces(batch: Batch, slices: u32, piece: impl Fn(u32, &[u32], u32) -> Piece) -> Vec<Piece> {
    let groups = batch.groups();
    let adapted = groups.iter().filter_map(|(adapter, tokens)| Some((u32::try_from(*adapter).ok()?, tokens)));
    let piece = &piece;
    adapted.flat_map(|(adapter, tokens)| (0..slices).map(move |slice| piece(adapter, tokens, slice))).collect()
}

fn shrink(layer: &Layer, batch: Batch, config: &Config, [tiles, slices, slots]: [u32; 3]) -> (Call, Check) {
    let (Batch { tokens, adapters }, [k, rank]) = (batch, layer.sides());
    let split = if layer.caps_split { config.split_k.min(k.div_ceil(config.block_k)) } else { config.split_k }.max(1);
    let x = Matrix::plain(&format!("x of {tokens}"), layer.dtype, [1, tokens, k], 1.0);
    let weights = Matrix::plain("weights", layer.dtype, [slices * adapters, rank, k], (k as f32).sqrt().recip()).cold();
    let (matrix_len, slice_len) = (u64::from(rank) * u64::from(k), u64::from(tokens) * u64::from(rank));
    // The launcher zeroes it first, which takes the same time under every entry.
    let output = Tensor::normal(format!("output of {tokens}"), Dtype::F32, u64::from(slices) * slice_len, 0.0);
    let starts = (0..slices).map(|slice| u64::from(slice * adapters) * matrix_len).collect();
    let call = Call::new(SHRINK, [split * tiles, slices, slots])
        .arg("lora_ptr", &weights_argument(&weights, starts))
        .arg("scaling", 1.0_f32)
        .each(&["input_d0_stride", "lora_d1_stride"], k)
        .arg("lora_d0_stride", matrix_len)
        .arg("output_d0_stride", slice_len)
        .arg("output_d1_stride", rank)
        .each(&["input_d1_stride", "lora_d2_stride", "output_d2_stride"], 1_u32)
        .arg("EVEN_K", u64::from(k).is_multiple_of(u64::from(config.block_k) * u64::from(split)))
        .arg("SPLIT_K", split)
        .arg("GROUP_SIZE_M", config.tile().group_m);

    let piece = move |adapter, rows: &[u32], slice| {
        let mut piece = Piece::new(rows.iter().map(|&row| (row, slice * tokens + row)), rank, k);
        piece.group = slice * adapters + adapter;
        piece
    };
    let (name, shape) = (format!("expected output of {tokens}"), [slices * tokens, rank]);
    (call, Check::new(name, &output, shape, x, vec![weights], move || pieces(batch, slices, piece)))
}

fn expand(layer: &Layer, batch: Batch, config: &Config, grid: [u32; 3]) -> (Call, Check) {
    let (Batch { tokens, adapters }, [rank, widest], width) = (batch, layer.sides(), layer.columns());
    let (widths, slices) = (layer.slices.clone(), grid[1]);
    let offsets: Vec<u32> = (0..widths.len()).map(|slice| widths[..slice].iter().sum()).collect();
    let x = Matrix::plain(&format!("x of {tokens}"), Dtype::F32, [1, slices * tokens, rank], 1.0);
    // vLLM has a tensor for each slice. Here they lie side by side, which only changes the step to the next adapter.
    let weights = Matrix::plain("weights", layer.dtype, [adapters, width, rank], (rank as f32).sqrt().recip()).cold();
    let (len, before) = (u64::from(tokens) * u64::from(width), if layer.adds { 0.5 } else { 0.0 });
    let output = Tensor::normal(format!("output of {tokens}"), layer.dtype, len, before);

    let are_alike = widths.iter().all(|&own| own == widest);
    let table = |name: &str, dtype, values: Vec<u32>| {
        Arg::from(&list(name.into(), dtype, move || values.iter().map(|value| value.cast_signed()).collect()))
    };
    let of_slices = |name, values: Vec<u32>| if are_alike { values[0].into() } else { table(name, Dtype::I64, values) };
    let starts = offsets.iter().map(|&offset| u64::from(offset) * u64::from(rank)).collect();
    let call = Call::new(EXPAND, grid)
        .arg("lora_ptr", &weights_argument(&weights, starts))
        .arg("slice_start_loc", if slices == 1 { Arg::Int(0) } else { table("offsets", Dtype::U64, offsets.clone()) })
        .arg("input_d0_stride", u64::from(tokens) * u64::from(rank))
        .arg("input_d1_stride", rank)
        .arg("ls_d0_ptr", of_slices("adapter strides", vec![width * rank; widths.len()]))
        .arg("ls_d1_ptr", of_slices("row strides", vec![rank; widths.len()]))
        .arg("ls_d2_ptr", of_slices("column strides", vec![1; widths.len()]))
        .arg("output_hs_ptr", of_slices("widths", widths.clone()))
        .arg("output_d0_stride", width)
        .each(&["input_d2_stride", "output_d1_stride"], 1_u32)
        .arg("EVEN_K", rank.is_multiple_of(config.block_k))
        .arg("ADD_INPUTS", layer.adds)
        .arg("CAST_TYPE", true)
        .arg("SAME_STRIDE", are_alike);

    let piece = move |adapter, rows: &[u32], slice: u32| {
        let mut piece = Piece::new(rows.iter().map(|&row| (slice * tokens + row, row)), widths[slice as usize], rank);
        (piece.group, piece.column) = (adapter, offsets[slice as usize]);
        piece
    };
    let name = format!("expected output of {tokens}");
    (call, Check::new(name, &output, [tokens, width], x, vec![weights], move || pieces(batch, slices, &piece)))
}
