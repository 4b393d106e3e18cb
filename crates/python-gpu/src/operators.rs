//! Each operator: check its tensors against the layer that was prepared, make the output, and launch.
//!
//! Every launch here is sound for the same reason: its tensors have been held to the sizes that the kernel was built
//! for, and `Call` has made their device current. What a list of rows or segments holds is the caller's to vouch for.

use pyo3::prelude::*;
use tiletune::native::{lora_csgmv, mot, w8a8};

use crate::call::{Call, Functions, Torch, Workspace, size};
use crate::experts::Checkpoint;
use crate::prepare::{self, BLOCK, Loaded, Request};
use crate::tensor::Number;
use crate::{fused, refusal};

type Object<'py> = Bound<'py, PyAny>;

/// One layer's kernels on one device.
#[pyclass(frozen)]
pub struct Kernel {
    loaded: Loaded,
    torch: Torch,
    /// The other card whose table it took, if any.
    #[pyo3(get)]
    lender: Option<&'static str>,
}

fn other_kind() -> PyErr {
    refusal("this kernel is for another operator")
}

/// `lists` are the bounds, the slots, the ranks and the permutation.
fn segments(call: &Call, tokens: i64, pool: i64, lists: &[Object; 4]) -> PyResult<lora_csgmv::Segments<u64>> {
    let (slots, order) = (call.read("slots", &lists[1])?, call.read("permutation", &lists[3])?);
    let count = slots.elements();
    let own = [call.expect("bounds", &lists[0], Number::I32, &[count + 1])?, slots.expect(Number::I32, &[count])?];
    let ranks = call.expect("ranks", &lists[2], Number::I32, &[pool])?;
    let order = order.expect(Number::I32, &[order.elements()])?;
    Ok(lora_csgmv::Segments::new(size(tokens)?, size(count)?, own, ranks, order))
}

#[pymethods]
impl Kernel {
    /// Compiles and loads a kernel in the current context, which is that of `device`.
    #[new]
    fn new(py: Python, request: &str, device: i32, functions: Functions) -> PyResult<Self> {
        let request: Request = serde_json::from_str(request).map_err(refusal)?;
        let torch = Torch::new(py, functions, device, if request.fp16 { Number::F16 } else { Number::BF16 })?;
        let (loaded, lender) = py.detach(|| prepare::load(request).map_err(|why| why.to_string())).map_err(refusal)?;
        Ok(Self { loaded, torch, lender })
    }

