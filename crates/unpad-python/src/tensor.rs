//! PyTorch's float tensors on the CPU, read and made with no Python code in between.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyType};
use pyo3::{ffi, intern};
use unpad::half::{bf16, f16};
use unpad::ndarray::{Array, ArrayViewD, ArrayViewMutD, CowArray, Dimension, IxDyn, ShapeBuilder};
use unpad::{Element, Precision, Real};
use unpad_kernels::Buffer;
use unpad_model::memory::{filled, mapped};

use crate::convert::Raise;
use crate::dlpack::{self, DataType, Description, Exchange, Managed};

/// From this size on, a result reuses the pages of an earlier one: fresh pages cost as much as filling them.
const RECYCLED_BYTES: usize = 1 << 18;

struct PyTorch {
    allocate: Option<dlpack::Allocate>,
    import: unsafe extern "C" fn(*mut Managed, *mut *mut ffi::PyObject) -> c_int,
    describe: unsafe extern "C" fn(*mut ffi::PyObject, *mut Description) -> c_int,
    /// The classes whose memory holds their values.
    plain_types: Vec<Py<PyType>>,
    /// Gives a plain, aligned copy of any other object, or raises `BufferError`.
    plain_copy: Py<PyAny>,
}

static PYTORCH: PyOnceLock<PyTorch> = PyOnceLock::new();

/// Lets tensors be used, if `exchange` is a table of functions that we know. Returns whether it is.
#[pyfunction]
pub fn connect_pytorch(exchange: &Bound<PyAny>, plain_types: Vec<Py<PyType>>, plain_copy: Py<PyAny>) -> bool {
    let capsule = exchange.cast::<PyCapsule>().ok();
    let Some(table) = capsule.and_then(|capsule| capsule.pointer_checked(Some(dlpack::CAPSULE_NAME)).ok()) else {
        return false;
    };
    // SAFETY: in every version, a capsule of this name points to a static table that begins with its version.
    if unsafe { table.cast::<u32>().read() } != dlpack::VERSION[0] {
        return false;
    }
    // SAFETY: that version's table begins as `Exchange` does.
    let table = unsafe { table.cast::<Exchange>().as_ref() };
    let (Some(import), Some(describe)) = (table.import, table.describe) else { return false };
    PYTORCH.get_or_init(exchange.py(), || PyTorch {
        allocate: table.allocate,
        import,
        describe,
        plain_types,
        plain_copy,
    });
    true
}

fn pytorch(py: Python) -> PyResult<&'static PyTorch> {
    PYTORCH.get(py).ok_or_else(|| PyBufferError::new_err("PyTorch does not show its tensors"))
}

/// PyTorch's allocator, on any device.
pub fn allocator(py: Python) -> PyResult<Option<dlpack::Allocate>> {
    Ok(pytorch(py)?.allocate)
}

/// A tensor's element type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Float {
    F16,
    Bf16,
    F32,
    F64,
}

impl Float {
    fn data_type(self) -> DataType {
        let (code, bits) = match self {
            Self::F16 => (2, 16),
            Self::Bf16 => (4, 16),
            Self::F32 => (2, 32),
            Self::F64 => (2, 64),
        };
        DataType { code, bits, lanes: 1 }
    }

    /// The narrowest type that holds the values of both.
    pub fn promoted(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::F64, _) | (_, Self::F64) => Self::F64,
            _ => Self::F32,
        }
    }
}

/// A type in which the engine reads weights.
pub trait Weight: Element {
    /// The elements of `tensor`: its own, if they have this type.
    fn of<'a>(tensor: &'a Tensor) -> PyResult<CowArray<'a, Self, IxDyn>>;
}

macro_rules! weights {
    (converted: $($real:ty),*; exact: $($half:ty = $float:ident),*) => {
        $(impl Weight for $real {
            fn of<'a>(tensor: &'a Tensor) -> PyResult<CowArray<'a, Self, IxDyn>> {
                tensor.values()
            }
        })*
        $(impl Weight for $half {
            fn of<'a>(tensor: &'a Tensor) -> PyResult<CowArray<'a, Self, IxDyn>> {
                if tensor.float != Float::$float {
                    return Err(PyBufferError::new_err("the weights differ in dtype"));
                }
                // SAFETY: the type was just checked.
                Ok(unsafe { tensor.view() }.into())
            }
        })*
    };
}
weights!(converted: f32, f64; exact: f16 = F16, bf16 = Bf16);

