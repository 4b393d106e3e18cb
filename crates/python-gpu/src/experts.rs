//! The expert layer, and the repacking of its 4-bit weights. They are sound for the reason that `operators.rs` gives.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use serde::Deserialize;
use tiletune::native::fused_moe::{self, Activation, Order, Repacker, Routing, Stored};
use tiletune::native::{self, Dtype, Runtime};

use crate::call::{Call, Made, Workspace, size};
use crate::refusal;
use crate::tensor::Number;

type Object<'py> = Bound<'py, PyAny>;
/// A product's weights, their scales and their bias.
pub type Side<'py> = (Object<'py>, Option<Object<'py>>, Option<Object<'py>>);
/// As `Stored` in `_experts.py`.
pub type Checkpoint<'py> = (Object<'py>, Object<'py>, Option<Object<'py>>, Option<Object<'py>>);

const NAMES: [[&str; 3]; 2] = [["gate_up", "gate_up_scales", "gate_up_bias"], ["down", "down_scales", "down_bias"]];

#[derive(Deserialize)]
pub struct Shape {
    experts: u32,
    all_experts: u32,
    top_k: u32,
    hidden: u32,
    width: u32,
    weights: Weights,
    bias: bool,
    activation: Activation,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Weights {
    Plain,
    /// Python has made sure that the shapes of the scales suit their weights.
    Fp8(Scaling, [Vec<i64>; 2]),
    Mxfp4,
    Nvfp4,
    Int4 {
        group: u32,
        zero_points: bool,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Scaling {
    Tensor,
    Channel,
    Block,
}

impl Shape {
    fn layer(&self, dtype: Dtype) -> fused_moe::Layer {
        let mut layer = fused_moe::Layer::new(self.experts, self.top_k, self.hidden, self.width);
        (layer.global_experts, layer.dtype, layer.bias) = (self.all_experts, dtype, self.bias);
        (layer.activation, layer.gated) = (self.activation, self.halves() == 2);
        layer.weights = match self.weights {
            Weights::Plain => fused_moe::Weights::Plain,
            Weights::Fp8(Scaling::Tensor, _) => fused_moe::Weights::Fp8(fused_moe::Scaling::Tensor),
            Weights::Fp8(Scaling::Channel, _) => fused_moe::Weights::Fp8(fused_moe::Scaling::Channel),
            Weights::Fp8(Scaling::Block, _) => fused_moe::Weights::Fp8(fused_moe::Scaling::Block([128; 2])),
            Weights::Mxfp4 => fused_moe::Weights::Mxfp4,
            Weights::Nvfp4 => fused_moe::Weights::Nvfp4,
            Weights::Int4 { group, zero_points } => fused_moe::Weights::Grouped { bits: 4, group, zero_points },
        };
        layer
    }

    fn halves(&self) -> i64 {
        if self.activation == Activation::ReluSquared { 1 } else { 2 }
    }

    /// The experts, rows and columns of the two products.
    fn matrices(&self) -> [[i64; 3]; 2] {
        let [count, hidden, width] = [self.experts, self.hidden, self.width].map(i64::from);
        [[count, self.halves() * width, hidden], [count, hidden, width]]
    }
}

pub struct Experts {
    shape: Shape,
    dtype: Dtype,
    prepared: fused_moe::Prepared,
    packed_bytes: Option<[u64; 2]>,
}

impl Experts {
    pub fn load(
        runtime: &Runtime,
        shape: Shape,
        dtype: Dtype,
        tables: &tiletune::Catalog,
    ) -> Result<Self, native::Error> {
        let is_packed = !matches!(shape.weights, Weights::Plain | Weights::Fp8(..));
        let repacker = is_packed.then(|| Repacker::new(runtime, shape.layer(dtype))).transpose()?;
        let prepared = fused_moe::Prepared::new(runtime, shape.layer(dtype), tables)?;
        Ok(Self { shape, dtype, prepared, packed_bytes: repacker.map(|own| own.packed_bytes()) })
    }

    /// A product's addresses, in the order of its `Side`.
    fn side(
        &self,
        call: &Call,
        at: usize,
        (weights, scales, bias): &Side,
    ) -> PyResult<(u64, Option<u64>, Option<u64>)> {
        let (names, matrix @ [count, rows, _]) = (NAMES[at], self.shape.matrices()[at]);
        let (weights, scales) = match (&self.shape.weights, self.packed_bytes, scales) {
            (_, Some(bytes), _) => {
                (call.expect(names[0], weights, Number::U8, &[count, bytes[at] as i64 / count])?, None)
            }
            (Weights::Fp8(_, shapes), _, Some(scales)) => (
                call.expect(names[0], weights, Number::FP8, &matrix)?,
                Some(call.expect(names[1], scales, Number::F32, &shapes[at])?),
            ),
            _ => (call.expect(names[0], weights, call.number(), &matrix)?, None),
        };
        let bias = bias.as_ref().map(|bias| call.expect(names[2], bias, call.number(), &[count, rows])).transpose()?;
        Ok((weights, scales, bias))
    }

    /// The operands of a call, but for its output and its workspace.
    /// With the address of the padding's marks. `ids` may be the `Logits` of `_experts.py`.
    fn routing(&self, call: &Call, rows: i64, ids: &Object, weights: &Object) -> PyResult<(Routing, Option<u64>)> {
        let Ok(given) = ids.cast::<PyTuple>() else {
            let shape = [rows, self.shape.top_k.into()];
            let ids = call.expect("ids", ids, Number::I32, &shape)?;
            return Ok((Routing::Chosen { ids, weights: call.expect("weights", weights, Number::F32, &shape)? }, None));
        };
        let (values, _, padding): (Object, u32, Option<Object>) = given.extract()?;
        let (logits, shape) = (call.read("logits", &values)?, [rows, self.shape.all_experts.into()]);
        let (number, dtype) =
            if logits.number == Number::F32 { (Number::F32, Dtype::F32) } else { (call.number(), self.dtype) };
        let padding = padding.map(|marks| call.read("padding", &marks)?.holds(rows)).transpose()?;
        Ok((Routing::Logits(logits.expect(number, &shape)?, dtype), padding))
    }

    pub fn operands(
        &self,
        call: &Call,
        x: &Object,
        (ids, weights): &(Object, Object),
        sides: &[Side; 2],
        (first, factor): (i64, f32),
    ) -> PyResult<fused_moe::Operands> {
        let (rows, input) = call.input(x, self.shape.hidden.into())?;
        let (routing, padding) = self.routing(call, rows, ids, weights)?;
        let (up, down) = (self.side(call, 0, &sides[0])?, self.side(call, 1, &sides[1])?);
        let mut experts = fused_moe::Experts::new(up.0, down.0);
        (experts.scales, experts.biases) = (up.1.zip(down.1).map(Into::into), up.2.zip(down.2).map(Into::into));
        experts.first = size(first)?;
        let mut operands = fused_moe::Operands::new(size(rows)?, input, routing, experts, input, 0);
        (operands.factor, operands.padding) = (factor, padding);
        Ok(operands)
    }

    /// The result is `x` itself if that is given.
    pub fn run<'py>(
        &self,
        call: &Call<'_, 'py>,
        mut operands: fused_moe::Operands,
        x: Option<&Object<'py>>,
        borrow: Option<&Object>,
    ) -> PyResult<Object<'py>> {
        let (output, address) = match x {
            Some(x) => (x.clone(), operands.input),
            None => call.output(&[operands.tokens.into()], self.shape.hidden.into())?,
        };
        if operands.tokens > 0 {
            let bytes = self.prepared.workspace_bytes(operands.tokens);
            let workspace = borrow.map_or(Workspace::Bytes(bytes), |borrow| Workspace::Borrowed(bytes, borrow));
            call.launch(workspace, |stream, workspace| {
                (operands.output, operands.workspace) = (address, workspace);
                // SAFETY: see above.
                unsafe { self.prepared.launch(stream, operands) }
            })?;
        }
        Ok(output)
    }
}

pub struct Repack {
    shape: Shape,
    repacker: Repacker,
}

impl Repack {
    pub fn load(runtime: &Runtime, shape: Shape, dtype: Dtype) -> Result<Self, native::Error> {
        Ok(Self { repacker: Repacker::new(runtime, shape.layer(dtype))?, shape })
    }

