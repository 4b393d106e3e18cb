//! The two launches that an engine makes, with their data and what they must produce.

use tiletune_launch::{Arg, Call, Check, Dtype, Matrix, Piece, Plan, Target, Tensor};
use tiletune_tunecfg::Engine;

use crate::routing::{self, Aligned, Routing};
use crate::rules::Product;
use crate::source::{GROUPED, MAIN};
use crate::{FusedMoe, Scaling, Weights, data};

pub fn plan(task: &FusedMoe, target: &Target, tokens: u32, products: [Product; 2]) -> Plan {
    let slots = tokens * task.layer.top_k;
    let batch = Batch { task, target, tokens, slots, block_m: products[0].tile.block_m };
    products.iter().map(|product| batch.launch(product)).fold(Plan::default(), Plan::then)
}

struct Batch<'a> {
    task: &'a FusedMoe,
    target: &'a Target,
    tokens: u32,
    slots: u32,
    block_m: u32,
}

impl Batch<'_> {
    fn is_sglang(&self) -> bool {
        self.task.engine == Engine::Sglang
    }

    /// The length that the engine allocates for the sorted list, which sets the grid.
    fn padded_slots(&self) -> u32 {
        let (layer, slots, block_m) = (&self.task.layer, self.slots, self.block_m);
        let groups = if self.is_sglang() { layer.experts + 1 } else { layer.global_experts };
        let padded = slots + groups.min(slots) * (block_m - 1);
        if self.is_sglang() { padded.next_multiple_of(4) } else { padded }
    }

    /// An index tensor with one list for each routing, of at least `len` items.
    fn list(&self, what: &str, len: u32, make: fn(&Routing, Aligned, u32) -> Vec<i32>) -> Tensor {
        let (routings, tokens, block_m, keep_remote) =
            (self.task.routings.clone(), self.tokens, self.block_m, self.is_sglang());
        Tensor::indices(format!("{what} of {tokens} in blocks of {block_m}"), Dtype::I32, move || {
            let one = |routing| {
                let mut list = make(routing, Aligned::new(routing, block_m, keep_remote), block_m);
                list.resize(list.len().max(len as usize), routing.len() as i32);
                list
            };
            routings.at(tokens).iter().map(one).collect()
        })
    }

    fn sorted_slots(&self) -> Tensor {
        self.list("sorted slots", self.padded_slots(), |_, aligned, _| aligned.slots)
    }

    fn launch(&self, product: &Product) -> Plan {
        let layer = &self.task.layer;
        let (a, b) = data::operands(layer, product.down, self.tokens, product.block);
        let (stores_sorted, loads_sorted) = (product.sorted && !product.down, product.sorted && product.down);
        let c_rows = if stores_sorted { self.padded_slots() } else { self.slots };
        let name = if product.down { "down output" } else { "up output" };
        let c = Tensor::output(name, layer.dtype, u64::from(c_rows) * u64::from(product.n));
        let router = data::router_weights(layer, self.tokens);

        let read = match loads_sorted {
            true => {
                a.reordered(&format!("sorted in blocks of {}", self.block_m), &self.sorted_slots(), self.padded_slots())
            }
            false => a.clone(),
        };
        let call = self.common(product).arg("a_ptr", read.values()).arg("c_ptr", &c).arg("topk_weights_ptr", &router);
        let call = match layer.weights {
            Weights::Grouped { bits, group, .. } => grouped(with_weights(call, product, &b, bits), &b, bits, group),
            _ => self.main(with_weights(call, product, &b, 8), product, &read, &b),
        };

        let pieces = self.pieces(product);
        let mut check =
            Check::new(format!("{name} of {}", self.tokens), &c, [self.slots, product.n], a, vec![b], pieces);
        check.row_factors = product.down.then_some(router);
        check.places = stores_sorted.then(|| self.list("places", 0, |routing, aligned, _| aligned.places(routing)));
        Plan::new(call, check)
    }

    /// The routing and the sizes, as all four kernels take them.
    fn common(&self, product: &Product) -> Call {
        let (layer, tile) = (&self.task.layer, &product.tile);
        let function = if matches!(layer.weights, Weights::Grouped { .. }) { GROUPED } else { MAIN };
        let unsorted = self.task.is_unsorted(self.tokens);
        let padded = self.padded_slots();
        let call = Call::new(function, [padded.div_ceil(tile.block_m) * product.n.div_ceil(tile.block_n), 1, 1]);
        let call = if unsorted {
            let used =
                self.list("used length", 0, |routing, _, block_m| vec![routing.len() as i32 * block_m.cast_signed()]);
            call.arg("sorted_token_ids_ptr", Arg::None)
                .arg("expert_ids_ptr", &self.list("experts", 0, |routing, _, _| routing.clone()))
                .arg("num_tokens_post_padded_ptr", &used)
        } else {
            call.arg("sorted_token_ids_ptr", &self.sorted_slots())
                .arg("expert_ids_ptr", &self.list("experts", 0, |_, aligned, _| aligned.experts))
                .arg(
                    "num_tokens_post_padded_ptr",
                    &self.list("used length", 0, |_, aligned, _| vec![aligned.slots.len() as i32]),
                )
        };
        call.tile(tile)
            .arg("naive_block_assignment", unsorted)
            .each(&["N", "stride_cm"], product.n)
            .each(&["K", "stride_am"], product.k)
            .each(&["stride_ak", "stride_bk", "stride_cn", "SPLIT_K"], 1_u32)
            .arg("EM", Arg::varying(padded))
            .arg("num_valid_tokens", Arg::varying(self.slots))
            .arg("MUL_ROUTED_WEIGHT", product.down)
            .arg("top_k", if product.down { 1 } else { layer.top_k })
            .arg("compute_type", layer.dtype)
            .each(&["even_Ks", "block_k_diviable"], product.k.is_multiple_of(tile.block_k))
            .arg("filter_expert", layer.is_expert_parallel())
    }

    /// The rest of `fused_moe_kernel`'s parameters, under vLLM's names and SGLang's.
    fn main(&self, call: Call, product: &Product, a: &Matrix, b: &Matrix) -> Call {
        let (layer, tile) = (&self.task.layer, &product.tile);
        let (stores_sorted, loads_sorted) = (product.sorted && !product.down, product.sorted && product.down);
        let a_rows = if loads_sorted {
            self.padded_slots()
        } else if product.down {
            self.slots
        } else {
            self.tokens
        };
        let descriptor =
            |matrix: &Matrix, shape, block| Arg::Descriptor { tensor: matrix.values().clone(), shape, block };
        let a_descriptor = descriptor(a, vec![a_rows, product.k], vec![tile.block_m, tile.block_k]);
        let b_descriptor =
            descriptor(b, vec![layer.experts, product.n, product.k], vec![1, tile.block_n, tile.block_k]);
        let by_row = layer.weights.scaling().is_some_and(|scaling| scaling != Scaling::Tensor);
        let [group_n, group_k] = product.block.unwrap_or([0, 0]);
        let dependent = self.target.gpu.compute_capability.0 >= 9 && self.target.takes(MAIN, "USE_GDC");
        let mut call = call
            .arg("a_desc", loads_sorted.then_some(a_descriptor))
            .arg("b_desc", product.weights_by_tma.then_some(b_descriptor))
            .arg("USE_TMA_A", loads_sorted)
            .arg("USE_TMA_B", product.weights_by_tma)
            .each(&["C_IS_SORTED", "c_sorted"], stores_sorted)
            .each(&["SWAP_AB", "swap_ab"], product.swapped)
            .arg("a_scale_ptr", a.scales())
            .arg("stride_asm", if by_row { a.scale_shape()[1] } else { 0 })
            .arg("stride_ask", u32::from(by_row))
            .arg("group_n", group_n)
            .arg("group_k", group_k)
            .arg("use_fp8_w8a8", matches!(layer.weights, Weights::Fp8(_)))
            .arg("use_int8_w8a8", matches!(layer.weights, Weights::Int8(_)))
            .arg("use_int8_w8a16", layer.weights == Weights::Int8Only)
            .each(&["per_channel_quant", "per_out_ch_quant"], layer.weights.scaling() == Some(Scaling::Channel))
            .each(&["b_bias_ptr", "bias_ptr", "add_mask_ptr"], Arg::None)
            .each(&["stride_bbe", "stride_bbn", "stride_bias_e", "stride_bias_n"], 0_u32)
            .each(&["HAS_BIAS", "FUSE_ADD_TO_OUTPUT", "MASK_OUTPUT", "FUSE_SUM_ALL_REDUCE"], false)
            .arg("ROUTER_TOPK", if product.down { layer.top_k } else { 1 })
            .arg("USE_GDC", dependent)
            .arg("GDC_EARLY", Arg::VaryingBool(dependent && a_rows <= 512));
        call.dependent = dependent;
        call
    }

    /// One piece for each expert of the first routing. SGLang writes zeros for other ranks' slots; vLLM skips them.
    fn pieces(&self, product: &Product) -> impl Fn() -> Vec<Piece> + Send + Sync + 'static {
        let (routings, tokens, zeros_remote) = (self.task.routings.clone(), self.tokens, self.is_sglang());
        let (&Product { n, k, .. }, slots_per_row) = (product, if product.down { 1 } else { self.task.layer.top_k });
        move || {
            let groups =
                routing::groups(&routings.at(tokens)[0]).into_iter().filter(|(expert, _)| zeros_remote || *expert >= 0);
            let piece = |(expert, slots): (i32, Vec<u32>)| {
                let rows = slots.into_iter().map(|slot| (slot / slots_per_row, slot));
                let mut piece = Piece::new(rows, n, if expert < 0 { 0 } else { k });
                piece.group = expert.max(0).cast_unsigned();
                piece
            };
            groups.map(piece).collect()
        }
    }
}

