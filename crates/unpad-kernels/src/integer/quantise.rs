//! Rounds rows of f32 to 8 bits.

use crate::Real;
use crate::buffer::LINE;
use crate::product::Product;
use crate::simd::Vector;

/// A row as `integer * scale`. The scale is NaN if a value is not finite.
#[derive(Clone, Copy)]
pub(crate) struct Quantised {
    pub scale: f32,
    /// The sum of the integers.
    pub total: i32,
}

/// [`quantise`], for some vector.
pub(crate) type Quantise = unsafe fn(&Product<f32>, *mut i8, usize, *mut Quantised);

/// `combine` of all lanes, in every lane.
#[inline(always)]
fn across<V: Vector>(mut vector: V, combine: impl Fn(V, V) -> V) -> V {
    for _ in 0..V::LANES.ilog2() {
        let [low, high] = vector.zip(vector);
        vector = combine(low, high);
    }
    vector
}

/// Writes the product's left operand as integers within ±127, `stride` apart and padded with zeros
/// to a whole line.
///
/// # Safety
/// `V` is of f32, and the rows are readable and not empty. For each of them, a result and the depth's bytes, rounded up to a whole
/// line, are writable.
pub(crate) unsafe fn quantise<V: Vector>(
    product: &Product<f32>,
    integers: *mut i8,
    stride: usize,
    results: *mut Quantised,
) {
    let (left, depth, first) = (product.left, product.depth, |vector: V| vector.lanes()[0].into_f64() as f32);
    V::enabled(
        #[inline(always)]
        // SAFETY: the lanes are f32, as the rows are. Reads stop at `depth`, and writes at the line that holds it.
        move || unsafe {
            // Two passes, so that the rows' chains of latencies overlap.
            for slot in 0..product.rows {
                let (row, mut largest, mut poison) = (left.at(slot).cast(), V::zero(), V::zero());
                for at in (0..depth).step_by(V::LANES) {
                    let value = V::load_within(row, at, depth);
                    (largest, poison) =
                        (largest.at_least(value.at_least(V::zero() - value)), poison + (value * V::zero()));
                }
                let largest = across(
                    largest + poison,
                    #[inline(always)]
                    |a, b| a.at_least(b) + b * V::zero(),
                );
                results.add(slot).write(Quantised { scale: first(largest) / 127.0, total: 0 });
            }
            for slot in 0..product.rows {
                integers.add(slot * stride + (depth - 1) / LINE * LINE).write_bytes(0, LINE);
                // Adding `magic` rounds to an integer, which then stands in the lowest bits.
                let (result, magic, mut total) = (&mut *results.add(slot), V::constant(12_582_912.0), V::zero());
                let factor = V::constant(if result.scale > 1e-32 { result.scale.recip().into() } else { 0.0 });
                for at in (0..depth).step_by(V::LANES) {
                    let rounded = V::load_within(left.at(slot).cast(), at, depth).mul_add(factor, magic);
                    rounded.store_low_bytes(integers.add(slot * stride + at));
                    total = total + (rounded - magic);
                }
                result.total = first(across(
                    total,
                    #[inline(always)]
                    |a, b| a + b,
                )) as i32;
            }
        },
    );
}
