//! The host's side of `kernels/harness/reference.cu`: expected values, and the verdict on an output.

use std::collections::HashMap;
use std::iter::repeat;

use tiletune_launch::Activation;
use tiletune_launch::driver::Failure;
use tiletune_launch::tensor::{Contents, Spec};

use super::driver::{Arguments, Buffer, Device};
use super::launch::Kernels;
use super::memory::{Memory, Stored};
use crate::protocol::{Comparison, Launch, Reference, Value};
use crate::{Dtype, Matrix};

/// The relative error, in the Frobenius norm, that an output may have. Rounding to bfloat16 alone gives 0.0017.
const MOST_ERROR: f64 = 0.01;
/// How far one element may be off, in units of the output's root mean square, beyond 1% of its own size. This catches
/// a few wrong elements among millions, which the norm would not.
const MOST_ELEMENT_ERROR: f64 = 0.15;
/// The side of the tile that one block of `multiply` computes.
const TILE: u32 = 64;

pub struct References {
    expected: HashMap<String, Expected>,
    totals: Buffer,
}

struct Expected {
    values: Buffer,
    rows: u32,
    width: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Operand {
    /// Values, scales, zeros, bias and factors.
    addresses: [u64; 5],
    /// Of the values, scales and bias.
    dtypes: [u32; 3],
    nibbles: u32,
    /// Rows in a group, columns, and the rows and columns of a scale's block.
    sizes: [u32; 4],
    zero: f32,
    scales_by_column: u32,
    biases_apart: u32,
    floats: u32,
    zero_rows: u32,
    factor_rows: u32,
}

/// An activation's number, and its limit, alpha and beta.
#[derive(Clone, Copy)]
#[repr(C)]
struct Curve(u32, [f32; 3]);

fn curve(activation: Option<Activation>) -> Curve {
    match activation {
        Some(Activation::Silu) => Curve(1, [0.0; 3]),
        Some(Activation::Gelu) => Curve(2, [0.0; 3]),
        Some(Activation::GeluTanh) => Curve(3, [0.0; 3]),
        Some(Activation::ClampedSwiglu { limit, alpha, beta }) => Curve(4, [limit, alpha, beta]),
        Some(Activation::ReluSquared) => Curve(5, [0.0; 3]),
        _ => Curve(0, [0.0; 3]),
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Strip {
    first: u32,
    count: u32,
    group: u32,
    a_column: u32,
    k: u32,
    w_row: u32,
    out_column: u32,
    n: u32,
    factor: f32,
}

fn operand(memory: &Memory, matrix: &Matrix<String>) -> Result<Operand, Failure> {
    let names = [Some(&matrix.values), matrix.scales.as_ref(), matrix.zeros.as_ref(), matrix.bias.as_ref()];
    let [values, scales, zeros, bias] = names.map(|name| memory.address_or_null(name));
    let dtype =
        |name: Option<&String>| name.and_then(|name| memory.get(name).ok()).map_or(Dtype::F32, |t| t.spec.dtype);
    Ok(Operand {
        addresses: [values?, scales?, zeros?, bias?, memory.address_or_null(matrix.factors.as_ref())?],
        dtypes: [names[0], names[1], names[3]].map(|name| dtype(name) as u32),
        nibbles: matrix.nibbles.into(),
        sizes: [matrix.rows, matrix.columns, matrix.scale_block.0, matrix.scale_block.1],
        zero: matrix.zero,
        scales_by_column: matrix.scales_by_column.into(),
        biases_apart: matrix.biases_apart.into(),
        floats: matrix.floats.into(),
        zero_rows: matrix.zero_rows,
        factor_rows: matrix.factor_rows,
    })
}

/// Kernels may have changed its operands in place.
fn run_formula(device: &Device, memory: &Memory, kernels: &mut Kernels, launch: &Launch) -> Result<(), Failure> {
    for value in &launch.values {
        if let Value::Native(value) = value
            && let Some(name) = value.data()
            && let spec @ Spec { contents: Contents::Random(_) | Contents::Output, .. } = &memory.get(name)?.spec
        {
            memory.reset(device, name, spec.len)?;
        }
    }
    kernels.load(std::iter::once(launch))?;
    kernels.enqueue(device, memory, std::slice::from_ref(launch), 0..1)
}

impl References {
    pub fn new() -> Result<Self, Failure> {
        Ok(Self { expected: HashMap::new(), totals: Buffer::new(64)? })
    }

    pub fn clear(&mut self) {
        self.expected.clear();
    }

    pub fn compute(
        &mut self,
        device: &Device,
        memory: &Memory,
        kernels: &mut Kernels,
        reference: &Reference,
    ) -> Result<(), Failure> {
        let count = u64::from(reference.rows) * u64::from(reference.width);
        let values = Buffer::new(4 * count)?;
        let start_from = |stored: &Stored| {
            let from = Arguments::default().with(stored.address(0)).with(stored.spec.dtype as u32);
            device.launch_harness("widen", device.full_grid(), from.with(count).with(values.address()))
        };
        let output = memory.get(&reference.output)?;
        let accumulates = output.spec.contents != Contents::Output;
        if let Some(launch) = &reference.formula {
            run_formula(device, memory, kernels, launch)?;
            start_from(memory.get(&reference.input.values)?)?;
        } else if accumulates {
            memory.reset(device, &reference.output, count)?;
            start_from(output)?;
        } else {
            device.set_bytes(&values, 4 * count, 0xff)?;
        }

        let halves = 0..=u32::from(reference.gated);
        for (half, (index, weights)) in halves.flat_map(|half| repeat(half).zip(reference.weights.iter().enumerate())) {
            let (mut strips, mut pairs) = (Vec::new(), Vec::new());
            for piece in reference.pieces.iter().filter(|piece| piece.weights == index && piece.n > 0) {
                for rows in piece.rows.chunks(TILE as usize) {
                    strips.push(Strip {
                        first: pairs.len() as u32,
                        count: rows.len() as u32,
                        group: piece.group,
                        a_column: piece.input_column,
                        k: piece.k,
                        w_row: half * reference.width + piece.column,
                        out_column: piece.column,
                        n: piece.n,
                        factor: piece.factor,
                    });
                    pairs.extend(rows.iter().map(|&(input, output)| [input, output]));
                }
            }
            let Some(widest) = strips.iter().map(|strip| strip.n).max() else { continue };
            let grid = [strips.len() as u32, widest.div_ceil(TILE)];
            let (strips, pairs) = (device.upload(&strips)?, device.upload(&pairs)?);
            let arguments = Arguments::default()
                .with(operand(memory, &reference.input)?)
                .with(operand(memory, weights)?)
                .with(strips.address())
                .with(pairs.address())
                .with(memory.address_or_null(reference.row_factors.as_ref())?)
                .with(values.address())
                .with(reference.width)
                .with(u32::from(accumulates))
                .with(half)
                .with(curve(reference.activation.filter(|_| half == u32::from(reference.gated))));
            device.launch_harness("multiply", grid, arguments)?;
            device.synchronize()?;
        }
        self.expected.insert(reference.name.clone(), Expected { values, rows: reference.rows, width: reference.width });
        Ok(())
    }

    /// The relative error of an output, or what is wrong with it.
    pub fn compare(
        &self,
        device: &Device,
        memory: &Memory,
        check: &Comparison,
    ) -> Result<Result<f64, String>, Failure> {
        let expected = self.expected.get(&check.reference);
        let expected = expected.ok_or_else(|| Failure::new(format!("no reference is named {}", check.reference)))?;
        let output = memory.get(&check.output)?;
        let arguments = Arguments::default()
            .with(output.address(0))
            .with(output.spec.dtype as u32)
            .with(memory.address_or_null(check.places.as_ref())?)
            .with(expected.values.address())
            .with(expected.rows)
            .with(expected.width)
            .with(memory.address_or_null(check.scales.as_ref())?)
            .with(self.totals.address());
        let across = expected.width.div_ceil(1024);
        device.set_bytes(&self.totals, self.totals.bytes(), 0)?;
        device.launch_harness(
            "compare",
            [across, expected.rows.min(device.full_grid()[0].div_ceil(across))],
            arguments,
        )?;
        Ok(verdict(device.download(&self.totals)?.map(f64::from)))
    }
}

fn verdict([squared_error, squared_expected, compared, not_finite, worst]: [f64; 5]) -> Result<f64, String> {
    let error = if squared_error == 0.0 { 0.0 } else { (squared_error / squared_expected).sqrt() };
    if not_finite > 0.0 {
        Err("some of the output was left unwritten or is not finite".into())
    } else if error.is_nan() || error > MOST_ERROR {
        Err(format!("the output differs from the reference by more than {}%", 100.0 * MOST_ERROR))
    } else if worst > MOST_ELEMENT_ERROR * (squared_expected / compared).sqrt() {
        Err("single elements of the output are far from the reference".into())
    } else {
        Ok(error)
    }
}
