//! The runtime's tensors, read where they lie.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null;

use ndarray::{Array, ArrayView, CowArray, Dimension, IxDyn};
use ort_sys::{OrtTensorTypeAndShapeInfo, OrtValue};
use unpad::Result;
use unpad_model::error::refuse;
use unpad_model::memory::collect;

use super::{Api, fetch};

/// A type of element, with its number in ONNX.
pub trait Number: bytemuck::Pod {
    const CODE: i32;
    const NAME: &'static str;
}

macro_rules! numbers {
    ($($number:ty = $code:literal, $name:literal;)*) => {$(
        impl Number for $number {
            const CODE: i32 = $code;
            const NAME: &'static str = $name;
        }
    )*};
}
numbers! {
    f32 = 1, "float32";
    u8 = 2, "uint8";
    i8 = 3, "int8";
    i32 = 6, "int32";
}

/// A row-major tensor in the CPU's memory.
pub struct Tensor<'a> {
    code: i32,
    shape: IxDyn,
    data: *const c_void,
    memory: PhantomData<&'a [u8]>,
}

impl<'a> Tensor<'a> {
    /// # Safety
    /// `value` is a tensor in the CPU's memory, which lives and is not written during `'a`.
    pub(super) unsafe fn new(api: Api, value: *const OrtValue) -> Result<Self> {
        // SAFETY: the caller's promise. `info` is ours, and is released once, after its last use.
        let (code, shape) = unsafe {
            let info = fetch!(api, GetTensorTypeAndShape(value) -> null::<OrtTensorTypeAndShapeInfo>())?;
            let described = (fetch!(api, GetTensorElementType(info) -> 0i32), shape_of(api, info));
            (api.functions().ReleaseTensorTypeAndShapeInfo)(info.cast_mut());
            described
        };
        // SAFETY: the caller's promise.
        let data = unsafe { fetch!(api, GetTensorData(value) -> null::<c_void>()) }?;
        Ok(Self { code: code?, shape: shape?, data, memory: PhantomData })
    }

    pub fn shape(&self) -> &[usize] {
        self.shape.slice()
    }

    pub fn holds<T: Number>(&self) -> bool {
        self.code == T::CODE
    }

    /// Its elements, if they are of type `T` and have the rank of `D`. Errors call it `role`.
    ///
    /// They are copied if they are not aligned, as in an array that was cut out of a message.
    pub fn read<T: Number, D: Dimension>(&self, role: &str) -> Result<CowArray<'a, T, D>> {
        if !self.holds::<T>() {
            refuse!(Unsupported, "{role} is not of type {}.", T::NAME);
        }
        let bytes = match self.shape.size() * size_of::<T>() {
            0 => bytemuck::cast_slice::<T, u8>(&[]),
            _ if self.data.is_null() => refuse!(Argument, "{role} has no memory."),
            // SAFETY: the tensor has this many bytes, and `new` was promised that they stay as they are.
            len => unsafe { std::slice::from_raw_parts(self.data.cast::<u8>(), len) },
        };
        let array = match bytemuck::try_cast_slice(bytes) {
            Ok(elements) => ArrayView::from_shape(self.shape.clone(), elements).map(CowArray::from),
            Err(_) => {
                let elements = collect(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned))?;
                Array::from_shape_vec(self.shape.clone(), elements).map(CowArray::from)
            }
        };
        let Ok(array) = array.and_then(CowArray::into_dimensionality) else {
            refuse!(Shape, "{role} has shape {:?}, but must have {} axes.", self.shape(), D::NDIM.unwrap_or_default());
        };
        Ok(array)
    }
}

/// A size that is not known is above `isize::MAX`. A tensor that exists has none.
///
/// # Safety
/// `info` is alive.
pub(super) unsafe fn shape_of(api: Api, info: *const OrtTensorTypeAndShapeInfo) -> Result<IxDyn> {
    const { assert!(size_of::<usize>() == size_of::<i64>()) };
    // SAFETY: the caller's promise, and `shape` has room for `rank` sizes of 64 bits.
    unsafe {
        let rank = fetch!(api, GetDimensionsCount(info) -> 0usize)?;
        let mut shape = IxDyn::zeros(rank);
        api.check((api.functions().GetDimensions)(info, shape.slice_mut().as_mut_ptr().cast(), rank))?;
        Ok(shape)
    }
}