    fn linear<'py>(
        &self,
        x: &Object<'py>,
        weight: &Object,
        scales: &Object,
        x_scales: Option<&Object>,
        settled: bool,
    ) -> PyResult<Object<'py>> {
        let &Loaded::Linear { ref product, ref input, n } = &self.loaded else { return Err(other_kind()) };
        let (call, k) = (self.torch.enter(x.py())?, i64::from(input.columns));
        let (x, number) = (call.read("x", x)?, if x_scales.is_some() { Number::FP8 } else { call.number() });
        let Some((_, outer)) = x.shape.split_last().filter(|(columns, _)| **columns == k) else {
            return Err(x.unlike(number, format!("[..., {k}]")));
        };
        let (rows, address, blocks) = (outer.iter().product(), x.expect(number, x.shape)?, input.scales.into());
        let b = [
            call.expect("weight", weight, Number::FP8, &[n.into(), k])?,
            call.expect("scales", scales, Number::F32, &[n.div_ceil(BLOCK).into(), blocks])?,
        ];
        let given = x_scales.map(|own| call.scales(own, [rows, blocks]));
        let (given, tokens, (output, c)) = (given.transpose()?, size(rows)?, call.output(outer, n.into())?);
        if tokens > 0 {
            let workspace = given.map_or(Workspace::Bytes(input.workspace_bytes(tokens)), |_| Workspace::None);
            // SAFETY: see above.
            call.launch(workspace, |stream, workspace| unsafe {
                let (a, strides) = match given {
                    Some((scales, strides)) => ([address, scales], strides),
                    None => (input.quantise(stream, tokens, address, workspace)?, [1, tokens]),
                };
                let mut operands = w8a8::Operands::new(tokens, a, b, c);
                // The quantiser has waited for all that came before it.
                (operands.a_scale_strides, operands.is_settled) = (strides, settled || given.is_none());
                product.launch(stream, operands)
            })?;
        }
        Ok(output)
    }

    fn norm<'py>(
        &self,
        x: &Object<'py>,
        residual: Option<&Object>,
        weight: &Object,
        epsilon: f32,
    ) -> PyResult<[Object<'py>; 4]> {
        let &Loaded::Norm { ref kernel, columns } = &self.loaded else { return Err(other_kind()) };
        fused::norm(&self.torch.enter(x.py())?, (kernel, columns), x, residual, weight, epsilon)
    }

    fn gated<'py>(&self, given: [Object<'py>; 4]) -> PyResult<[Object<'py>; 2]> {
        let &Loaded::Gated { ref product, shape } = &self.loaded else { return Err(other_kind()) };
        fused::gated(&self.torch.enter(given[0].py())?, (product, shape), &given)
    }

    /// `routing` is the ids and their weights.
    #[expect(clippy::too_many_arguments, reason = "packing them in tuples takes a tenth of the call")]
    fn experts<'py>(
        &self,
        x: &Object<'py>,
        ids: Object<'py>,
        weights: Object<'py>,
        gate_up: Object<'py>,
        gate_up_scales: Option<Object<'py>>,
        gate_up_bias: Option<Object<'py>>,
        down: Object<'py>,
        down_scales: Option<Object<'py>>,
        down_bias: Option<Object<'py>>,
        first: i64,
        factor: f32,
        in_place: bool,
        borrow: Option<&Object>,
    ) -> PyResult<Object<'py>> {
        let Loaded::Experts(experts) = &self.loaded else { return Err(other_kind()) };
        let call = self.torch.enter(x.py())?;
        let sides = [(gate_up, gate_up_scales, gate_up_bias), (down, down_scales, down_bias)];
        let operands = experts.operands(&call, x, &(ids, weights), &sides, (first, factor))?;
        experts.run(&call, operands, in_place.then_some(x), borrow)
    }

    fn repack<'py>(&self, given: [Checkpoint<'py>; 2], order: usize, interleaved: bool) -> PyResult<[Object<'py>; 2]> {
        let Loaded::Repack(repack) = &self.loaded else { return Err(other_kind()) };
        repack.run(&self.torch.enter(given[0].0.py())?, &given, order, interleaved)
    }

    fn shrink<'py>(&self, x: &Object<'py>, weights: &Object, lists: [Object; 4]) -> PyResult<Object<'py>> {
        let &Loaded::Shrink { ref product, shape } = &self.loaded else { return Err(other_kind()) };
        let (call, [pool, narrow, wide]) = (self.torch.enter(x.py())?, shape);
        let ((rows, input), weights) = (call.input(x, wide)?, call.expect("weights", weights, call.number(), &shape)?);
        let (segments, (output, address)) = (segments(&call, rows, pool, &lists)?, call.output(&[rows], narrow)?);
        let operands = lora_csgmv::Operands::shrink(input, weights, address, segments);
        // SAFETY: see above.
        call.launch(Workspace::None, |stream, _| unsafe { product.launch(stream, operands) }).map(|()| output)
    }

    fn expand(
        &self,
        output: &Object,
        x: &Object,
        weights: &Object,
        scalings: &Object,
        lists: [Object; 4],
    ) -> PyResult<()> {
        let &Loaded::Expand { ref product, shape, slices } = &self.loaded else { return Err(other_kind()) };
        let (call, [pool, wide, rank]) = (self.torch.enter(x.py())?, shape);
        let ((rows, input), output) = (call.input(x, slices * rank)?, call.read("output", output)?);
        output.has(call.number(), &[rows, wide])?;
        if rows > 0 && output.strides[1] != 1 {
            return Err(refusal(format!(
                "each row of output must be contiguous, and the strides are {:?}",
                output.strides
            )));
        }
        let weights = call.expect("weights", weights, call.number(), &shape)?;
        let (scalings, segments) =
            (call.expect("scalings", scalings, Number::F32, &[pool])?, segments(&call, rows, pool, &lists)?);
        let mut operands = lora_csgmv::Operands::expand(input, weights, output.address, scalings, segments);
        operands.output_stride = (rows > 1).then(|| size(output.strides[0])).transpose()?;
        // SAFETY: see above.
        call.launch(Workspace::None, |stream, _| unsafe { product.launch(stream, operands) })
    }

    /// Each side is its rows, its weight, its bias and its scales.
    fn mot<'py>(
        &self,
        x: &Object<'py>,
        sides: [(Object, Object, Option<Object>, Option<Object>); 2],
    ) -> PyResult<Object<'py>> {
        let Loaded::Mot { product, input, layer, scale_shape } = &self.loaded else { return Err(other_kind()) };
        let (call, [n, k]) = (self.torch.enter(x.py())?, [layer.n, layer.k].map(i64::from));
        let (rows, a) = call.input(x, k)?;
        let stored = match layer.weights {
            mot::Weights::Fp8 => Number::FP8,
            mot::Weights::Int8 => Number::I8,
            _ => call.number(),
        };
        let side = |at: usize, names: [&str; 4]| {
            let ((_, weight, bias, scales), list) = (&sides[at], call.read(names[0], &sides[at].0)?);
            let (count, weight) = (list.elements(), call.expect(names[1], weight, stored, &[n, k])?);
            let mut side = mot::Side::new(weight, list.expect(Number::I64, &[count])?, size(count)?);
            side.bias = bias.as_ref().map(|bias| call.expect(names[2], bias, call.number(), &[n])).transpose()?;
            side.scales =
                scales.as_ref().map(|own| call.expect(names[3], own, Number::F32, scale_shape)).transpose()?;
            PyResult::Ok(side)
        };
        let text = side(0, ["text_rows", "text_weight", "text_bias", "text_scales"])?;
        let vae = side(1, ["vae_rows", "vae_weight", "vae_bias", "vae_scales"])?;
        if i64::from(text.count) + i64::from(vae.count) != rows {
            return Err(refusal(format!("{} text rows and {} VAE rows are not x's {rows}", text.count, vae.count)));
        }
        let (tokens, (output, c)) = (size(rows)?, call.output(&[rows], n)?);
        let mut operands = mot::Operands::new(a, c, text, vae);
        operands.per_channel = scale_shape.iter().product::<i64>() > 1;
        if tokens > 0 {
            let workspace = input.as_ref().map_or(Workspace::None, |own| Workspace::Bytes(own.workspace_bytes(tokens)));
            // SAFETY: see above.
            call.launch(workspace, |stream, workspace| unsafe {
                if let Some(input) = input {
                    let [values, scales] = input.quantise(stream, tokens, a, workspace)?;
                    (operands.a, operands.a_scales) = (values, Some(scales));
                }
                product.launch(stream, operands)
            })?;
        }
        Ok(output)
    }
}