/// Evaluates `$body` with `$T` as f64 if `$is_f64`, else as f32, and `$W` as the type in which to read `$weights`.
macro_rules! by_weights {
    ($is_f64:expr, $weights:expr, $T:ident, $W:ident => $body:expr) => {
        match $weights.iter().map(|weight| weight.float).reduce(Float::promoted) {
            _ if $is_f64 => by_weights!($T = f64, $W = f64 => $body),
            Some(Float::F16) => by_weights!($T = f32, $W = unpad::half::f16 => $body),
            Some(Float::Bf16) => by_weights!($T = f32, $W = unpad::half::bf16 => $body),
            _ => by_weights!($T = f32, $W = f32 => $body),
        }
    };
    ($T:ident = $real:ty, $W:ident = $weight:ty => $body:expr) => {{
        type $T = $real;
        type $W = $weight;
        $body
    }};
}
pub(crate) use by_weights;

/// The precision of products that do or do not round their operands to bf16.
pub fn precision(rounds: bool) -> Precision {
    if rounds { Precision::FastBf16 } else { Precision::Full }
}

/// A type of arithmetic, with its conversions from and to the types that are no wider than f32.
pub trait Compute: Real + Element<Compute = Self> {
    const FLOAT: Float;

    fn widen_all<E: Element<Compute = f32>>(to: &mut [Self], from: &[E]);
    fn narrow_all<E: Element<Compute = f32>>(to: &mut [E], from: &[Self]);
}

impl Compute for f32 {
    const FLOAT: Float = Float::F32;

    fn widen_all<E: Element<Compute = f32>>(to: &mut [Self], from: &[E]) {
        unpad_model::element::widen_slice::<E>(to, from);
    }

    fn narrow_all<E: Element<Compute = f32>>(to: &mut [E], from: &[Self]) {
        unpad_model::element::narrow_slice::<E>(to, from);
    }
}

impl Compute for f64 {
    const FLOAT: Float = Float::F64;

    fn widen_all<E: Element<Compute = f32>>(to: &mut [Self], from: &[E]) {
        to.iter_mut().zip(from).for_each(|(to, from)| *to = from.widen().into());
    }

    fn narrow_all<E: Element<Compute = f32>>(to: &mut [E], from: &[Self]) {
        to.iter_mut().zip(from).for_each(|(to, &from)| *to = E::narrow(from as f32));
    }
}

/// A tensor to read. As an argument, one that is not of floats in the CPU's memory raises `BufferError`.
pub struct Tensor<'py> {
    _owner: Bound<'py, PyAny>,
    /// Aligned, unless there are no elements.
    data: *const u8,
    shape: IxDyn,
    strides: IxDyn,
    pub float: Float,
}

impl<'py> FromPyObject<'_, 'py> for Tensor<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if let Some(tensor) = Self::in_place(object.to_owned())? {
            return Ok(tensor);
        }
        Self::in_place(plain_copy(&object)?)?.ok_or_else(|| PyBufferError::new_err("a tensor's memory cannot be read"))
    }
}

/// A plain, aligned copy of `object`, on its own device.
pub fn plain_copy<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    pytorch(object.py())?.plain_copy.bind(object.py()).call1((object,))
}

/// Where the elements of `object` are, on any device. `None` if its memory does not hold its values.
pub fn describe(object: &Bound<PyAny>) -> PyResult<Option<Description>> {
    let (py, pytorch) = (object.py(), pytorch(object.py())?);
    let is_plain = pytorch.plain_types.iter().any(|class| class.as_ptr() == object.get_type_ptr().cast());
    if !is_plain || object.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
        return Ok(None);
    }
    let mut description = MaybeUninit::uninit();
    // SAFETY: the object is a tensor, and this thread holds the GIL.
    if unsafe { (pytorch.describe)(object.as_ptr(), description.as_mut_ptr()) } != 0 {
        drop(PyErr::take(py));
        return Err(PyBufferError::new_err("a tensor is not a strided array in memory"));
    }
    // SAFETY: a call that succeeds fills it.
    Ok(Some(unsafe { description.assume_init() }))
}

