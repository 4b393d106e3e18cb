use anyhow::Result;
use fastrand::Rng;
use half::{bf16, f16};
use tiletune::Catalog;
use tiletune::native::Dtype;
use tiletune::native::fused_moe::{Experts, Layer, Operands, Prepared, Routing, Scaling, Weights};
use tiletune_examples::{Buffer, Gpu, from_fp8, normal, random_fp8, relative_error};

/// On both sides of one routing block, and more than 32 tokens in each of many.
const BATCHES: [usize; 6] = [1, 7, 64, 65, 333, 2500];
/// The tokens of a batch that the host works out too.
const CHECKED_TOKENS: usize = 6;

/// Each token's experts and their weights.
type Choices = Vec<(i32, f32)>;

fn narrow(dtype: Dtype, values: &[f32]) -> Vec<u16> {
    let one =
        |&value| if dtype == Dtype::F16 { f16::from_f32(value).to_bits() } else { bf16::from_f32(value).to_bits() };
    values.iter().map(one).collect()
}

fn widen(dtype: Dtype, values: &[u16]) -> Vec<f32> {
    let one = |&bits| if dtype == Dtype::F16 { f16::from_bits(bits).to_f32() } else { bf16::from_bits(bits).to_f32() };
    values.iter().map(one).collect()
}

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
            let bytes: Vec<u8> = bits.iter().flat_map(|bits| bits.to_le_bytes()).collect();
            return Ok(Self {
                stored: gpu.upload(&bytes)?,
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
}

/// One rank's layer on the device, with its twin on the host.
struct Rig {
    gpu: Gpu,
    layer: Layer,
    prepared: Prepared,
    stacks: [Stack; 2],
    first: u32,
    /// It is never cleared, so each launch finds what the one before it left.
    workspace: Buffer<u8>,
    random: Rng,
}

impl Rig {
    fn new(layer: Layer, first: u32) -> Result<Self> {
        let (gpu, mut random) = (Gpu::open()?, Rng::with_seed(layer.experts.into()));
        let prepared = Prepared::new(&gpu.runtime, layer.clone(), &Catalog::new())?;
        let [hidden, width] = [layer.hidden as usize, layer.width as usize];
        let [up, down] = [[2 * width, hidden], [hidden, width]].map(|size| Stack::new(&gpu, &layer, size, &mut random));
        let workspace = gpu.poisoned(prepared.workspace_bytes(2500) as usize)?;
        Ok(Self { stacks: [up?, down?], gpu, layer, prepared, first, workspace, random })
    }

    fn operands(&self, tokens: usize, input: u64, routing: Routing, output: u64) -> Operands {
        let mut experts = Experts::new(self.stacks[0].stored.address, self.stacks[1].stored.address);
        experts.first = self.first;
        experts.scales =
            (self.layer.weights != Weights::Plain).then(|| self.stacks.each_ref().map(|w| w.scales.address));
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
        let (hidden, width, mut sums) = (x.len(), self.layer.width as usize, vec![0.0; x.len()]);
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        for &(expert, weight) in choices.iter().filter(|(expert, _)| self.is_local(*expert)) {
            let expert = expert as usize - self.first as usize;
            let rows = self.stacks[0].values[expert * 2 * width * hidden..].chunks(hidden).take(2 * width);
            let both: Vec<f32> = rows.map(|row| dot(x, row)).collect();
            let activated: Vec<f32> =
                (0..width).map(|n| both[n] / (1.0 + (-both[n]).exp()) * both[width + n]).collect();
            let rows = self.stacks[1].values[expert * hidden * width..].chunks(width);
            sums.iter_mut().zip(rows).for_each(|(sum, row)| *sum += weight * dot(&activated, row));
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

        // Quantising both inputs costs FP8 about 4.5%.
        let most_error = if self.layer.weights == Weights::Plain { 0.006 } else { 0.08 };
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
    fn check_logits(&mut self, tokens: usize, dtype: Dtype) -> Result<()> {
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

    fn check_chosen(&mut self, tokens: usize, expert: impl Fn(&mut Rng) -> i32) -> Result<()> {
        let choice = |_| (expert(&mut self.random), 0.2 + self.random.f32());
        let flat: Choices = (0..tokens * self.layer.top_k as usize).map(choice).collect();
        let (ids, weights): (Vec<i32>, Vec<f32>) = flat.iter().copied().unzip();
        let (ids, weights) = (self.gpu.upload(&ids)?, self.gpu.upload(&weights)?);
        let choices: Vec<Choices> = flat.chunks(self.layer.top_k as usize).map(Vec::from).collect();
        self.check(Routing::Chosen { ids: ids.address, weights: weights.address }, &choices)
    }
}

fn is_right(layer: Layer, first: u32) -> Result<()> {
    let (dtype, all, last) = (layer.dtype, layer.global_experts as i32, (first + layer.experts - 1) as i32);
    let mut rig = Rig::new(layer, first)?;
    for (tokens, logits) in BATCHES.into_iter().zip([Dtype::F32, dtype].into_iter().cycle()) {
        rig.check_logits(tokens, logits)?;
        rig.check_chosen(tokens, |random| random.i32(-1..=all))?;
        rig.check_chosen(tokens, |_| last)?;
    }
    rig.check_chosen(65, |_| -1)
}

fn fp8(mut layer: Layer, scaling: Scaling) -> Layer {
    layer.weights = Weights::Fp8(scaling);
    layer
}

#[test]
#[ignore = "needs a GPU"]
fn a_ragged_bf16_layer_is_right_under_lopsided_routing() -> Result<()> {
    is_right(Layer::new(70, 6, 200, 72), 0)
}

#[test]
#[ignore = "needs a GPU"]
fn an_fp16_rank_adds_only_its_own_experts_without_renormalising() -> Result<()> {
    let mut layer = Layer::new(11, 3, 264, 136);
    (layer.global_experts, layer.renormalise, layer.dtype) = (44, false, Dtype::F16);
    is_right(layer, 22)
}

#[test]
#[ignore = "needs a GPU"]
fn fp8_is_right_with_a_scale_for_each_expert() -> Result<()> {
    is_right(fp8(Layer::new(5, 2, 272, 144), Scaling::Tensor), 0)
}

#[test]
#[ignore = "needs a GPU"]
fn fp8_is_right_with_a_scale_for_each_channel() -> Result<()> {
    is_right(fp8(Layer::new(6, 1, 272, 144), Scaling::Channel), 0)
}

#[test]
#[ignore = "needs a GPU"]
fn fp8_is_right_with_a_scale_for_each_block() -> Result<()> {
    let mut layer = fp8(Layer::new(8, 4, 336, 256), Scaling::Block([128, 128]));
    layer.global_experts = 16;
    is_right(layer, 0)
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_that_cannot_be_right_is_refused() -> Result<()> {
    let rig = Rig::new(Layer::new(70, 6, 200, 72), 0)?;
    let good = rig.operands(1, 256, Routing::Logits(256, Dtype::F32), 256);
    type Spoil = fn(&mut Operands);
    let spoilers: [(Spoil, &str); 5] = [
        (|operands| operands.workspace += 8, "workspace"),
        (|operands| operands.experts.scales = Some([256; 2]), "scales"),
        (|operands| operands.experts.first = 1, "run past"),
        (|operands| operands.routing = Routing::Logits(256, Dtype::F16), "logits"),
        (|operands| operands.tokens = u32::MAX, "too many"),
    ];
    for (spoil, reason) in spoilers {
        let mut operands = good;
        spoil(&mut operands);
        // SAFETY: nothing is launched.
        let refusal = unsafe { rig.prepared.launch(rig.gpu.stream(), operands) }.unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
    Ok(())
}
