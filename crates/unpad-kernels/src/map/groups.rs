//! Instructions in which the columns of a row meet. The order of a sum depends on nothing but the group's width.

use super::{Operands, math};
use crate::Real;
use crate::simd::Vector;

/// Calls `work` with each row of the one operand and of the result.
///
/// # Safety
/// The read has `operands.rows` rows of `operands.source_width`, and the write as many of `operands.width`. The write
/// is this thread's alone, and does not overlap the read.
#[inline(always)]
unsafe fn each_row<T: Copy>(operands: &Operands<T>, work: impl Fn(&[T], &mut [T])) {
    for row in 0..operands.rows {
        // SAFETY: the caller's promise. All of the engine's memory is initialised.
        unsafe {
            let source = std::slice::from_raw_parts(operands.reads[0].at(row), operands.source_width);
            work(source, std::slice::from_raw_parts_mut(operands.writes[0].at(row), operands.width));
        }
    }
}

/// Folds each group with `combine`, for which `neutral` changes nothing.
///
/// # Safety
/// That of [`each_row`].
#[inline(always)]
unsafe fn reduce<V: Vector>(operands: &Operands<V::T>, neutral: f64, combine: impl Fn(V, V) -> V) {
    let size = operands.source_width / operands.width;
    V::enabled(
        #[inline(always)]
        // SAFETY: the caller's promise, and each load ends within its group.
        || unsafe {
            let neutral = V::constant(neutral);
            let lane_numbers = V::from_lanes(|lane| V::T::from_f64(lane as f64 + 1.0));
            let rest = size % V::LANES;
            each_row(
                operands,
                #[inline(always)]
                |source, results| {
                    for (group, result) in source.chunks_exact(size).zip(results) {
                        // Two chains of latencies, which take the vectors in turn.
                        let mut partial = [neutral; 2];
                        for vector in group.chunks_exact(V::LANES) {
                            partial = [partial[1], combine(partial[0], V::load(vector.as_ptr()))];
                        }
                        if rest > 0 {
                            let last = V::load_part(group[size - rest..].as_ptr(), rest);
                            let last = lane_numbers.if_at_most(V::constant(rest as f64), last, neutral);
                            partial[0] = combine(partial[0], last);
                        }
                        let mut all = combine(partial[0], partial[1]);
                        for _ in 0..V::LANES.ilog2() {
                            let [low, high] = all.zip(all);
                            all = combine(low, high);
                        }
                        *result = all.lanes()[0];
                    }
                },
            );
        },
    );
}

/// # Safety
/// That of [`each_row`].
pub(super) unsafe fn sum<V: Vector>(operands: &Operands<V::T>) {
    // SAFETY: the caller's promise.
    unsafe {
        reduce::<V>(
            operands,
            0.0,
            #[inline(always)]
            |a, b| a + b,
        );
    }
}

/// # Safety
/// That of [`each_row`].
pub(super) unsafe fn largest<V: Vector>(operands: &Operands<V::T>) {
    // SAFETY: the caller's promise.
    unsafe {
        reduce::<V>(
            operands,
            f64::NEG_INFINITY,
            #[inline(always)]
            |a, b| math::max(a, b),
        );
    }
}

/// # Safety
/// That of [`each_row`].
pub(super) unsafe fn spread<V: Vector>(operands: &Operands<V::T>) {
    let size = operands.width / operands.source_width;
    V::enabled(
        #[inline(always)]
        // SAFETY: the caller's promise, and each store ends within its group.
        || unsafe {
            each_row(
                operands,
                #[inline(always)]
                |source, results| {
                    for (&value, group) in source.iter().zip(results.chunks_exact_mut(size)) {
                        for at in (0..size).step_by(V::LANES) {
                            V::splat(value).store_within(group.as_mut_ptr(), at, size);
                        }
                    }
                },
            );
        },
    );
}

/// # Safety
/// That of [`each_row`].
pub(super) unsafe fn cumsum<T: Real>(groups: usize, from_last: bool, operands: &Operands<T>) {
    let size = operands.width / groups;
    let one_row = |source: &[T], results: &mut [T]| {
        for (source, results) in source.chunks_exact(size).zip(results.chunks_exact_mut(size)) {
            let mut sum = T::zero();
            let add = |(&term, result): (&T, &mut T)| {
                sum += term;
                *result = sum;
            };
            let pairs = source.iter().zip(results);
            if from_last { pairs.rev().for_each(add) } else { pairs.for_each(add) }
        }
    };
    // SAFETY: the caller's promise.
    unsafe { each_row(operands, one_row) }
}

/// # Safety
/// That of [`each_row`].
pub(super) unsafe fn gather<T: Real>(columns: &[usize], operands: &Operands<T>) {
    let one_row = |source: &[T], results: &mut [T]| {
        results.iter_mut().zip(columns).for_each(|(result, &column)| *result = source[column]);
    };
    // SAFETY: the caller's promise.
    unsafe { each_row(operands, one_row) }
}

/// # Safety
/// That of [`each_row`].
pub(super) unsafe fn scatter<T: Real>(columns: &[usize], operands: &Operands<T>) {
    let one_row = |source: &[T], results: &mut [T]| {
        results.fill(T::zero());
        source.iter().zip(columns).for_each(|(&term, &column)| results[column] += term);
    };
    // SAFETY: the caller's promise.
    unsafe { each_row(operands, one_row) }
}
