//! The parts of DLPack 1's C interface by which PyTorch shows and takes a tensor.

use std::ffi::{CStr, c_char, c_int, c_void};

use pyo3::ffi::PyObject;

/// Of the capsule that holds an [`Exchange`].
pub const CAPSULE_NAME: &CStr = c"dlpack_exchange_api";
/// Major and minor. Layouts only change with the major one.
pub const VERSION: [u32; 2] = [1, 0];
/// A device's kind and number.
pub const CPU: [i32; 2] = [1, 0];

/// `DLDataType`
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub struct DataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

/// `DLTensor`
#[repr(C)]
pub struct Description {
    pub data: *mut c_void,
    pub device: [i32; 2],
    pub rank: i32,
    pub data_type: DataType,
    pub shape: *const i64,
    /// In elements.
    pub strides: *const i64,
    pub byte_offset: u64,
}

/// `DLManagedTensorVersioned`
#[repr(C)]
pub struct Managed {
    pub version: [u32; 2],
    pub context: *mut c_void,
    pub delete: unsafe extern "C" fn(*mut Managed),
    pub flags: u64,
    pub description: Description,
}

/// Makes memory like a prototype, without the GIL. On failure it gives its third argument and two texts to its fourth.
pub type Allocate = unsafe extern "C" fn(
    *mut Description,
    *mut *mut Managed,
    *mut c_void,
    unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char),
) -> c_int;

/// The head of `DLPackExchangeAPI`. Its last two functions need the GIL, and return 0 or set a Python exception.
#[repr(C)]
pub struct Exchange {
    pub version: [u32; 2],
    _previous: usize,
    pub allocate: Option<Allocate>,
    _export: usize,
    /// Makes a tensor, which then owns the `Managed`.
    pub import: Option<unsafe extern "C" fn(*mut Managed, *mut *mut PyObject) -> c_int>,
    /// Describes a tensor. The shape and strides are valid until Python next runs.
    pub describe: Option<unsafe extern "C" fn(*mut PyObject, *mut Description) -> c_int>,
}
