//! The kernels whose output is the next product's input in FP8. They are sound for the reason that `operators.rs` gives.

use pyo3::prelude::*;
use tiletune::native::{Norm, NormOperands, w8a8};

use crate::call::{Call, Made, Workspace, size};
use crate::tensor::Number;

type Object<'py> = Bound<'py, PyAny>;

fn blocks(columns: i64) -> i64 {
    (columns + 127) / 128
}

/// New FP8 rows and their scales, `[blocks, rows]`, with the addresses of both.
fn quantised<'py>(call: &Call<'_, 'py>, rows: i64, columns: i64) -> PyResult<([Object<'py>; 2], [u64; 2])> {
    let (values, scales) =
        (call.make(Made::Fp8, &[rows], columns)?, call.make(Made::Floats, &[blocks(columns)], rows)?);
    Ok(([values.0, scales.0], [values.1, scales.1]))
}

/// Gives the normed rows, the sums, which are empty with no residual, and the normed rows quantised.
pub fn norm<'py>(
    call: &Call<'_, 'py>,
    (kernel, columns): (&Norm, i64),
    x: &Object,
    residual: Option<&Object>,
    weight: &Object,
    epsilon: f32,
) -> PyResult<[Object<'py>; 4]> {
    let ((rows, x), weight) = (call.input(x, columns)?, call.expect("weight", weight, call.number(), &[columns])?);
    let residual = residual.map(|own| call.expect("residual", own, call.number(), &[rows, columns])).transpose()?;
    let (normed, sum) = (call.output(&[rows], columns)?, call.output(&[residual.map_or(0, |_| rows)], columns)?);
    let (([values, scales], quantised), residual) = (quantised(call, rows, columns)?, residual.map(|own| [own, sum.1]));
    let operands = NormOperands { rows: size(rows)?, x, residual, weight, epsilon, normed: normed.1, quantised };
    // SAFETY: see above.
    call.launch(Workspace::None, |stream, _| unsafe { kernel.launch(stream, operands) })?;
    Ok([normed.0, sum.0, values, scales])
}

/// `given` is the FP8 input and the weight, each followed by its scales. The weight is a server's, and so settled.
pub fn gated<'py>(
    call: &Call<'_, 'py>,
    (kernel, [n, k]): (&w8a8::Gated, [i64; 2]),
    given: &[Object; 4],
) -> PyResult<[Object<'py>; 2]> {
    let x = call.read("x", &given[0])?;
    let (rows, a) = (x.rows(), x.expect(Number::FP8, &[x.rows(), k])?);
    let (a_scales, strides) = call.scales(&given[1], [rows, blocks(k)])?;
    let b = [
        call.expect("weight", &given[2], Number::FP8, &[n, k])?,
        call.expect("scales", &given[3], Number::F32, &[blocks(n), blocks(k)])?,
    ];
    let (tokens, (outputs, [c, c_scales])) = (size(rows)?, quantised(call, rows, n / 2)?);
    let mut operands = w8a8::Operands::new(tokens, [a, a_scales], b, c);
    (operands.a_scale_strides, operands.is_settled) = (strides, true);
    let scratch =
        if rows > 0 && kernel.needs_scratch(tokens) { Workspace::Bytes((rows * n) as u64) } else { Workspace::None };
    // SAFETY: see above.
    call.launch(scratch, |stream, scratch| unsafe { kernel.launch(stream, operands, c_scales, scratch) })?;
    Ok(outputs)
}