/// The weights and their scales. Values of fewer than 8 `bits` share their bytes.
fn with_weights(call: Call, product: &Product, b: &Matrix, bits: u32) -> Call {
    let row = product.k * bits / 8;
    let [scale_rows, scale_columns] = b.scale_shape();
    call.arg("b_ptr", b.values())
        .arg("stride_be", u64::from(product.n) * u64::from(row))
        .arg("stride_bn", row)
        .arg("b_scale_ptr", b.scales())
        .arg("stride_bse", scale_rows * scale_columns)
        .arg("stride_bsn", if scale_rows > 1 { scale_columns } else { 0 })
        .arg("stride_bsk", scale_columns.min(1))
}

/// The rest of `fused_moe_kernel_gptq_awq`'s parameters.
fn grouped(call: Call, b: &Matrix, bits: u32, group: u32) -> Call {
    let [rows, columns] = if b.zeros().is_some() { b.scale_shape() } else { [0, 0] };
    call.arg("group_size", group)
        .arg("b_zp_ptr", b.zeros())
        .arg("has_zp", b.zeros().is_some())
        .arg("stride_bze", rows * bits / 8 * columns)
        .arg("stride_bzn", columns)
        .arg("stride_bzk", columns.min(1))
        .arg("use_int4_w4a16", bits == 4)
        .arg("use_int8_w8a16", bits == 8)
}
