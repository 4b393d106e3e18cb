//! What every operator needs of torch around its launch: the device, its stream, and memory.

use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use tiletune::native::{self, Stream, Together};

use crate::context::Context;
use crate::refusal;
use crate::tensor::{Number, Reader, Tensor};

/// As `Torch` in `_gpu.py`.
#[derive(FromPyObject)]
pub struct Functions {
    tensor: Py<PyType>,
    /// In the order of `Made`.
    dtypes: [Py<PyAny>; 4],
    exchange_device: Py<PyAny>,
    stream: Py<PyAny>,
    empty_strided: Py<PyAny>,
    allocate: Py<PyAny>,
    free: Py<PyAny>,
}

/// The type of a new tensor.
#[derive(Clone, Copy)]
pub enum Made {
    /// The layer's 16-bit type.
    Own,
    Fp8,
    Floats,
    Bytes,
}

pub fn size(count: i64) -> PyResult<u32> {
    u32::try_from(count).map_err(|_| refusal(format!("{count} is no size for one launch")))
}

/// Torch, on one device.
pub struct Torch {
    functions: Functions,
    reader: Reader,
    context: Context,
    together: Together,
    /// The layer's 16-bit type.
    number: Number,
}

impl Torch {
    /// The device's context is the current one.
    pub fn new(py: Python, functions: Functions, device: i32, number: Number) -> PyResult<Self> {
        let reader = Reader::new(functions.tensor.bind(py).clone(), device)?;
        Ok(Self { functions, reader, context: Context::current(), together: Together::default(), number })
    }

    /// Makes the device the current one for the length of a call.
    pub fn enter<'py>(&self, py: Python<'py>) -> PyResult<Call<'_, 'py>> {
        let before = self.functions.exchange_device.call1(py, (self.reader.device,))?.extract(py)?;
        self.context.enter();
        Ok(Call { torch: self, py, before })
    }
}

pub struct Call<'a, 'py> {
    torch: &'a Torch,
    py: Python<'py>,
    before: i32,
}

impl Drop for Call<'_, '_> {
    fn drop(&mut self) {
        if self.before != self.torch.reader.device {
            self.torch.functions.exchange_device.call1(self.py, (self.before,)).ok();
        }
    }
}

/// Where a launch's scratch memory comes from.
pub enum Workspace<'a, 'py> {
    None,
    Bytes(u64),
    /// From a function that gives a tensor of at least so many bytes.
    Borrowed(u64, &'a Bound<'py, PyAny>),
}

impl<'py> Call<'_, 'py> {
    pub fn read<'a>(&self, name: &'a str, object: &'a Bound<'a, PyAny>) -> PyResult<Tensor<'a>> {
        self.torch.reader.read(name, object)
    }

    /// The address of a contiguous tensor that is just so.
    pub fn expect(&self, name: &str, object: &Bound<PyAny>, number: Number, shape: &[i64]) -> PyResult<u64> {
        self.read(name, object)?.expect(number, shape)
    }

    pub fn number(&self) -> Number {
        self.torch.number
    }

    /// The rows and the address of a 16-bit input of so many columns.
    pub fn input(&self, x: &Bound<PyAny>, columns: i64) -> PyResult<(i64, u64)> {
        let x = self.read("x", x)?;
        Ok((x.rows(), x.expect(self.number(), &[x.rows(), columns])?))
    }

    /// The address and the strides of an FP8 input's scales.
    pub fn scales(&self, object: &Bound<PyAny>, shape: [i64; 2]) -> PyResult<(u64, [u32; 2])> {
        let own = self.read("x_scales", object)?;
        own.has(Number::F32, &shape)?;
        Ok((own.address, [size(own.strides[0])?, size(own.strides[1])?]))
    }

    /// A new contiguous tensor of the layer's 16-bit type, and its address.
    pub fn output(&self, outer: &[i64], columns: i64) -> PyResult<(Bound<'py, PyAny>, u64)> {
        self.make(Made::Own, outer, columns)
    }

    pub fn make(&self, made: Made, outer: &[i64], columns: i64) -> PyResult<(Bound<'py, PyAny>, u64)> {
        let (py, functions, shape) = (self.py, &self.torch.functions, [outer, &[columns]].concat());
        let strides = (1..shape.len() + 1).map(|axis| shape[axis..].iter().map(|&size| size.max(1)).product::<i64>());
        let arguments =
            (PyTuple::new(py, &shape)?, PyTuple::new(py, strides)?, functions.dtypes[made as usize].bind(py));
        let output = functions.empty_strided.bind(py).call1(arguments)?;
        let address = self.read("the output", &output)?.address;
        Ok((output, address))
    }

    /// Gives `launch` the stream and the workspace, which only several kernels have. Other threads run meanwhile, since a
    /// full queue makes it wait.
    pub fn launch(
        &self,
        workspace: Workspace,
        launch: impl FnOnce(Stream, u64) -> Result<(), native::Error> + Send,
    ) -> PyResult<()> {
        let (py, functions) = (self.py, &self.torch.functions);
        let stream: usize = functions.stream.call1(py, (self.torch.reader.device,))?.extract(py)?;
        let (together, is_one) = (&self.torch.together, matches!(workspace, Workspace::None));
        let enqueue = |address| match Stream::from_raw(stream as *mut ()) {
            stream if is_one => launch(stream, address),
            // SAFETY: as for `launch`, whose kernels belong to the same `Kernel` as this does.
            stream => unsafe { together.launch(stream, |stream| launch(stream, address)) },
        };
        let run = |address| py.detach(|| enqueue(address)).map_err(refusal);
        match workspace {
            Workspace::None => run(0),
            Workspace::Borrowed(bytes, borrow) => {
                let lent = borrow.call1((bytes,))?;
                run(self.read("the workspace", &lent)?.address)
            }
            Workspace::Bytes(bytes) => {
                let address = functions.allocate.call1(py, (bytes, stream))?.extract(py)?;
                let launched = run(address);
                functions.free.call1(py, (address,)).and(launched)
            }
        }
    }
}
