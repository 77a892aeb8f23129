//! The p-norm of a row, in `f64`, with the same bits whatever the row's stride.

use ndarray::ArrayView1;

use crate::{Element, Real};

/// Independent partial sums, so that the loop vectorises.
const LANES: usize = 8;

/// The sum of `term(|x|)` over a row.
#[inline(always)]
fn sum<T: Element>(row: ArrayView1<T>, term: impl Fn(f64) -> f64) -> f64 {
    let mut lanes = [0.0; LANES];
    let add = |lane: &mut f64, value: &T| *lane += term(value.widen().into_f64().abs());
    if let Some(row) = row.to_slice() {
        let (chunks, rest) = row.as_chunks::<LANES>();
        for chunk in chunks {
            lanes.iter_mut().zip(chunk).for_each(|(lane, value)| add(lane, value));
        }
        lanes.iter_mut().zip(rest).for_each(|(lane, value)| add(lane, value));
    } else {
        row.iter().enumerate().for_each(|(index, value)| add(&mut lanes[index % LANES], value));
    }
    lanes.iter().sum()
}

/// `(Σ |x|^p)^(1/p)` of a non-empty row, as `torch.linalg.vector_norm` defines it: the count of non-zeros for 0, and
/// the largest or smallest magnitude for ±∞. No power overflows on the way.
#[inline(always)]
pub(super) fn norm<T: Element>(row: ArrayView1<T>, p: f64) -> f64 {
    if p == 0.0 {
        return sum(row, |x| f64::from(x != 0.0));
    }
    if p == 1.0 {
        return sum(row, |x| x);
    }
    if p == 2.0 {
        let squares = sum(row, |x| x * x);
        if squares.is_normal() {
            return squares.sqrt();
        }
    }
    // The magnitude whose power is largest, or NaN. Relative to it, every power is at most 1.
    let magnitudes = row.iter().map(|value| value.widen().into_f64().abs());
    let dominant = |best: f64, x: f64| if x.is_nan() || (if p > 0.0 { x > best } else { x < best }) { x } else { best };
    let pivot = magnitudes.reduce(dominant).expect("not empty");
    if p.is_infinite() || pivot == 0.0 || !pivot.is_finite() {
        return pivot;
    }
    pivot * sum(row, |x| (x / pivot).powf(p)).powf(p.recip())
}
