//! `unpad_cuda`, on PyTorch's tensors.

mod cells;
mod operators;
mod scratch;

use std::cell::RefCell;
use std::sync::Arc;

use pyo3::exceptions::{PyBufferError, PyRuntimeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use unpad::{Error, ErrorKind};
use unpad_cuda::{DType, Paths, Tensor};

use crate::convert::Raise;
use crate::dlpack::{DataType, Description};
use crate::tensor::{allocator, describe, plain_copy};

type Object<'py> = Bound<'py, PyAny>;
/// The tensors that a call has made.
type Results = PyResult<Vec<Option<Py<PyAny>>>>;

/// Each type, with DLPack's code for its kind.
const DTYPES: [(DType, u8); 15] = {
    use DType::*;
    [
        (F32, 2),
        (F16, 2),
        (BF16, 4),
        (F64, 2),
        (Bool, 6),
        (I8, 0),
        (I16, 0),
        (I32, 0),
        (I64, 0),
        (U8, 1),
        (U16, 1),
        (U32, 1),
        (U64, 1),
        (Complex64, 5),
        (Complex128, 5),
    ]
};

/// The place of `dtype` in [`DTYPES`].
fn index_of(dtype: DType) -> usize {
    DTYPES.iter().position(|&(own, _)| own == dtype).expect("all are listed")
}

fn data_type_of((dtype, code): (DType, u8)) -> DataType {
    DataType { code, bits: 8 * dtype.size() as u8, lanes: 1 }
}

thread_local! {
    /// What PyTorch's allocator raised in this thread's call, which callers catch by its type.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// One stream of one device.
///
/// A tensor that it cannot read raises `BufferError`, and one that is strided is copied.
#[pyclass(frozen, module = "unpad._native")]
pub struct Gpu {
    gpu: unpad_cuda::Gpu,
    /// DLPack's kind and number.
    device: [i32; 2],
}

/// The tensor over the memory of `object`, if that is a plain row-major array, and its device.
fn in_place(object: &Object) -> PyResult<Option<(Tensor, [i32; 2])>> {
    let Some(Description { data, device, rank, data_type, shape, strides, byte_offset }) = describe(object)? else {
        return Ok(None);
    };
    let Some((dtype, _)) = DTYPES.into_iter().find(|&entry| data_type_of(entry) == data_type) else {
        return Err(PyBufferError::new_err("a tensor's dtype is not served on CUDA"));
    };
    // SAFETY: there is one of each for each axis, and Python has not run since. PyTorch's are never negative.
    let axis = |axis: usize| unsafe { [shape.add(axis).read() as usize, strides.add(axis).read() as usize] };
    let shape = Vec::from_iter((0..rank as usize).map(|index| axis(index)[0]));
    let dense = |len: usize, [size, stride]: [usize; 2]| (size == 1 || stride == len).then(|| len.saturating_mul(size));
    let is_dense = (0..shape.len()).rev().map(axis).try_fold(1, dense).is_some();
    let address = data.addr() as u64 + byte_offset;
    let is_readable = is_dense && !data.is_null() && address.is_multiple_of(dtype.size() as u64);
    let is_complex = matches!(dtype, DType::Complex64 | DType::Complex128);
    if !(is_readable || shape.contains(&0)) || (is_complex && object.call_method0("is_conj")?.is_truthy()?) {
        return Ok(None);
    }
    // SAFETY: the object keeps this array. `Gpu::wrap` checks the kind of device, and calls use PyTorch's current stream.
    let tensor = unsafe { Tensor::from_raw(device[1] as usize, address, dtype, shape, object.clone().unbind()) };
    Ok(Some((tensor.raise()?, device)))
}

impl Gpu {
    fn wrap(&self, object: &Object) -> PyResult<Tensor> {
        let py = object.py();
        let found = match in_place(object)? {
            None => in_place(&plain_copy(object)?.call_method0(intern!(py, "contiguous"))?)?,
            found => found,
        };
        let (tensor, device) = found.ok_or_else(|| PyBufferError::new_err("a tensor's memory cannot be read"))?;
        if device != self.device {
            let (theirs, ours) = (object.getattr(intern!(py, "device"))?, self.device[1]);
            return Err(PyRuntimeError::new_err(format!("a tensor is on {theirs}, but the call runs on cuda:{ours}.")));
        }
        Ok(tensor)
    }

    fn wrap_all(&self, objects: &[Object]) -> PyResult<Vec<Tensor>> {
        objects.iter().map(|object| self.wrap(object)).collect()
    }

    fn wrap_optional(&self, object: &Option<Object>) -> PyResult<Option<Tensor>> {
        object.as_ref().map(|object| self.wrap(object)).transpose()
    }

    /// Runs `work` without the GIL, and returns the owners of its results.
    fn call<R: IntoIterator<Item = Option<Tensor>> + Send>(
        &self,
        py: Python,
        work: impl FnOnce(&unpad_cuda::Gpu) -> unpad::Result<R> + Send,
    ) -> Results {
        let results = py.detach(|| work(&self.gpu)).raise().map_err(|error| RAISED.take().unwrap_or(error))?;
        let owner = |tensor: Option<Tensor>| Some(tensor?.owner().downcast_ref::<Py<PyAny>>()?.clone_ref(py));
        Ok(results.into_iter().map(owner).collect())
    }
}

#[pymethods]
impl Gpu {
    /// `empty(dtype)` gives a tensor on the device, of the dtype of that name. `stream` is one of that device's.
    #[new]
    fn new(py: Python, empty: Object, stream: usize) -> PyResult<Self> {
        let maker = |(dtype, _): (DType, u8)| Ok(empty.call1((dtype.to_string(),))?.getattr("new_empty")?.unbind());
        let makers = DTYPES.into_iter().map(maker).collect::<PyResult<Vec<_>>>()?;
        let make = move |py: Python, shape: &[usize], dtype: DType| {
            let made = in_place(&makers[index_of(dtype)].bind(py).call1((PyTuple::new(py, shape)?,))?)?;
            made.ok_or_else(|| PyBufferError::new_err("PyTorch's new tensors have no memory"))
        };
        let (_, device) = make(py, &[0], DType::U8)?;
        let as_object = Arc::new(move |shape: &[usize], dtype: DType| {
            Python::attach(|py| make(py, shape, dtype)).map(|(tensor, _)| tensor).map_err(|error| {
                RAISED.set(Some(error));
                Error::new(ErrorKind::OutOfMemory, "PyTorch cannot allocate a tensor.")
            })
        });
        let (direct, second_try) = (allocator(py)?, as_object.clone());
        // A failure is tried again through Python, which raises it with its own type.
        let scratch = move |shape: &[usize], dtype: DType| {
            let made = direct.and_then(|allocate| scratch::new(allocate, device, shape, dtype));
            made.unwrap_or_else(|| second_try(shape, dtype))
        };
        let gpu = unpad_cuda::Gpu::new(device[1] as usize).raise()?;
        // SAFETY: the stream is PyTorch's current one at each call, and its allocator reuses memory in that order.
        let gpu = unsafe {
            let gpu = gpu.with_stream(stream).with_scratch_allocator(scratch);
            gpu.with_allocator(move |shape, dtype| as_object(shape, dtype))
        };
        Ok(Self { gpu, device })
    }

    /// The fields of `Paths`.
    fn paths(&self) -> [u64; 4] {
        let Paths { block, team, steps, refused, .. } = self.gpu.paths();
        [block, team, steps, refused]
    }
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Gpu>()?;
    module.add_function(wrap_pyfunction!(operators::cuda_rearrange, module)?)?;
    module.add_function(wrap_pyfunction!(operators::cuda_reverse_sequence, module)?)?;
    module.add_function(wrap_pyfunction!(operators::cuda_embedding, module)?)?;
    module.add_function(wrap_pyfunction!(cells::cuda_layers, module)?)?;
    module.add_function(wrap_pyfunction!(cells::layer_programs, module)?)?;
    module.add_function(wrap_pyfunction!(cells::cuda_sequence_rnn, module)?)?;
    module.add_function(wrap_pyfunction!(cells::cuda_forward, module)?)?;
    module.add_function(wrap_pyfunction!(cells::cuda_backward, module)?)
}
