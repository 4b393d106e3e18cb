//! TMA tensor maps, for Triton's kernels and ours. Making one neither allocates nor waits.

use std::sync::OnceLock;

use super::calls::{Failure, Status, check, newer_call};
use super::module::Slot;
use crate::cache::DescriptorLayout;
use crate::value::Value;

const MOST_AXES: usize = 5;
const L2_PROMOTION_128_BYTES: u32 = 2;
const L2_PROMOTION_256_BYTES: u32 = 3;
const SWIZZLE_128_BYTES: u32 = 3;

type EncodeTiled = unsafe extern "C" fn(
    *mut Slot,
    u32,
    u32,
    u64,
    *const u64,
    *const u64,
    *const u32,
    *const u32,
    u32,
    u32,
    u32,
    u32,
) -> Status;

/// In the driver's numbers.
struct Format {
    element_type: u32,
    element_bytes: u32,
    swizzle: u32,
    promotion: u32,
}

/// The slot that passes a value to a native kernel.
pub fn native_argument(value: Value<u64>) -> Result<Slot, Failure> {
    let mut slot = Slot::ZERO;
    fill(&mut slot, value).map(|()| slot)
}

/// The same for each of a launch's values, in slots that are zero. Moving a slot that was just written would take most
/// of the launch's time.
pub fn fill_slots(slots: &mut [Slot], values: &[Value<u64>]) -> Result<(), Failure> {
    slots.iter_mut().zip(values).try_for_each(|(slot, &value)| fill(slot, value))
}

fn fill(slot: &mut Slot, value: Value<u64>) -> Result<(), Failure> {
    let number = match value {
        Value::Int(number) => number.into(),
        Value::Pointer(address) => address,
        Value::Map { element_bytes: 0 | 3.., .. } => {
            return Err(Failure::refusal("a tensor map's elements have one byte or two".into()));
        }
        Value::Map { data, element_bytes, shape, box_rows } => {
            // A copy does not care what its bytes mean: 0 is uint8, and 1 is uint16.
            let format = Format {
                element_type: element_bytes - 1,
                element_bytes,
                swizzle: SWIZZLE_128_BYTES,
                promotion: L2_PROMOTION_256_BYTES,
            };
            return encode(data, &shape, &[1, box_rows, 128 / element_bytes], format).map(|map| *slot = map);
        }
    };
    slot.0[..8].copy_from_slice(&number.to_le_bytes());
    Ok(())
}

pub fn triton_map(address: u64, shape: &[u32], layout: &DescriptorLayout) -> Result<Slot, Failure> {
    // Triton uses the device's numbers for types, three of which are not the driver's.
    let element_type = match layout.elem_type {
        8 => 10,
        9 => 8,
        10 => 9,
        same => same,
    };
    let format = Format {
        element_type,
        element_bytes: layout.elem_size,
        swizzle: layout.swizzle,
        promotion: L2_PROMOTION_128_BYTES,
    };
    encode(address, shape, &layout.block_size, format)
}

/// A map over contiguous, row-major data.
fn encode(address: u64, shape: &[u32], block: &[u32], format: Format) -> Result<Slot, Failure> {
    static ENCODE: OnceLock<Option<EncodeTiled>> = OnceLock::new();
    // SAFETY: the type is that of cuda.h.
    let encode = ENCODE.get_or_init(|| unsafe { newer_call(c"cuTensorMapEncodeTiled") }.ok());
    let encode = encode.ok_or_else(|| Failure::new("the driver has no cuTensorMapEncodeTiled"))?;
    if block.len() != shape.len() || shape.len() > MOST_AXES {
        return Err(Failure::new("a tensor map's box and tensor differ in rank"));
    }
    // The driver counts axes from the innermost, and takes no stride for that one.
    let (mut extents, mut stride_bytes, mut sides) = ([0; MOST_AXES], [0; MOST_AXES], [0; MOST_AXES]);
    let mut bytes = u64::from(format.element_bytes);
    for (axis, (&extent, &side)) in shape.iter().zip(block).rev().enumerate() {
        bytes = bytes.saturating_mul(extent.into());
        (extents[axis], stride_bytes[axis], sides[axis]) = (extent.into(), bytes, side);
    }
    let (mut map, steps, rank) = (Slot::ZERO, [1; MOST_AXES], shape.len() as u32);
    let Format { element_type, swizzle, promotion, .. } = format;
    let (extents, stride_bytes, sides, steps) =
        (extents.as_ptr(), stride_bytes.as_ptr(), sides.as_ptr(), steps.as_ptr());
    // SAFETY: each list has an entry for each axis, and the slot has a tensor map's size and alignment.
    let code = unsafe {
        encode(&mut map, element_type, rank, address, extents, stride_bytes, sides, steps, 0, swizzle, promotion, 0)
    };
    check("cuTensorMapEncodeTiled", code).map(|()| map)
}
