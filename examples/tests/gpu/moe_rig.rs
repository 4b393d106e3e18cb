//! An expert layer on the device, held to its twin on the host.

use anyhow::Result;
use fastrand::Rng;
use tiletune::Catalog;
use tiletune::native::Dtype;
use tiletune::native::fused_moe::{
    Activation, Experts, Layer, Operands, Order, Prepared, Repacker, Routing, Scaling, Weights,
};
use tiletune_examples::{Buffer, Gpu, from_fp8, normal, random_fp8, relative_error};

use crate::numbers::{bytes, narrow, widen};
use crate::packed::Checkpoint;

/// The tokens of a batch that the host works out too.
const CHECKED_TOKENS: usize = 6;

/// Each token's experts and their weights.
type Choices = Vec<(i32, f32)>;

/// A stack of weight matrices on the device, and the numbers that it stands for.
struct Stack {
    stored: Buffer<u8>,
    scales: Buffer<f32>,
    values: Vec<f32>,
}

impl Stack {
    fn new(gpu: &Gpu, layer: &Layer, [n, k]: [usize; 2], random: &mut Rng) -> Result<Self> {
        let (experts, size) = (layer.experts as usize, (k as f32).sqrt().recip());
        let Weights::Fp8(scaling) = layer.weights else {
            let bits = narrow(layer.dtype, &normal(random, experts * n * k, size));
            return Ok(Self {
                stored: gpu.upload(&bytes(&bits))?,
                scales: gpu.upload(&[])?,
                values: widen(layer.dtype, &bits),
            });
        };
        let [rows, columns] = match scaling {
            Scaling::Block(block) => block.map(|side| side as usize),
            Scaling::Channel => [1, k],
            _ => [n, k],
        };
        let (down, across, bytes) = (n.div_ceil(rows), k.div_ceil(columns), random_fp8(random, experts * n * k));
        let scales: Vec<f32> = (0..experts * down * across).map(|_| (0.5 + random.f32()) * size).collect();
        let scale = |at: usize| scales[(at / (n * k) * down + at / k % n / rows) * across + at % k / columns];
        let values = bytes.iter().enumerate().map(|(at, &byte)| from_fp8(byte) * scale(at)).collect();
        Ok(Self { stored: gpu.upload(&bytes)?, scales: gpu.upload(&scales)?, values })
    }

    /// Both products' 4-bit weights, repacked from a checkpoint that is then freed.
    fn repacked(gpu: &Gpu, layer: &Layer, layout: (Order, bool), random: &mut Rng) -> Result<[Self; 2]> {
        let repacker = Repacker::new(&gpu.runtime, layer.clone())?;
        let [up, down] = matrices(layer).map(|sizes| Checkpoint::new(gpu, layer, sizes, layout, random));
        let ([up, down], packed) =
            ([up?, down?], repacker.packed_bytes().map(|bytes| gpu.poisoned(bytes as usize).unwrap()));
        // SAFETY: the context is current, and the buffers have these sizes.
        unsafe { repacker.launch(gpu.stream(), [up.stored, down.stored], packed.each_ref().map(|own| own.address)) }?;
        gpu.download(&packed[1])?;
        let [stored, down_stored] = packed;
        let first = Self { stored, scales: gpu.upload(&[])?, values: up.values };
        Ok([first, Self { stored: down_stored, scales: gpu.upload(&[])?, values: down.values }])
    }
}

/// The rows, columns and halves of the two products.
fn matrices(layer: &Layer) -> [[usize; 3]; 2] {
    let (hidden, width, halves) = (layer.hidden as usize, layer.width as usize, 1 + usize::from(layer.gated));
    [[halves * width, hidden, halves], [hidden, width, 1]]
}

fn activate(activation: Activation, gate: f32, up: f32) -> f32 {
    let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
    // The normal distribution's area from 0 to x, by the midpoint rule.
    let area =
        |x: f32| (0..200).map(|i| (-(x * (i as f32 + 0.5) / 200.0).powi(2) / 2.0).exp() * x / 501.326).sum::<f32>();
    match activation {
        Activation::Gelu => gate * (0.5 + area(gate)) * up,
        Activation::GeluTanh => 0.5 * gate * (1.0 + (0.797_884_6 * (gate + 0.044_715 * gate.powi(3))).tanh()) * up,
        Activation::ClampedSwiglu { limit, alpha, beta } => {
            gate.min(limit) * sigmoid(alpha * gate.min(limit)) * (up.clamp(-limit, limit) + beta)
        }
        Activation::ReluSquared => gate.max(0.0).powi(2),
        _ => gate * sigmoid(gate) * up,
    }
}

