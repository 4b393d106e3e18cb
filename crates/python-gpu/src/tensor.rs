//! Torch's tensors, read in place through DLPack's table of C functions. Their Python attributes cost ten times as much.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::{fmt, slice};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use crate::refusal;

const CAPSULE: &CStr = c"dlpack_exchange_api";
const MAJOR_VERSION: u32 = 1;
const CUDA: i32 = 2;

/// `DLDataType`.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Number {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl Number {
    pub const I8: Self = Self::new(0, 8);
    pub const U8: Self = Self::new(1, 8);
    pub const I32: Self = Self::new(0, 32);
    pub const I64: Self = Self::new(0, 64);
    pub const F16: Self = Self::new(2, 16);
    pub const F32: Self = Self::new(2, 32);
    pub const BF16: Self = Self::new(4, 16);
    pub const FP8: Self = Self::new(10, 8);

    const fn new(code: u8, bits: u8) -> Self {
        Self { code, bits, lanes: 1 }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            0 => write!(f, "torch.int{}", self.bits),
            1 => write!(f, "torch.uint{}", self.bits),
            2 => write!(f, "torch.float{}", self.bits),
            4 => f.write_str("torch.bfloat16"),
            _ => f.write_str("torch.float8_e4m3fn"),
        }
    }
}

/// `DLTensor`.
#[repr(C)]
struct Raw {
    data: *mut c_void,
    device_kind: i32,
    device: i32,
    axes: i32,
    number: Number,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Read = unsafe extern "C" fn(*mut ffi::PyObject, *mut Raw) -> c_int;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct Table {
    version: [u32; 2],
    others: [*const c_void; 4],
    read: Option<Read>,
}

/// Reads the tensors of one device, which is numbered as `Tensor.get_device` does it.
pub struct Reader {
    class: Py<PyType>,
    read: Read,
    pub device: i32,
}

pub struct Tensor<'a> {
    name: &'a str,
    object: &'a Bound<'a, PyAny>,
    pub address: u64,
    pub number: Number,
    pub shape: &'a [i64],
    pub strides: &'a [i64],
}

impl Reader {
    pub fn new(class: Bound<PyType>, device: i32) -> PyResult<Self> {
        let too_old = || refusal("the GPU operators need torch 2.11 or later");
        let capsule = class.getattr("__dlpack_c_exchange_api__").map_err(|_| too_old())?;
        let table = capsule.cast::<PyCapsule>().map_err(|_| too_old())?.pointer_checked(Some(CAPSULE))?;
        // SAFETY: a capsule of this name holds a static table, whose version comes first and tells its layout.
        let read = unsafe {
            let is_known = table.cast::<u32>().read() == MAJOR_VERSION;
            is_known.then(|| table.cast::<Table>().as_ref().read).flatten()
        };
        let read = read.ok_or_else(|| refusal("this torch has a version of DLPack that tiletune does not know"))?;
        Ok(Self { class: class.unbind(), read, device })
    }

    /// Its sizes are torch's own, and hold until Python code next runs on the tensor.
    pub fn read<'a>(&self, name: &'a str, object: &'a Bound<'a, PyAny>) -> PyResult<Tensor<'a>> {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: the thread is attached, the object is a tensor, and a status of 0 means that all of it was written.
        let raw = unsafe {
            if ffi::PyObject_TypeCheck(object.as_ptr(), self.class.as_ptr().cast()) == 0 {
                return Err(refusal(format!("{name} must be a tensor")));
            }
            if (self.read)(object.as_ptr(), raw.as_mut_ptr()) != 0 {
                return Err(refusal(format!("{name} cannot be read: {}", PyErr::fetch(object.py()))));
            }
            raw.assume_init()
        };
        if self.device != if raw.device_kind == CUDA { raw.device } else { -1 } {
            return Err(refusal(format!("{name} is on {}, and x on cuda:{}", object.getattr("device")?, self.device)));
        }
        let [shape, strides] = [raw.shape, raw.strides].map(|list| match raw.axes {
            0 => &[][..],
            // SAFETY: the tensor owns both lists, which have a value for each axis.
            axes => unsafe { slice::from_raw_parts(list, axes as usize) },
        });
        Ok(Tensor { name, object, address: raw.data as u64 + raw.byte_offset, number: raw.number, shape, strides })
    }
}

impl Tensor<'_> {
    pub fn elements(&self) -> i64 {
        self.shape.iter().product()
    }

    /// Its size along the first axis.
    pub fn rows(&self) -> i64 {
        self.shape.first().copied().unwrap_or(0)
    }

    pub fn unlike(&self, number: Number, shape: impl fmt::Display) -> PyErr {
        let own = self.object.getattr("dtype").map(|dtype| dtype.to_string()).unwrap_or_default();
        refusal(format!("{} must be {number} of {shape}, and is {own} of {:?}", self.name, self.shape))
    }

    pub fn has(&self, number: Number, shape: &[i64]) -> PyResult<()> {
        if self.number == number && self.shape == shape {
            Ok(())
        } else {
            Err(self.unlike(number, format!("{shape:?}")))
        }
    }

    /// The address of a contiguous tensor of so many bytes, of any type.
    pub fn holds(&self, bytes: i64) -> PyResult<u64> {
        match self.elements() * i64::from(self.number.bits) * i64::from(self.number.lanes) / 8 {
            own if own == bytes => self.expect(self.number, self.shape),
            own => Err(refusal(format!("{} must have {bytes} bytes, and have {own}", self.name))),
        }
    }

    /// The address of a contiguous tensor that is just so.
    pub fn expect(&self, number: Number, shape: &[i64]) -> PyResult<u64> {
        self.has(number, shape)?;
        let mut axes = shape.iter().zip(self.strides).rev().filter(|(size, _)| **size != 1);
        let is_contiguous = axes.try_fold(1, |step, (size, stride)| (*stride == step).then_some(step * size)).is_some();
        match is_contiguous || self.elements() == 0 {
            true => Ok(self.address),
            false => Err(refusal(format!("{} must be contiguous, and has the strides {:?}", self.name, self.strides))),
        }
    }
}
