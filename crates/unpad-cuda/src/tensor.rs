//! Arrays in a device's memory.

use std::any::Any;
use std::fmt;

use unpad::Result;
use unpad::half::{bf16, f16};
use unpad_model::refuse;

use crate::kernel::Address;

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that goes to and from a device as it is: `bool`, an integer of up to 64 bits, or a float.
pub trait Value: sealed::Sealed + Copy + Default {
    /// What a [`Tensor`] of it holds.
    const DTYPE: DType;
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $size:literal $(= $rust:ty)?,)*) => {
        /// The type of a tensor's elements. It prints as NumPy and PyTorch name it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = $name] $variant,)*
        }

        impl DType {
            /// The bytes of one element.
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => $size,)*
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }

        impl std::str::FromStr for DType {
            type Err = unpad::Error;

            fn from_str(name: &str) -> Result<Self> {
                match name {
                    $($name => Ok(Self::$variant),)*
                    _ => refuse!(Unsupported, "the type {name} is not served on CUDA."),
                }
            }
        }

        $($(
            impl sealed::Sealed for $rust {}
            impl Value for $rust {
                const DTYPE: DType = DType::$variant;
            }
        )?)*
    };
}

dtypes! {
    Bool "bool" 1 = bool,
    U8 "uint8" 1 = u8,
    U16 "uint16" 2 = u16,
    U32 "uint32" 4 = u32,
    U64 "uint64" 8 = u64,
    I8 "int8" 1 = i8,
    I16 "int16" 2 = i16,
    I32 "int32" 4 = i32,
    I64 "int64" 8 = i64,
    F16 "float16" 2 = f16,
    BF16 "bfloat16" 2 = bf16,
    F32 "float32" 4 = f32,
    F64 "float64" 8 = f64,
    Complex64 "complex64" 8,
    Complex128 "complex128" 16,
}

/// The float types, each with the kernels' name for it.
pub(crate) const FLOATS: [(DType, &str); 4] =
    [(DType::F16, "f16"), (DType::BF16, "bf16"), (DType::F32, "f32"), (DType::F64, "f64")];

/// Checks that cells compute in `dtype`, and returns the kernels' name for it.
pub(crate) fn element(dtype: DType) -> Result<&'static str> {
    match FLOATS.iter().find(|&&(float, _)| float == dtype && float != DType::F64) {
        Some((_, name)) => Ok(name),
        None => refuse!(Unsupported, "{dtype} cells are not served on CUDA: use float32, float16 or bfloat16."),
    }
}

/// The address of an array that may be absent.
pub(crate) fn address(tensor: Option<&Tensor>) -> Address {
    tensor.map_or(0, Tensor::address)
}

/// The bytes of an array of `shape`, with elements of `size` bytes.
pub(crate) fn byte_count(shape: &[usize], size: usize) -> Result<usize> {
    // Leaving zeros out, as ndarray does, bounds the product of any of the axes.
    let bound = shape.iter().try_fold(size, |bytes, &axis| bytes.checked_mul(axis.max(1)));
    match bound.filter(|&bytes| isize::try_from(bytes).is_ok()) {
        Some(bytes) => Ok(if shape.contains(&0) { 0 } else { bytes }),
        None => refuse!(OutOfMemory, "the size of an array of shape {shape:?} overflows."),
    }
}

/// The widest word that divides all of these addresses and sizes: its bytes, and its index in [`WORDS`].
pub(crate) fn widest_word(multiples: [u64; 3]) -> (usize, usize) {
    let log = multiples.into_iter().fold(16, |all, multiple| all | multiple).trailing_zeros() as usize;
    (1 << log, log)
}

pub(crate) const WORDS: [&str; 5] = ["u8", "u16", "u32", "u64", "Four<u32>"];

/// A row-major array in a device's memory.
#[derive(Debug)]
pub struct Tensor {
    device: usize,
    address: Address,
    dtype: DType,
    shape: Vec<usize>,
    owner: Box<dyn Any + Send + Sync>,
}

impl Tensor {
    /// A tensor over memory that something else allocated, with no copy. It keeps `owner` until it is dropped.
    ///
    /// # Safety
    /// For as long as `owner` lives, and work that was queued in that time has not run, `address` holds a row-major
    /// array of `shape` and `dtype`, in the primary context of `device`. Work on other streams that touches it is
    /// ordered against that of the [`Gpu`](crate::Gpu) that it is passed to. A `bool` is 0 or 1.
    pub unsafe fn from_raw(
        device: usize,
        address: u64,
        dtype: DType,
        shape: Vec<usize>,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        byte_count(&shape, dtype.size())?;
        if !address.is_multiple_of(dtype.size() as u64) {
            refuse!(Argument, "address is {address:#x}, but {dtype} must be aligned to {} bytes.", dtype.size());
        }
        Ok(Self { device, address, dtype, shape, owner: Box::new(owner) })
    }

    /// The ordinal of its device.
    pub fn device(&self) -> usize {
        self.device
    }

    /// The `CUdeviceptr` of its first element.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// What [`from_raw`](Self::from_raw) was given to keep.
    pub fn owner(&self) -> &(dyn Any + Send + Sync) {
        &*self.owner
    }

    /// The size of its last axis.
    pub(crate) fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }
}
