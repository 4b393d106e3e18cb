//! A step's pairs of token and expert, sorted by adapter and expert into blocks as vLLM does it, and their operands.

use std::collections::BTreeMap;

use tiletune_launch::{Arg, Call, Dtype, Matrix, Tensor};
use tiletune_tunecfg::ExpertProduct;

use super::{Experts, Sides};
use crate::batch::Batch;
use crate::launch::list;

/// The spread of the experts' log popularity, as for the experts themselves.
const SKEW: f32 = 0.3;

#[derive(Clone, Copy)]
pub struct Routed {
    batch: Batch,
    experts: [u32; 2],
    top_k: u32,
    pub block_m: u32,
    /// Whether each pair has a block of its own.
    pub is_sparse: bool,
}

/// The pairs of one adapter and expert, and the first one's place in that adapter's list.
pub struct Group {
    pub adapter: u32,
    pub expert: u32,
    pub start: u32,
    pub pairs: Vec<u32>,
}

impl Routed {
    pub fn new(layer: &Experts, tokens: u32, block_m: u32) -> Self {
        let (batch, is_sparse) = (Batch { tokens, adapters: layer.adapters }, layer.is_sparse(tokens));
        Self { batch, experts: layer.experts, top_k: layer.top_k, block_m, is_sparse }
    }

    /// About how many pairs of this rank have an adapter, and how many matrices they take.
    pub fn busy(layer: &Experts, tokens: u32) -> [u32; 2] {
        let ([tokens, adapters], [own, all]) = (Batch { tokens, adapters: layer.adapters }.busy(), layer.experts);
        let rows = f64::from(tokens) * f64::from(layer.top_k) * f64::from(own) / f64::from(all);
        let matrices = f64::from(own) * f64::from(adapters);
        [rows, matrices * (1.0 - (-rows / matrices).exp())].map(|count| count.ceil() as u32)
    }

    pub fn pairs(self) -> u32 {
        self.batch.tokens * self.top_k
    }

    /// The length of each adapter's list, or of the one list that is sparse.
    pub fn padded(self) -> u32 {
        match self.is_sparse || self.pairs() < self.experts[1] {
            true => self.pairs() * self.block_m,
            false => self.pairs() + self.experts[1] * (self.block_m - 1),
        }
    }

    /// Each pair's expert among those of all ranks. The first is on this one, so that there is some work to check.
    fn choices(self) -> Vec<u32> {
        let random = &mut fastrand::Rng::with_seed(self.batch.tokens.into());
        let bell = |random: &mut fastrand::Rng| 2.0 * (random.f32() + random.f32() + random.f32()) - 3.0;
        let rarity: Vec<f32> = (0..self.experts[1]).map(|_| (SKEW * bell(random)).exp()).collect();
        let of_token = |token| {
            let wait = |(expert, rarity): (u32, &f32)| match (token, expert) {
                (0, 0) => (0.0, expert),
                _ => (-(1.0 - random.f32()).ln() * rarity, expert),
            };
            let mut waits: Vec<_> = (0..).zip(&rarity).map(wait).collect();
            waits.select_nth_unstable_by(self.top_k as usize - 1, |a, b| a.0.total_cmp(&b.0));
            waits.into_iter().take(self.top_k as usize).map(|(_, expert)| expert)
        };
        (0..self.batch.tokens).flat_map(of_token).collect()
    }

    /// By adapter, and then by expert.
    pub fn groups(self) -> Vec<Group> {
        let (mapping, mut sorted) = (self.batch.mapping(), BTreeMap::<_, Vec<u32>>::new());
        for (pair, expert) in (0..).zip(self.choices()).filter(|&(_, expert)| expert < self.experts[0]) {
            if let Ok(adapter) = u32::try_from(mapping[(pair / self.top_k) as usize]) {
                sorted.entry((adapter, expert)).or_default().push(pair);
            }
        }
        let mut ends = vec![0; self.batch.adapters as usize];
        let place = |((adapter, expert), pairs): ((u32, u32), Vec<u32>)| {
            let start = ends[adapter as usize];
            ends[adapter as usize] += (pairs.len() as u32).next_multiple_of(self.block_m);
            Group { adapter, expert, start, pairs }
        };
        sorted.into_iter().map(place).collect()
    }

