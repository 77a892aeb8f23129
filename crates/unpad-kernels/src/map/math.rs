//! Functions of a vector, besides sigmoid and tanh.
//!
//! `exp`, `expm1`, `log`, `log1p`, `softplus` and `erf` are within 8 units in the last place; a test sweeps them.
//! The others are exact, or the system's.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E};

use num_traits::Float;

use crate::Real;
use crate::activation::exp_parts;
use crate::simd::Vector;

const fn is_f32<V: Vector>() -> bool {
    size_of::<V::T>() == 4
}

/// Defines a function of a vector from one of a lane, which the compiler vectorises where it can.
macro_rules! lanewise {
    ($($visibility:vis $name:ident: |$lane:ident| $result:expr;)*) => {$(
        #[inline(always)]
        $visibility fn $name<V: Vector>(x: V) -> V {
            let lanes = x.lanes();
            V::from_lanes(
                #[inline(always)]
                |index| {
                    let $lane = lanes[index];
                    $result
                },
            )
        }
    )*};
}

/// The bits of `√½` as an f32.
const ROOT_OF_HALF: u32 = 0x3f35_04f3;

lanewise! {
    pub(super) abs: |x| x.abs();
    pub(super) floor: |x| x.floor();
    pub(super) round: |x| Real::from_f64(x.into_f64().round_ties_even());
    pub(super) sqrt: |x| x.sqrt();
    pub(super) sin: |x| x.sin();
    pub(super) cos: |x| x.cos();
    system_log: |x| x.ln();
    system_erf: |x| Real::from_f64(libm::erf(x.into_f64()));
    // An f32 is `mantissa * 2^exponent`, with a mantissa from √½ to √2.
    exponent: |x| bytemuck::cast((bytemuck::cast::<_, u32>(x).wrapping_sub(ROOT_OF_HALF).cast_signed() >> 23) as f32);
    mantissa: |x| bytemuck::cast((bytemuck::cast::<_, u32>(x).wrapping_sub(ROOT_OF_HALF) & 0x7f_ffff) + ROOT_OF_HALF);
}

#[inline(always)]
pub(super) fn pow<V: Vector>(base: V, exponent: V) -> V {
    let (base, exponent) = (base.lanes(), exponent.lanes());
    V::from_lanes(|lane| base[lane].powf(exponent[lane]))
}

/// 1 where `a < b`, else 0.
#[inline(always)]
pub(super) fn less<V: Vector>(a: V, b: V) -> V {
    a.if_at_most(b, b.if_at_most(a, V::zero(), V::one()), V::zero())
}

/// NaN if either is.
#[inline(always)]
pub(super) fn max<V: Vector>(a: V, b: V) -> V {
    b.if_at_most(b, a.at_least(b), b)
}

/// NaN if either is.
#[inline(always)]
pub(super) fn min<V: Vector>(a: V, b: V) -> V {
    b.if_at_most(b, a.at_most(b), b)
}

/// `coefficients`, lowest first, at `x`.
#[inline(always)]
fn polynomial<V: Vector>(x: V, coefficients: &[f64]) -> V {
    let mut sum = V::constant(coefficients[coefficients.len() - 1]);
    for &coefficient in coefficients.iter().rev().skip(1) {
        sum = sum.mul_add(x, V::constant(coefficient));
    }
    sum
}

#[inline(always)]
pub(super) fn exp<V: Vector>(x: V) -> V {
    // Adding `magic` rounds to an integer, and leaves that integer plus the exponent's bias in the lowest bits.
    // `ln(2)` is `high + low`, where `high` is short enough for its multiples to be exact.
    let (limit, magic, high, low) = if is_f32::<V>() {
        (105.0, 12_582_912.0 + 127.0, 0.693_145_751_953_125, LN_2 - 0.693_145_751_953_125)
    } else {
        (750.0, 6_755_399_441_055_744.0 + 1023.0, 0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10)
    };
    let magic = V::constant(magic);
    let x = x.at_least(V::constant(-limit)).at_most(V::constant(limit));
    let power = x.mul_add(V::constant(LOG2_E), magic) - magic;
    let (scale, rest) = exp_parts(power.mul_add(V::constant(-low), power.mul_add(V::constant(-high), x)), 1.0);
    // Two to the whole power need not be a normal number, but two to either half of it is.
    let half = power.mul_add(V::constant(0.5), magic);
    let other_half = power - (half - magic) + magic;
    scale.mul_add(rest, scale) * half.shift_into_exponent() * other_half.shift_into_exponent()
}

#[inline(always)]
pub(super) fn expm1<V: Vector>(x: V) -> V {
    let (scale, rest) = exp_parts(x.at_least(V::constant(-40.0)).at_most(V::one()), 1.0);
    x.if_at_most(V::one(), scale.mul_add(rest, scale - V::one()), exp(x) - V::one())
}

#[inline(always)]
pub(super) fn log<V: Vector>(x: V) -> V {
    if !is_f32::<V>() {
        return system_log(x);
    }
    // ln(m) = 2 atanh((m - 1) / (m + 1))
    let mantissa = mantissa(x);
    let ratio = (mantissa - V::one()) / (mantissa + V::one());
    let series = polynomial(ratio * ratio, &[2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let usual = exponent(x).mul_add(V::constant(LN_2), ratio * series);
    let not_positive = V::zero().if_at_most(x, V::constant(f64::NEG_INFINITY), V::constant(f64::NAN));
    x.if_at_most(V::zero(), not_positive, x.if_at_most(V::constant(f32::MAX.into()), usual, x))
}

#[inline(always)]
pub(super) fn log1p<V: Vector>(x: V) -> V {
    // What rounding took from the sum, times the logarithm's slope. It is NaN where the logarithm is not finite.
    let sum = x + V::one();
    let correction = (x - (sum - V::one())) / sum;
    log(sum) + correction.if_at_most(correction, correction, V::zero())
}

#[inline(always)]
pub(super) fn softplus<V: Vector>(x: V) -> V {
    x.at_least(V::zero()) + log1p(exp(V::zero() - abs(x)))
}

#[inline(always)]
pub(super) fn erf<V: Vector>(x: V) -> V {
    if !is_f32::<V>() {
        return system_erf(x);
    }
    const TAYLOR: [f64; 10] = {
        let (mut series, mut term, mut n) = ([0.0; 10], FRAC_2_SQRT_PI, 0);
        while n < series.len() {
            series[n] = term / (2 * n + 1) as f64;
            n += 1;
            term /= -(n as f64);
        }
        series
    };
    // Abramowitz and Stegun, formula 7.1.26.
    const TAIL: [f64; 6] = [0.0, 0.254_829_592, -0.284_496_736, 1.421_413_741, -1.453_152_027, 1.061_405_429];
    let (size, square) = (abs(x), x * x);
    let t = V::one() / size.mul_add(V::constant(0.327_591_1), V::one());
    let far = V::one() - polynomial(t, &TAIL) * exp(V::zero() - square);
    size.if_at_most(V::one(), x * polynomial(square, &TAYLOR), x.if_at_most(V::zero(), V::zero() - far, far))
}
