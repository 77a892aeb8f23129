//! The runtime's tensors, read where they lie.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null;

use ndarray::{ArrayView, Dimension, IxDyn};
use ort_sys::{OrtTensorTypeAndShapeInfo, OrtValue};
use unpad::Result;
use unpad_model::error::refuse;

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
    pub fn view<T: Number, D: Dimension>(&self, role: &str) -> Result<ArrayView<'a, T, D>> {
        if !self.holds::<T>() {
            refuse!(Unsupported, "{role} is not of type {}.", T::NAME);
        }
        let elements = match self.shape.size_checked() {
            Some(0) => &[],
            Some(len) if !self.data.is_null() && self.data.cast::<T>().is_aligned() => {
                // SAFETY: the tensor has this many elements of this type, which are aligned, and `new` was promised
                // that they stay as they are.
                unsafe { std::slice::from_raw_parts(self.data.cast::<T>(), len) }
            }
            _ => refuse!(Unsupported, "the elements of {role} are not aligned in memory."),
        };
        let Ok(view) = ArrayView::from_shape(self.shape.clone(), elements).and_then(ArrayView::into_dimensionality)
        else {
            refuse!(Shape, "{role} has shape {:?}, but must have {} axes.", self.shape(), D::NDIM.unwrap_or_default());
        };
        Ok(view)
    }
}

/// # Safety
/// `info` is alive, and describes a tensor that exists, so that no size is negative.
unsafe fn shape_of(api: Api, info: *const OrtTensorTypeAndShapeInfo) -> Result<IxDyn> {
    const { assert!(size_of::<usize>() == size_of::<i64>()) };
    // SAFETY: the caller's promise, and `shape` has room for `rank` sizes of 64 bits.
    unsafe {
        let rank = fetch!(api, GetDimensionsCount(info) -> 0usize)?;
        let mut shape = IxDyn::zeros(rank);
        api.check((api.functions().GetDimensions)(info, shape.slice_mut().as_mut_ptr().cast(), rank))?;
        Ok(shape)
    }
}
