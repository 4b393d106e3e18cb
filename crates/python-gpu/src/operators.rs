//! Each operator: check its tensors against the layer that was prepared, make the output, and launch.
//!
//! Every launch here is sound for the same reason: its tensors have been held to the sizes that the kernel was built
//! for, and `Call` has made their device current. What a list of rows or segments holds is the caller's to vouch for.

use pyo3::prelude::*;
use tiletune::native::{fused_moe, lora_csgmv, mot, w8a8};

use crate::call::{Call, Functions, Torch, Workspace};
use crate::prepare::{self, BLOCK, Loaded, Request};
use crate::refusal;
use crate::tensor::Number;

type Object<'py> = Bound<'py, PyAny>;

/// One layer's kernels on one device.
#[pyclass(frozen)]
pub struct Kernel {
    loaded: Loaded,
    /// The layer's 16-bit type.
    number: Number,
    torch: Torch,
}

fn size(count: i64) -> PyResult<u32> {
    u32::try_from(count).map_err(|_| refusal(format!("{count} is no size for one launch")))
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

impl Kernel {
    /// The rows and the address of an input of so many columns.
    fn input(&self, call: &Call, x: &Object, columns: i64) -> PyResult<(i64, u64)> {
        let x = call.read("x", x)?;
        Ok((x.rows(), x.expect(self.number, &[x.rows(), columns])?))
    }
}

#[pymethods]
impl Kernel {
    /// Compiles and loads a kernel in the current context, which is that of `device`.
    #[new]
    fn new(py: Python, request: &str, device: i32, functions: Functions) -> PyResult<Self> {
        let request: Request = serde_json::from_str(request).map_err(refusal)?;
        let (number, torch) =
            (if request.fp16 { Number::F16 } else { Number::BF16 }, Torch::new(py, functions, device)?);
        let loaded = py.detach(|| prepare::load(request).map_err(|why| why.to_string())).map_err(refusal)?;
        Ok(Self { loaded, number, torch })
    }

    fn linear<'py>(
        &self,
        x: &Object<'py>,
        weight: &Object,
        scales: &Object,
        x_scales: Option<&Object>,
    ) -> PyResult<Object<'py>> {
        let &Loaded::Linear { ref product, ref input, n } = &self.loaded else { return Err(other_kind()) };
        let (call, k) = (self.torch.enter(x.py())?, i64::from(input.columns));
        let (x, number) = (call.read("x", x)?, if x_scales.is_some() { Number::FP8 } else { self.number });
        let Some((_, outer)) = x.shape.split_last().filter(|(columns, _)| **columns == k) else {
            return Err(x.unlike(number, format!("[..., {k}]")));
        };
        let (rows, address, blocks) = (outer.iter().product(), x.expect(number, x.shape)?, input.scales.into());
        let b = [
            call.expect("weight", weight, Number::FP8, &[n.into(), k])?,
            call.expect("scales", scales, Number::F32, &[n.div_ceil(BLOCK).into(), blocks])?,
        ];
        let given = x_scales.map(|own| {
            let own = call.read("x_scales", own)?;
            own.has(Number::F32, &[rows, blocks])?;
            PyResult::Ok((own.address, [size(own.strides[0])?, size(own.strides[1])?]))
        });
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
                operands.a_scale_strides = strides;
                product.launch(stream, operands)
            })?;
        }
        Ok(output)
    }

    /// `routing` is the ids and their weights. `stored` is gate and up, down, and the scales of both.
    fn experts<'py>(
        &self,
        x: &Object<'py>,
        routing: (Object, Object),
        stored: (Object, Object, Option<Object>, Option<Object>),
        first_and_factor: (i64, f32),
        in_place: bool,
        borrow: Option<&Object>,
    ) -> PyResult<Object<'py>> {
        let Loaded::Experts { prepared, layer, scale_shapes } = &self.loaded else { return Err(other_kind()) };
        let [count, top_k, hidden, width] = [layer.experts, layer.top_k, layer.hidden, layer.width].map(i64::from);
        let call = self.torch.enter(x.py())?;
        let (rows, input) = self.input(&call, x, hidden)?;
        let chosen = fused_moe::Routing::Chosen {
            ids: call.expect("ids", &routing.0, Number::I32, &[rows, top_k])?,
            weights: call.expect("weights", &routing.1, Number::F32, &[rows, top_k])?,
        };
        let number = if scale_shapes.is_some() { Number::FP8 } else { self.number };
        let mut experts = fused_moe::Experts::new(
            call.expect("gate_up", &stored.0, number, &[count, 2 * width, hidden])?,
            call.expect("down", &stored.1, number, &[count, hidden, width])?,
        );
        experts.first = size(first_and_factor.0)?;
        if let (Some([up_shape, down_shape]), Some(up), Some(down)) = (scale_shapes, &stored.2, &stored.3) {
            let up = call.expect("gate_up_scales", up, Number::F32, up_shape)?;
            experts.scales = Some([up, call.expect("down_scales", down, Number::F32, down_shape)?]);
        }
        let (output, address) = if in_place { (x.clone(), input) } else { call.output(&[rows], hidden)? };
        if rows > 0 {
            let (tokens, bytes) = (size(rows)?, prepared.workspace_bytes(size(rows)?));
            let workspace = borrow.map_or(Workspace::Bytes(bytes), |borrow| Workspace::Borrowed(bytes, borrow));
            call.launch(workspace, |stream, workspace| {
                let mut operands = fused_moe::Operands::new(tokens, input, chosen, experts, address, workspace);
                operands.factor = first_and_factor.1;
                // SAFETY: see above.
                unsafe { prepared.launch(stream, operands) }
            })?;
        }
        Ok(output)
    }

    fn shrink<'py>(&self, x: &Object<'py>, weights: &Object, lists: [Object; 4]) -> PyResult<Object<'py>> {
        let &Loaded::Shrink { ref product, shape } = &self.loaded else { return Err(other_kind()) };
        let (call, [pool, narrow, wide]) = (self.torch.enter(x.py())?, shape);
        let ((rows, input), weights) =
            (self.input(&call, x, wide)?, call.expect("weights", weights, self.number, &shape)?);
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
        let ((rows, input), output) = (self.input(&call, x, slices * rank)?, call.read("output", output)?);
        output.has(self.number, &[rows, wide])?;
        if rows > 0 && output.strides[1] != 1 {
            return Err(refusal(format!(
                "each row of output must be contiguous, and the strides are {:?}",
                output.strides
            )));
        }
        let weights = call.expect("weights", weights, self.number, &shape)?;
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
        let (rows, a) = self.input(&call, x, k)?;
        let stored = match layer.weights {
            mot::Weights::Fp8 => Number::FP8,
            mot::Weights::Int8 => Number::I8,
            _ => self.number,
        };
        let side = |at: usize, names: [&str; 4]| {
            let ((_, weight, bias, scales), list) = (&sides[at], call.read(names[0], &sides[at].0)?);
            let (count, weight) = (list.elements(), call.expect(names[1], weight, stored, &[n, k])?);
            let mut side = mot::Side::new(weight, list.expect(Number::I64, &[count])?, size(count)?);
            side.bias = bias.as_ref().map(|bias| call.expect(names[2], bias, self.number, &[n])).transpose()?;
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