/// One rank's layer on the device, with its twin on the host.
pub struct Rig {
    pub gpu: Gpu,
    pub layer: Layer,
    pub prepared: Prepared,
    stacks: [Stack; 2],
    /// Zeros, if the layer has none.
    biases: [(Buffer<u16>, Vec<f32>); 2],
    first: u32,
    /// It is never cleared, so each launch finds what the one before it left.
    workspace: Buffer<u8>,
    random: Rng,
}

impl Rig {
    pub fn new(layer: Layer, first: u32) -> Result<Self> {
        Self::of_checkpoint(layer, first, (Order::Rows, false))
    }

    pub fn of_checkpoint(layer: Layer, first: u32, layout: (Order, bool)) -> Result<Self> {
        let (gpu, mut random) = (Gpu::open()?, Rng::with_seed(layer.experts.into()));
        let prepared = Prepared::new(&gpu.runtime, layer.clone(), &Catalog::new())?;
        let stacks = match layer.weights {
            Weights::Plain | Weights::Fp8(_) => {
                matrices(&layer).map(|[n, k, _]| Stack::new(&gpu, &layer, [n, k], &mut random).unwrap())
            }
            _ => Stack::repacked(&gpu, &layer, layout, &mut random)?,
        };
        let biases = matrices(&layer).map(|[n, ..]| {
            let size = if layer.bias { 0.3 } else { 0.0 };
            let bits = narrow(layer.dtype, &normal(&mut random, layer.experts as usize * n, size));
            (gpu.upload(&bits).unwrap(), widen(layer.dtype, &bits))
        });
        let workspace = gpu.poisoned(prepared.workspace_bytes(2500) as usize)?;
        Ok(Self { stacks, biases, gpu, layer, prepared, first, workspace, random })
    }

    fn is_fp8(&self) -> bool {
        matches!(self.layer.weights, Weights::Fp8(_))
    }

    pub fn operands(&self, tokens: usize, input: u64, routing: Routing, output: u64) -> Operands {
        let mut experts = Experts::new(self.stacks[0].stored.address, self.stacks[1].stored.address);
        experts.first = self.first;
        experts.scales = self.is_fp8().then(|| self.stacks.each_ref().map(|w| w.scales.address));
        experts.biases = self.layer.bias.then(|| self.biases.each_ref().map(|(own, _)| own.address));
        Operands::new(tokens as u32, input, routing, experts, output, self.workspace.address)
    }