    /// The number of a group's matrix among one slice's.
    pub fn matrix(self, group: &Group) -> u32 {
        group.adapter * self.experts[0] + group.expert
    }

    /// A list of `len` fillers, in which `put` sets each group's values.
    fn of_groups(self, name: String, len: u32, filler: i32, put: fn(Self, &Group, &mut [i32])) -> Tensor {
        list(name, Dtype::I32, move || {
            let mut values = vec![filler; len as usize];
            self.groups().iter().for_each(|group| put(self, group, &mut values));
            values
        })
    }

    /// Each pair's [`matrix`](Self::matrix), or -1.
    pub fn matrices(self) -> Tensor {
        self.of_groups(format!("matrices of {}", self.batch.tokens), self.pairs(), -1, |routed, group, values| {
            group.pairs.iter().for_each(|&pair| values[pair as usize] = routed.matrix(group).cast_signed());
        })
    }

    /// The slots that a grid covers.
    pub fn slots(self) -> u32 {
        if self.is_sparse { 1 } else { self.batch.adapters + 1 }
    }

    /// Gives a launch the arguments that say where each pair goes. The two kernels spell some of them differently.
    pub fn arguments(self, call: Call, [ids_name, stride_name]: [&'static str; 2]) -> Call {
        let (Batch { tokens, adapters }, blocks) = (self.batch, self.padded().div_ceil(self.block_m));
        let named = |what: &str| format!("{what} of {tokens} in blocks of {}", self.block_m);
        let words = |what: &str, values: fn(Self) -> Vec<i32>| {
            list(format!("{what} of {tokens}"), Dtype::I32, move || values(self))
        };
        let call = call
            .arg("token_lora_mapping_ptr", &words("adapters", |routed| routed.batch.mapping()))
            .arg(ids_name, &words("slots", |routed| routed.batch.slots()))
            .each(
                &["adapter_enabled", "adapter_enabled_ptr"],
                &words("flags", |routed| vec![1; routed.batch.adapters as usize + 1]),
            )
            .arg("topk_weights_ptr", &self.router_weights())
            .arg("num_valid_tokens", Arg::varying(self.pairs()))
            .arg("top_k_num", self.top_k)
            .arg("max_loras", adapters)
            .arg("naive_block_assignment", self.is_sparse)
            .arg("row_map_ptr", Arg::None);
        if self.is_sparse {
            let experts = words("experts", |routed| routed.choices().into_iter().map(u32::cast_signed).collect());
            let call = call.each(&["sorted_token_ids_ptr", "num_tokens_post_padded_ptr"], Arg::None);
            return call.arg("expert_ids_ptr", &experts).each(&[stride_name, "stride_el"], 0_u32);
        }
        let sorted = self.of_groups(
            named("pairs"),
            adapters * self.padded(),
            self.pairs().cast_signed(),
            |routed, group, values| {
                let places = &mut values[(group.adapter * routed.padded() + group.start) as usize..];
                places.iter_mut().zip(&group.pairs).for_each(|(place, pair)| *place = pair.cast_signed());
            },
        );
        let experts = self.of_groups(named("experts"), adapters * blocks, -1, |routed, group, values| {
            let first = group.adapter * routed.padded().div_ceil(routed.block_m) + group.start / routed.block_m;
            values[first as usize..][..group.pairs.len().div_ceil(routed.block_m as usize)]
                .fill(group.expert.cast_signed());
        });
        let ends = self.of_groups(named("ends"), adapters, 0, |routed, group, values| {
            values[group.adapter as usize] =
                (group.start + (group.pairs.len() as u32).next_multiple_of(routed.block_m)).cast_signed();
        });
        call.arg("sorted_token_ids_ptr", &sorted)
            .arg("expert_ids_ptr", &experts)
            .arg("num_tokens_post_padded_ptr", &ends)
            .arg(stride_name, Arg::varying(self.padded()))
            .arg("stride_el", Arg::varying(blocks))
    }

    pub fn router_weights(self) -> Tensor {
        Tensor::uniform(format!("router weights of {}", self.batch.tokens), Dtype::F32, self.pairs().into(), 0.5, 1.5)
    }
}

/// One product's data. vLLM has a tensor of B for each slice. Here they lie side by side, which only changes the step
/// to the next matrix.
pub struct Operands {
    /// What names this step's tensors.
    pub name: String,
    pub x: Matrix,
    pub a: Matrix,
    pub b: Matrix,
    /// The addresses of each slice of A, and of B.
    pub tables: [Tensor; 2],
    pub output: Tensor,
}

impl Operands {
    pub fn new(layer: &Experts, routed: &Routed, product: ExpertProduct) -> Self {
        let (Sides { k, narrow, n, slices, fan }, pairs) = (layer.sides(product), routed.pairs());
        let (name, matrices) = (format!("{product} of {}", routed.batch.tokens), layer.adapters * layer.experts[0]);
        let weights = |side: &str, shape: [u32; 3]| {
            Matrix::plain(&format!("{side} of {product}"), layer.dtype, shape, (shape[2] as f32).sqrt().recip()).cold()
        };
        let (a, b) = (weights("A", [slices * matrices, narrow, k]), weights("B", [matrices, slices * n, layer.rank]));
        let table =
            |own: &Matrix, step: u64| own.values().addresses((0..slices.into()).map(|at: u64| at * step).collect());
        let tables = [table(&a, u64::from(matrices) * u64::from(narrow * k)), table(&b, (n * layer.rank).into())];
        let (len, before) = (u64::from(pairs) * u64::from(slices * n), if layer.adds { 0.5 } else { 0.0 });
        let x = Matrix::plain(&format!("x in {name}"), layer.dtype, [1, pairs / fan, k], 1.0);
        Self { x, a, b, tables, output: Tensor::normal(format!("output in {name}"), layer.dtype, len, before), name }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_walks_the_lists_meets_each_adapted_pair_once_with_its_own_matrix() {
        for (tokens, experts, block_m) in [(1, [4, 16], 16), (40, [8, 8], 16), (700, [8, 32], 64)] {
            let routed = Routed { batch: Batch { tokens, adapters: 3 }, experts, top_k: 2, block_m, is_sparse: false };
            let call = routed.arguments(Call::new("", [1; 3]), ["ids", "stride"]);
            let values = |tensor: &Tensor| tensor.values.as_ref().unwrap()().remove(0);
            let [pairs, blocks, ends] = ["sorted_token_ids_ptr", "expert_ids_ptr", "num_tokens_post_padded_ptr"]
                .map(|name| if let Some(Arg::Tensor(tensor)) = call.get(name) { values(tensor) } else { panic!() });
            let mut met = vec![-1; routed.pairs() as usize];
            for (adapter, (pairs, blocks)) in
                pairs.chunks(pairs.len() / 3).zip(blocks.chunks(blocks.len() / 3)).enumerate()
            {
                for (place, &pair) in pairs[..ends[adapter] as usize].iter().enumerate() {
                    if let Some(matrix) = met.get_mut(pair as usize) {
                        assert_eq!(*matrix, -1);
                        *matrix = adapter as i32 * experts[0] as i32 + blocks[place / block_m as usize];
                    }
                }
            }
            assert!(met == values(&routed.matrices()) && met.iter().any(|&matrix| matrix >= 0));
        }
    }
}
