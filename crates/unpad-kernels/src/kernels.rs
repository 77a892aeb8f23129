//! The table of leaf kernels for one instruction set and number type. Nothing above it is generic over either vector.

use std::any::Any;
use std::ops::Range;

use unpad_model::program::Op;

use crate::map::{self, Operands};
use crate::product::{self, Pack, Product, Runs};
use crate::rows::{self, Rows};
use crate::simd::{self, Vector};
use crate::sweep::{self, LaneKernels, Walk};
use crate::{Level, Real};

type Add<T> = unsafe fn(Rows<T>, Rows<T>, Option<Rows<T>>, usize, Range<usize>);

/// Each entry's contract is that of the function it points to.
pub struct Kernels<T> {
    /// Multiply-adds per cycle, on a core with two FMA units.
    pub(crate) peak: usize,
    pub(crate) multiply: unsafe fn(&Product<T>),
    pub(crate) multiply_integers: unsafe fn(&Product<T>, Runs),
    pub(crate) pack: Pack<T>,
    pub(crate) add: Add<T>,
    pub(crate) add_column_sums: unsafe fn(*mut T, Rows<T>, usize, Range<usize>),
    pub(crate) magnitude: unsafe fn(Rows<T>, usize, Range<usize>) -> T,
    pub(crate) execute: unsafe fn(&Op, &Operands<T>),
    pub(crate) walk: unsafe fn(&Walk<T>),
    pub(crate) abreast: LaneKernels<T>,
}

impl<T: Real> Kernels<T> {
    pub(crate) const fn of<V: Vector<T = T>>() -> Self {
        Self {
            peak: if V::HOLDS_TILES { 2 * V::LANES } else { V::LANES },
            multiply: product::multiply::<V>,
            multiply_integers: product::multiply_integers::<V>,
            pack: product::pack::<V, { product::TERMS }>,
            add: rows::add::<V>,
            add_column_sums: rows::add_column_sums::<V>,
            magnitude: rows::magnitude::<V>,
            execute: map::execute::<V>,
            walk: sweep::walk::<V>,
            abreast: LaneKernels::of::<V>(),
        }
    }

    /// Those of this process's level. `unpad` has refused a bad `UNPAD_SIMD` before it gets here.
    pub(crate) fn current() -> &'static Self {
        Self::at(crate::level().unwrap_or(Level::Portable))
    }

    /// Those that are quickest for a chain of dependent work on rows of `width`. Their bits are the current ones'.
    pub(crate) fn for_latency(width: usize) -> &'static Self {
        // Half a register has the shorter latencies.
        let has_spare_half = width * size_of::<T>() <= 32 && matches!(crate::level(), Ok(Level::Avx512 | Level::Amx));
        if has_spare_half { Self::at(Level::Avx2) } else { Self::current() }
    }

    /// Those of `level`, or the portable ones if this CPU lacks it.
    pub(crate) fn at(level: Level) -> &'static Self {
        let kernels: &dyn Any = if size_of::<T>() == 4 { simd::kernels_f32(level) } else { simd::kernels_f64(level) };
        kernels.downcast_ref().expect("a real is f32 or f64")
    }
}