impl<'py> Tensor<'py> {
    /// `None` if only a copy of `object` could be read.
    fn in_place(object: Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let Some(Description { data, device, rank, data_type, shape, strides, byte_offset }) = describe(&object)?
        else {
            return Ok(None);
        };
        let floats = [Float::F32, Float::F64, Float::Bf16, Float::F16];
        let Some(float) = floats.into_iter().find(|float| float.data_type() == data_type) else {
            return Err(PyBufferError::new_err("a tensor is not of float32, float64, float16 or bfloat16"));
        };
        if device[0] != dlpack::CPU[0] {
            return Err(PyBufferError::new_err("a tensor is not on the CPU"));
        }
        let copied = |values: *const i64| {
            let mut copy = IxDyn::zeros(rank as usize);
            for (axis, size) in copy.slice_mut().iter_mut().enumerate() {
                // SAFETY: there is one for each axis, and Python has not run since. PyTorch's are never negative.
                *size = unsafe { values.add(axis).read() } as usize;
            }
            copy
        };
        let (shape, strides) = (copied(shape), copied(strides));
        // A tensor that is known to be zero has no memory.
        let has_memory = !data.is_null();
        let data = data.cast::<u8>().wrapping_add(byte_offset as usize).cast_const();
        let is_readable = has_memory && data.addr().is_multiple_of(usize::from(data_type.bits / 8));
        Ok((is_readable || shape.slice().contains(&0)).then_some(Self { _owner: object, data, shape, strides, float }))
    }

    pub fn shape(&self) -> &[usize] {
        self.shape.slice()
    }

    /// # Safety
    /// `E` is the type that `self.float` names.
    unsafe fn view<E>(&self) -> ArrayViewD<'_, E> {
        if self.shape().contains(&0) {
            return ArrayViewD::from_shape(self.shape.clone(), &[]).expect("PyTorch's sizes do not overflow");
        }
        // SAFETY: the owner keeps these elements alive, and they are aligned. As in PyTorch's own operations, it is
        // for the user not to have another thread replace or write them meanwhile.
        unsafe { ArrayViewD::from_shape_ptr(self.shape.clone().strides(self.strides.clone()), self.data.cast()) }
    }

    /// Its own elements if they are of type `T`, else a converted copy.
    pub fn values<T: Compute>(&self) -> PyResult<CowArray<'_, T, IxDyn>> {
        fn widened<T: Compute, E: Element<Compute = f32>>(view: ArrayViewD<E>) -> unpad::Result<Array<T, IxDyn>> {
            let Some(slice) = view.as_slice() else { return mapped(view, |value| T::from_f64(value.widen().into())) };
            let mut wide = filled(view.raw_dim(), T::default())?;
            T::widen_all(wide.as_slice_mut().expect("a new array"), slice);
            Ok(wide)
        }
        // SAFETY: each arm views the type that it has matched.
        let copy = unsafe {
            match self.float {
                float if float == T::FLOAT => return Ok(self.view::<T>().into()),
                Float::F16 => widened(self.view::<f16>()),
                Float::Bf16 => widened(self.view::<bf16>()),
                Float::F32 => widened(self.view::<f32>()),
                Float::F64 => mapped(self.view::<f64>(), T::from_f64),
            }
        };
        Ok(copy.raise()?.into())
    }
}

enum Memory<E> {
    Fresh(Vec<E>),
    Recycled(Buffer<E>),
}

/// A row-major array that is to become a tensor.
pub struct NewTensor<E> {
    memory: Memory<E>,
    shape: IxDyn,
}

impl<E: Element> NewTensor<E> {
    /// With arbitrary values.
    pub fn new(shape: &[usize]) -> PyResult<Self> {
        let len = shape.iter().fold(1usize, |len, &size| len.saturating_mul(size));
        let memory = if len < RECYCLED_BYTES / size_of::<E>() {
            Memory::Fresh(filled(len, E::default()).raise()?.into_raw_vec_and_offset().0)
        } else {
            Memory::Recycled(Buffer::result(len).map_err(Into::into).raise()?)
        };
        Ok(Self { memory, shape: IxDyn(shape) })
    }

