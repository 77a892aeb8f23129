//! Numbers as files store them. Every reader widens to f64, which holds all weights exactly.

use half::{bf16, f16};
use ndarray::ArrayD;

use crate::source::Budget;
use unpad_model::Result;
use unpad_model::error::refuse;
use unpad_model::memory::collect;

/// The type of a stored number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Number {
    F16,
    Bf16,
    F32,
    F64,
    I8,
    U8,
    I32,
    I64,
}

impl Number {
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// The type that NumPy calls `code`, after its mark of byte order.
    pub fn of_numpy(code: &str) -> Result<Self> {
        Ok(match code {
            "f2" => Self::F16,
            // NumPy records only the size of a type that is not its own, and bf16 is the one with two bytes.
            "V2" => Self::Bf16,
            "f4" => Self::F32,
            "f8" => Self::F64,
            "i1" => Self::I8,
            "u1" | "b1" => Self::U8,
            _ => return Err(not_floats(code)),
        })
    }

    /// As [`Number::decode`], for the `bytes` of a NumPy array.
    pub fn decode_numpy(
        self,
        bytes: &mut [u8],
        shape: &[usize],
        Order { big_endian, fortran }: Order,
        budget: &mut Budget,
    ) -> Result<Tensor> {
        if big_endian {
            self.swap(bytes);
        }
        if !fortran {
            return self.decode(bytes, shape, budget);
        }
        let transposed = self.decode(bytes, &Vec::from_iter(shape.iter().copied().rev()), budget)?;
        Ok(Tensor { values: transposed.values.reversed_axes(), number: self })
    }

    /// What `value` becomes when it is cast to this type. NaN stays NaN.
    pub fn round(self, value: f64) -> f64 {
        match self {
            Self::F16 => f16::from_f64(value).to_f64(),
            Self::Bf16 => bf16::from_f64(value).to_f64(),
            Self::F32 => f64::from(value as f32),
            Self::F64 => value,
            Self::I8 => value.trunc().clamp(-128.0, 127.0),
            Self::U8 => value.trunc().clamp(0.0, 255.0),
            Self::I32 | Self::I64 => value.trunc(),
        }
    }

    /// The row-major array of `shape` that the little-endian `bytes` hold.
    pub fn decode(self, bytes: &[u8], shape: &[usize], budget: &mut Budget) -> Result<Tensor> {
        fn each<const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> f64) -> Result<Vec<f64>> {
            collect(bytes.as_chunks().0.iter().map(|&chunk| convert(chunk)))
        }
        self.check_len(bytes.len() as u64, shape)?;
        budget.spend_on(shape)?;
        let values = match self {
            Self::F16 => each(bytes, |chunk| f16::from_le_bytes(chunk).to_f64()),
            Self::Bf16 => each(bytes, |chunk| bf16::from_le_bytes(chunk).to_f64()),
            Self::F32 => each(bytes, |chunk| f32::from_le_bytes(chunk).into()),
            Self::F64 => each(bytes, f64::from_le_bytes),
            Self::I8 => each(bytes, |chunk| i8::from_le_bytes(chunk).into()),
            Self::U8 => each(bytes, |chunk| u8::from_le_bytes(chunk).into()),
            Self::I32 => each(bytes, |chunk| i32::from_le_bytes(chunk).into()),
            Self::I64 => each(bytes, |chunk| i64::from_le_bytes(chunk) as f64),
        };
        Tensor::new(self, shape, values?)
    }

    /// Checks that an array of `shape` takes `len` bytes.
    pub fn check_len(self, len: u64, shape: &[usize]) -> Result<()> {
        if shape.iter().try_fold(self.size() as u64, |bytes, &size| bytes.checked_mul(size as u64)) != Some(len) {
            refuse!(Format, "it claims shape {shape:?} in {self:?}, but has {len} bytes of data.");
        }
        Ok(())
    }

    /// Turns big-endian numbers into little-endian ones.
    pub fn swap(self, bytes: &mut [u8]) {
        bytes.chunks_exact_mut(self.size()).for_each(<[u8]>::reverse);
    }
}

/// How a NumPy array's bytes are arranged.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub big_endian: bool,
    /// The first axis changes fastest.
    pub fortran: bool,
}

/// An array, and the type that it has in its file. Clones share the values.
#[derive(Clone)]
pub(crate) struct Tensor {
    pub values: ndarray::ArcArray<f64, ndarray::IxDyn>,
    pub number: Number,
}

impl Tensor {
    pub fn new(number: Number, shape: &[usize], values: Vec<f64>) -> Result<Self> {
        let len = values.len();
        let Ok(values) = ArrayD::from_shape_vec(shape, values) else {
            refuse!(Format, "it claims shape {shape:?}, but has {len} values.");
        };
        Ok(Self { values: values.into(), number })
    }

    /// Refuses integers, which mean nothing as weights without their scales.
    pub fn floats(self) -> Result<Self> {
        if !self.number.is_float() {
            return Err(not_floats(format_args!("{:?}", self.number)));
        }
        Ok(self)
    }
}

/// The error for weights whose type has this name.
pub(crate) fn not_floats(name: impl std::fmt::Display) -> unpad_model::Error {
    let message = format!("its type is {name}, but weights must be f16, bf16, f32 or f64.");
    unpad_model::Error::new(unpad_model::ErrorKind::Unsupported, message)
}
