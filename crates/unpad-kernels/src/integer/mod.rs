//! Weights in 8 bits, and their product with rows that are quantised on the fly.
//!
//! A weight is `(integer - zero_point) * scale`, with one grid for each output column. Each row of the left operand
//! gets a symmetric scale of its own, and the integer sums are exact, so no result depends on the batch.

mod block;
mod dot;
mod quantise;
mod spill;
#[cfg(test)]
mod tests;
mod tile;

use crate::product::{Product, Runs};
use crate::simd::Vector;
use crate::{Buffer, Level, Stop};

/// Columns in a panel, as for f32.
const LANES: usize = 16;
/// Successive terms that one lane multiplies at once.
const QUAD: usize = 4;
/// The longest sum: half of what 32 bits can hold, so that a block of quantised rows stays small on the stack.
pub const MAX_INTEGER_DEPTH: usize = 1 << 15;

/// The scale and zero point of each row of a matrix that was quantised before.
pub type Grid<'a> = (&'a [f32], &'a [i8]);

/// `[depth, lines * LANES]`
pub(crate) struct Integers {
    /// `[lines, stride]`, each line `[depth / QUAD, LANES, QUAD]`. Padding is met by zeros, or not stored.
    panels: Buffer<i8>,
    stride: usize,
    /// `[lines * LANES]`
    scales: Buffer<f32>,
    /// `[lines * LANES]`, on the scale of what `panels` holds.
    zero_points: Buffer<i32>,
    kernel: dot::Kernel,
}

/// The grid that `row` lies on already, or else the symmetric one that covers it.
fn grid_of(row: &[f32], known: Option<(f32, i8)>) -> (f32, i8) {
    let lies_on = |&(scale, zero_point): &(f32, i8)| {
        row.iter()
            .all(|&weight| (f32::from(round(weight, scale, zero_point)) - f32::from(zero_point)) * scale == weight)
    };
    known.filter(lies_on).unwrap_or_else(|| (largest(row) / 127.0, 0))
}

fn round(weight: f32, scale: f32, zero_point: i8) -> i8 {
    ((weight / scale).round() + f32::from(zero_point)) as i8
}

/// The largest magnitude, or NaN if a value is not finite.
fn largest(values: &[f32]) -> f32 {
    let largest = f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())));
    if largest.is_finite() { largest } else { f32::NAN }
}

impl Integers {
    /// From row-major `[width, depth]`.
    pub fn new(values: &[f32], shape: [usize; 2], grid: Option<Grid>) -> Result<Self, Stop> {
        Self::with_kernel(values, shape, grid, dot::Kernel::best(crate::level().unwrap_or(Level::Portable)))
    }

    fn with_kernel(
        values: &[f32],
        [width, depth]: [usize; 2],
        grid: Option<Grid>,
        kernel: dot::Kernel,
    ) -> Result<Self, Stop> {
        assert!(depth <= MAX_INTEGER_DEPTH);
        let (pitch, stride) = (width.next_multiple_of(LANES), (depth.div_ceil(QUAD) | 1) * LANES * QUAD);
        let mut all = Self {
            panels: Buffer::zeroed(pitch / LANES * stride)?,
            stride,
            scales: Buffer::zeroed(pitch)?,
            zero_points: Buffer::zeroed(pitch)?,
            kernel,
        };
        let offset = if all.kernel.unsigned { 128 } else { 0 };
        for column in 0..width {
            let row = &values[column * depth..][..depth];
            let known = grid.and_then(|(scales, zero_points)| Some((*scales.get(column)?, *zero_points.get(column)?)));
            let (scale, zero_point) = grid_of(row, known);
            (all.scales[column], all.zero_points[column]) = (scale, i32::from(zero_point) + offset);
            let panel = &mut all.panels[column / LANES * stride + column % LANES * QUAD..];
            for (k, &weight) in row.iter().enumerate() {
                panel[k / QUAD * LANES * QUAD + k % QUAD] = round(weight, scale, zero_point).wrapping_add(offset as i8);
            }
        }
        Ok(all)
    }

    /// Computes these `runs` of the lines of `product`, whose right operand this is. Its rows are quantised only once.
    ///
    /// # Safety
    /// `product` is valid for each run, and has rows and terms, and the rows of its `out` and `start` are padded to
    /// whole lines. `V` is of f32.
    pub unsafe fn multiply<V: Vector>(&self, product: &Product<f32>, runs: Runs) {
        // SAFETY: the product is valid and padded, and `V` is of f32.
        unsafe { block::multiply(self, product, quantise::quantise::<V>, runs) }
    }
}
