//! The sizes that a checkpoint's tensors show, as fields of its config.

use super::{Checkpoint, Layer};
use crate::config::fields::*;
use crate::config::{Config, View};
use crate::kind::Part;

const DOWN: [&str; 2] = ["down_proj", "w2"];
const GATE: [&str; 3] = ["gate_proj", "gate_up_proj", "w3"];

impl Checkpoint {
    /// Gives each layer of the config the sizes that its tensors have.
    pub(crate) fn measure(&self, config: &mut Config) {
        let hidden = config.whole().optional_size(HIDDEN).ok().flatten();
        let has_experts = |layer: &Layer| layer.find(Part::Routed, &DOWN).is_some();
        let is_moe = self.layers.values().any(has_experts);
        for (&index, layer) in &self.layers {
            let has_mlp = layer.find(Part::Mlp, &DOWN).is_some();
            if has_experts(layer) || is_moe && has_mlp {
                config.measure(index, MLP_TYPES, &[FIRST_MOE_LAYER, MOE_STEP, MOE_PERIOD], has_experts(layer));
            }
            if has_experts(layer) && has_mlp {
                config.measure(index, MLP_BESIDE_EXPERTS, &[], true);
            }
            if let Some([_, width]) = layer.matrix(Part::Mlp, &DOWN) {
                config.measure(index, DENSE_WIDTH, &[INTERMEDIATE], width);
                config.measure(index, WIDTH_COUNTS_GATE, &[DENSE_WIDTH], false);
                config.measure(index, ADJUST_WIDTH, &[DENSE_WIDTH], false);
            }
            if let Some([_, width]) = layer.matrix(Part::Shared, &DOWN) {
                config.measure(index, SHARED_TOTAL_WIDTH, &[SHARED_EXPERTS, SHARED_WIDTH, EXPERT_WIDTH], width);
            }
            if let Some([input, width]) = layer.expert(hidden) {
                config.measure(index, EXPERT_WIDTH, &[INTERMEDIATE], width);
                config.measure(index, LATENT, &[HIDDEN], if hidden.is_none_or(|all| all == input) { 0 } else { input });
                if let Some([rows, _]) = layer.matrix(Part::Routed, &["up_proj", "w1"]) {
                    config.measure(index, GATED, &[], rows == 2 * width || layer.find(Part::Routed, &GATE).is_some());
                }
            }
            if layer.find(Part::Routed, &DOWN).is_some_and(|down| down.has_bias) {
                config.measure(index, EXPERT_BIAS, &[], true);
            }
            for (field, size) in layer.attention(config.whole()).into_iter().flatten() {
                config.measure(index, field, &[HIDDEN, HEADS, KV_HEADS, HEAD_DIM, VALUE_DIM], size);
            }
        }
        if let Some(experts) = self.layers.values().map(Layer::experts).max().filter(|&experts| experts > 1) {
            config.imply(EXPERTS, experts);
        }
    }
}

impl Layer {
    /// `[n, k]`.
    fn matrix(&self, part: Part, leaves: &[&str]) -> Option<[u64; 2]> {
        self.find(part, leaves)?.shape()?.try_into().ok()
    }

    fn stack(&self, leaves: &[&str]) -> Option<[u64; 3]> {
        self.find(Part::Routed, leaves)?.shape()?.try_into().ok()
    }

    fn experts(&self) -> u64 {
        self.stack(&DOWN).map_or(self.numbered_experts, |[experts, ..]| experts)
    }

    /// An expert's input width and intermediate size. Stacked experts are stored either way round.
    fn expert(&self, hidden: Option<u64>) -> Option<[u64; 2]> {
        if self.numbered_experts > 0 {
            return self.matrix(Part::Routed, &DOWN);
        }
        let [_, a, b] = self.stack(&DOWN)?;
        let fused = self.stack(&["gate_up_proj"]).map(|[_, rows, columns]| [rows, columns]);
        [[a, b], [b, a]].into_iter().find(|&[input, width]| match fused {
            Some(fused) => fused == if input == a && width == b { [2 * width, input] } else { [input, 2 * width] },
            None => hidden == Some(input),
        })
    }

    /// The sizes of grouped-query attention, if the projections fit the config's head size, or else its heads.
    fn attention(&self, view: View) -> Option<[(Field, u64); 4]> {
        let rows = |leaf| self.matrix(Part::Attention, &[leaf]).map(|[rows, _]| rows);
        let (queries, keys, [_, output]) =
            (rows("q_proj")?, rows("k_proj")?, self.matrix(Part::Attention, &["o_proj"])?);
        let special = [VALUE_DIM, SHARED_Q_RANK, SLIDING_HEADS, SLIDING_KV_HEADS, SLIDING_HEAD_DIM, GLOBAL_HEAD_DIM];
        let dim = view.optional_size(HEAD_DIM).ok()?.or_else(|| Some(output / view.size(HEADS).ok()?))?;
        let fits = [output, 2 * output].contains(&queries) && keys.is_multiple_of(dim) && output.is_multiple_of(keys);
        (fits && !special.into_iter().any(|field| view.has(field))).then(|| {
            [(HEAD_DIM, dim), (HEADS, output / dim), (KV_HEADS, keys / dim), (OUTPUT_GATE, queries / output - 1)]
        })
    }
}