    fn top_k(&self, logits: &[f32]) -> Choices {
        let mut order: Vec<usize> = (0..logits.len()).collect();
        order.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).unwrap());
        let (chosen, weight) = (&order[..self.layer.top_k as usize], |&expert: &usize| logits[expert].exp());
        let total: f32 = if self.layer.renormalise { chosen } else { &order }.iter().map(weight).sum();
        chosen.iter().map(|expert| (*expert as i32, weight(expert) / total)).collect()
    }

    fn is_local(&self, expert: i32) -> bool {
        (0..self.layer.experts as i32).contains(&(expert - self.first as i32))
    }

    fn reference(&self, x: &[f32], choices: &Choices) -> Vec<f32> {
        let (width, mut sums) = (self.layer.width as usize, vec![0.0; x.len()]);
        let product = |at: usize, expert: usize, input: &[f32]| -> Vec<f32> {
            let [n, k, _] = matrices(&self.layer)[at];
            let dot = |row: usize| self.stacks[at].values[row * k..].iter().zip(input).map(|(a, b)| a * b).sum::<f32>();
            (expert * n..(expert + 1) * n).map(|row| dot(row) + self.biases[at].1[row]).collect()
        };
        for &(expert, weight) in choices.iter().filter(|(expert, _)| self.is_local(*expert)) {
            let expert = expert as usize - self.first as usize;
            let both = product(0, expert, x);
            let up = &both[both.len() - width..];
            let activated: Vec<f32> = (0..width).map(|n| activate(self.layer.activation, both[n], up[n])).collect();
            sums.iter_mut().zip(product(1, expert, &activated)).for_each(|(sum, value)| *sum += weight * value);
        }
        sums
    }

    /// Launches the layer directly and from a graph, and holds the two to each other and to the host.
    fn check(&mut self, routing: Routing, choices: &[Choices]) -> Result<()> {
        let (tokens, hidden, dtype) = (choices.len(), self.layer.hidden as usize, self.layer.dtype);
        // Tokens come in a few kinds, which is quick and still shows a row that went astray.
        let kinds = narrow(dtype, &normal(&mut self.random, 13 * hidden, 1.0));
        let x = &kinds.repeat(tokens.div_ceil(13))[..tokens * hidden];
        let (input, output) = (self.gpu.upload(x)?, self.gpu.poisoned::<u16>(x.len())?);
        let operands = self.operands(tokens, input.address, routing, output.address);
        // SAFETY: the context is current, and the buffers have these sizes.
        unsafe { self.prepared.launch(self.gpu.stream(), operands) }?;
        let in_place = self.operands(tokens, input.address, routing, input.address);
        // SAFETY: as above.
        let graph = self.gpu.capture(|stream| Ok(unsafe { self.prepared.launch(stream, in_place) }?))?;
        graph.launch()?;
        let got = self.gpu.download(&output)?;
        assert!(got == self.gpu.download(&input)?, "{tokens} tokens gave other bits the second time");

        // Quantising both inputs costs FP8 about 4.5%, and an int4 weight is rounded once it is scaled.
        let most_error = match self.layer.weights {
            Weights::Fp8(_) => 0.08,
            Weights::Grouped { .. } => 0.008,
            _ => 0.006,
        };
        let sampled: Vec<usize> = (2..CHECKED_TOKENS).map(|_| self.random.usize(..tokens)).collect();
        for (token, choices) in choices.iter().enumerate() {
            let [x, got] = [x, &got].map(|rows| &rows[token * hidden..][..hidden]);
            let idle = !choices.iter().any(|&(expert, _)| self.is_local(expert));
            assert_eq!(idle, got == vec![0; hidden], "token {token} of {tokens}");
            if !idle && (token == 0 || token == tokens - 1 || sampled.contains(&token)) {
                let wanted = self.reference(&widen(dtype, x), choices);
                let error = relative_error(widen(dtype, got).into_iter().zip(wanted));
                assert!(error < most_error, "token {token} of {tokens} is off by {error}");
            }
        }
        Ok(())
    }

    /// A third of the experts are never chosen, and one by most tokens. In 16 bits, some logits are equal.
    pub fn check_logits(&mut self, tokens: usize, dtype: Dtype) -> Result<()> {
        let all = self.layer.global_experts as usize;
        let mut logits = normal(&mut self.random, tokens * all, 1.0);
        for (at, logit) in logits.iter_mut().enumerate() {
            *logit += if at % all == self.first as usize { 2.5 } else { 0.0 };
            *logit = if at % all % 3 == 2 { f32::NEG_INFINITY } else { *logit };
        }
        let bits = narrow(self.layer.dtype, &logits);
        let (wide, short) = (self.gpu.upload(&logits)?, self.gpu.upload(&bits)?);
        let (address, logits) =
            if dtype == Dtype::F32 { (wide.address, logits) } else { (short.address, widen(dtype, &bits)) };
        let choices: Vec<Choices> = logits.chunks(all).map(|row| self.top_k(row)).collect();
        self.check(Routing::Logits(address, dtype), &choices)
    }

    pub fn check_chosen(&mut self, tokens: usize, expert: impl Fn(&mut Rng) -> i32) -> Result<()> {
        let choice = |_| (expert(&mut self.random), 0.2 + self.random.f32());
        let flat: Choices = (0..tokens * self.layer.top_k as usize).map(choice).collect();
        let (ids, weights): (Vec<i32>, Vec<f32>) = flat.iter().copied().unzip();
        let (ids, weights) = (self.gpu.upload(&ids)?, self.gpu.upload(&weights)?);
        let choices: Vec<Choices> = flat.chunks(self.layer.top_k as usize).map(Vec::from).collect();
        self.check(Routing::Chosen { ids: ids.address, weights: weights.address }, &choices)
    }
}