    /// Python has held the arrays' shapes to the order, so their sizes are all that is left to check.
    fn stored(&self, call: &Call, at: usize, given: &Checkpoint, order: Order) -> PyResult<Stored> {
        let ([count, rows, columns], name) = (self.shape.matrices()[at], NAMES[at][0]);
        let (group, scale_bytes) = match self.shape.weights {
            Weights::Int4 { group, .. } => (group.into(), 2),
            Weights::Nvfp4 => (16, 1),
            _ => (32, 1),
        };
        let bytes = |what, object: &Object, bytes| call.read(&format!("the {what} of {name}"), object)?.holds(bytes);
        let (all, halves) = (count * rows * columns, if at == 0 { self.shape.halves() } else { 1 });
        let (values, scales) =
            (bytes("values", &given.0, all / 2)?, bytes("scales", &given.1, all / group * scale_bytes)?);
        let mut stored = Stored::new(order, values, scales);
        stored.zero_points = given.2.as_ref().map(|own| bytes("zero points", own, all / group / 2)).transpose()?;
        let factors = |own| call.expect(&format!("the factors of {name}"), own, Number::F32, &[count, halves]);
        stored.factors = given.3.as_ref().map(factors).transpose()?;
        Ok(stored)
    }

    pub fn run<'py>(
        &self,
        call: &Call<'_, 'py>,
        given: &[Checkpoint; 2],
        order: usize,
        interleaved: bool,
    ) -> PyResult<[Object<'py>; 2]> {
        let order = *[Order::Rows, Order::Gptq, Order::Awq].get(order).ok_or_else(|| refusal("no such order"))?;
        let mut stored = [self.stored(call, 0, &given[0], order)?, self.stored(call, 1, &given[1], order)?];
        stored[0].interleaved = interleaved;
        let count = i64::from(self.shape.experts);
        let [up, down] =
            self.repacker.packed_bytes().map(|bytes| call.make(Made::Bytes, &[count], bytes as i64 / count));
        let ((up, up_address), (down, down_address)) = (up?, down?);
        // SAFETY: see above.
        let launch = |stream, _| unsafe { self.repacker.launch(stream, stored, [up_address, down_address]) };
        call.launch(Workspace::None, launch).map(|()| [up, down])
    }
}