    /// Takes over a row-major `array`, as `shape`.
    pub fn from_array<D: Dimension>(array: Array<E, D>, shape: &[usize]) -> Self {
        assert!(array.is_standard_layout());
        let values = array.into_raw_vec_and_offset().0;
        assert_eq!(values.len(), shape.iter().product::<usize>());
        Self { memory: Memory::Fresh(values), shape: IxDyn(shape) }
    }

    pub fn view_mut(&mut self) -> ArrayViewMutD<'_, E> {
        ArrayViewMutD::from_shape(self.shape.clone(), &mut *self).expect("sized for it")
    }

    /// Hands the memory to PyTorch, whose elements `float` must name.
    fn import(mut self, py: Python<'_>, float: Float) -> PyResult<Bound<'_, PyAny>> {
        #[repr(C)]
        struct Owner<E> {
            managed: Managed,
            /// The shape, then the strides.
            _axes: Vec<i64>,
            _memory: Memory<E>,
        }
        /// # Safety
        /// `managed` is the start of a boxed `Owner<E>` that is not used again.
        unsafe extern "C" fn delete<E>(managed: *mut Managed) {
            // SAFETY: the caller's promise.
            drop(unsafe { Box::from_raw(managed.cast::<Owner<E>>()) });
        }

        let (pytorch, rank, data_type) = (pytorch(py)?, self.shape.ndim(), float.data_type());
        assert_eq!(usize::from(data_type.bits), 8 * size_of::<E>());
        let mut axes = vec![0i64; 2 * rank];
        let mut stride = 1i64;
        for (axis, &size) in self.shape.slice().iter().enumerate().rev() {
            (axes[axis], axes[rank + axis]) = (size as i64, stride);
            stride = stride.saturating_mul(size.max(1) as i64);
        }
        let description = Description {
            data: self.as_mut_ptr().cast(),
            device: dlpack::CPU,
            rank: rank as i32,
            data_type,
            shape: axes.as_ptr(),
            strides: axes[rank..].as_ptr(),
            byte_offset: 0,
        };
        let context = std::ptr::null_mut();
        let managed = Managed { version: dlpack::VERSION, context, delete: delete::<E>, flags: 0, description };
        let owner = Box::into_raw(Box::new(Owner { managed, _axes: axes, _memory: self.memory }));
        let mut tensor = std::ptr::null_mut();
        // SAFETY: the description is of heap memory that the owner keeps until PyTorch deletes it, once and on any
        // thread. This thread holds the GIL, and gets a new reference or an exception.
        unsafe {
            match (pytorch.import)(owner.cast(), &raw mut tensor) {
                0 => Bound::from_owned_ptr_or_err(py, tensor),
                _ => Err(PyErr::fetch(py)),
            }
        }
    }
}

impl<T: Compute> NewTensor<T> {
    /// The tensor, rounded to `float`, which is no wider than `T`.
    pub fn finish(self, py: Python<'_>, float: Float) -> PyResult<Bound<'_, PyAny>> {
        fn narrowed<T: Compute, E: Element<Compute = f32>>(wide: &NewTensor<T>) -> PyResult<NewTensor<E>> {
            let mut narrow = NewTensor::new(wide.shape.slice())?;
            T::narrow_all(&mut narrow, wide);
            Ok(narrow)
        }
        match float {
            Float::F16 => narrowed::<T, f16>(&self)?.import(py, float),
            Float::Bf16 => narrowed::<T, bf16>(&self)?.import(py, float),
            Float::F32 if T::FLOAT != float => narrowed::<T, f32>(&self)?.import(py, float),
            Float::F32 | Float::F64 => self.import(py, float),
        }
    }
}

impl<E: Element> Deref for NewTensor<E> {
    type Target = [E];

    fn deref(&self) -> &[E] {
        match &self.memory {
            Memory::Fresh(values) => values,
            Memory::Recycled(values) => values,
        }
    }
}

impl<E: Element> DerefMut for NewTensor<E> {
    fn deref_mut(&mut self) -> &mut [E] {
        match &mut self.memory {
            Memory::Fresh(values) => values,
            Memory::Recycled(values) => values,
        }
    }
}
