//! Sigmoid and tanh.
//!
//! With `ε` the number type's epsilon, the relative error of tanh is at most `3ε`, and so is that of the sigmoid for
//! `x >= 0`. Below zero the sigmoid's is at most `(3 + slope * |x|)ε`, until its value is subnormal and becomes 0:
//!
//! | Slope | f32 | f64 |
//! |---|---|---|
//! | With fused multiply-add | 0.01 | 0.16 |
//! | Portable | 0.5 | 0.7 |
//!
//! The slope comes from subtracting a rounded multiple of `ln 2`. A test sweeps both functions.

use std::f64::consts::{LN_2, LOG2_E};

use crate::simd::Vector;

#[inline(always)]
fn within<V: Vector>(x: V, bound: f64) -> V {
    x.at_least(V::constant(-bound)).at_most(V::constant(bound))
}

/// The coefficients of `(exp(r) - 1) / r` for `|r| <= ln(2) / 2`, lowest first. For f32 they are the Taylor series
/// with its next two terms folded in by Chebyshev economisation, for f64 the Taylor series.
const EXP_F32: [f64; 6] = [1.0, 0.5, 0.166_665_77, 0.041_666_47, 0.008_363_12, 0.001_393_36];
const EXP_F64: [f64; 13] = {
    let (mut series, mut degree) = ([1.0; 13], 1);
    while degree < series.len() {
        series[degree] = series[degree - 1] / (degree + 1) as f64;
        degree += 1;
    }
    series
};

/// `exp(factor * x)` as `scale * (1 + rest)`, where `scale` is a power of two that must be a normal number.
///
/// `factor` is plus or minus a power of two, so it folds exactly into the constants.
#[inline(always)]
pub(crate) fn exp_parts<V: Vector>(x: V, factor: f64) -> (V, V) {
    // Adding `magic` rounds to an integer, and leaves that integer plus the exponent's bias in the lowest bits.
    let (series, magic): (&[f64], f64) = if size_of::<V::T>() == 4 {
        (&EXP_F32, 12_582_912.0 + 127.0)
    } else {
        (&EXP_F64, 6_755_399_441_055_744.0 + 1023.0)
    };
    let shifted = x.mul_add(V::constant(factor * LOG2_E), V::constant(magic));
    let reduced = (shifted - V::constant(magic)).mul_add(V::constant(-LN_2 / factor), x);
    let mut power = series.iter().fold(1.0, |power, _| power * factor);
    let mut sum = V::constant(series[series.len() - 1] * power);
    for coefficient in series.iter().rev().skip(1) {
        power /= factor;
        sum = sum.mul_add(reduced, V::constant(coefficient * power));
    }
    (shifted.shift_into_exponent(), sum * reduced)
}

#[inline(always)]
pub(crate) fn sigmoid<V: Vector>(x: V) -> V {
    // At `-limit` the result is subnormal, which the kernels flush to 0.
    let limit = if size_of::<V::T>() == 4 { 88.0 } else { 709.0 };
    let (scale, rest) = exp_parts(x.at_least(V::constant(-limit)).at_most(V::constant(40.0)), -1.0);
    V::one() / scale.mul_add(rest, scale + V::one())
}

#[inline(always)]
pub(crate) fn tanh<V: Vector>(x: V) -> V {
    let (scale, rest) = exp_parts(within(x, 20.0), 2.0);
    let exp_minus_one = scale.mul_add(rest, scale - V::one());
    exp_minus_one / (exp_minus_one + V::constant(2.0))
}
