//! The number types.

use std::fmt::{Debug, Display};

mod sealed {
    pub trait Sealed {}
}

/// One of unpad's own number types. No other crate can add one, and so none can implement a trait that needs it.
pub trait Plain: sealed::Sealed + bytemuck::Pod + Send + Sync {}

macro_rules! plain {
    ($($number:ty),*) => {$(
        impl sealed::Sealed for $number {}
        impl Plain for $number {}
    )*};
}
plain!(f32, f64, half::f16, half::bf16);

/// A type that the engine computes in: `f32` or `f64`.
pub trait Real: num_traits::Float + Plain + Default + Debug + Display + std::ops::AddAssign {
    /// The nearest value to `value`.
    fn from_f64(value: f64) -> Self;
    /// The same value, widened.
    fn into_f64(self) -> f64;
}

impl Real for f32 {
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value as f32
    }
    #[inline(always)]
    fn into_f64(self) -> f64 {
        self.into()
    }
}

impl Real for f64 {
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value
    }
    #[inline(always)]
    fn into_f64(self) -> f64 {
        self
    }
}
