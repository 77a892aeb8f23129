//! Instructions in which each column of the result comes from the same column of the operands.

use unpad_model::Function;

use super::{Operands, math};
use crate::activation::{sigmoid, tanh};
use crate::simd::Vector;

/// `columnwise!(operands, [2, 0] -> [1], |[a, b]| [a + b])` computes write 1 from reads 2 and 0, a vector at a time.
/// It only compiles in an `unsafe` block, which must meet the contract of [`each_vector`].
macro_rules! columnwise {
    ($operands:expr, $reads:tt -> $writes:tt, |$values:tt| $results:expr) => {
        $crate::map::columnwise::each_vector::<V, _, _>(
            $operands,
            $reads,
            $writes,
            #[inline(always)]
            |$values| $results,
        )
    };
}
pub(super) use columnwise;

/// Sets these `writes` of `operands` to `compute` of these `reads`, which are indices into its two lists.
///
/// # Safety
/// Each of them has `operands.rows` rows of `operands.width`. The writes are this thread's alone.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops")]
pub(super) unsafe fn each_vector<V: Vector, const READS: usize, const WRITES: usize>(
    operands: &Operands<V::T>,
    reads: [usize; READS],
    writes: [usize; WRITES],
    compute: impl Fn([V; READS]) -> [V; WRITES],
) {
    V::enabled(
        #[inline(always)]
        // SAFETY: the caller's promise. Whole vectors end within the width, and the last one is cut to it.
        move || unsafe {
            let whole = operands.width / V::LANES * V::LANES;
            let rest = operands.width - whole;
            let (reads, writes) =
                (reads.map(|index| operands.reads[index]), writes.map(|index| operands.writes[index]));
            for row in 0..operands.rows {
                let (from, to) = (reads.map(|rows| rows.at(row)), writes.map(|rows| rows.at(row)));
                let mut values = [V::zero(); READS];
                let mut at = 0;
                while at < whole {
                    for index in 0..READS {
                        values[index] = V::load(from[index].add(at));
                    }
                    let results = compute(values);
                    for index in 0..WRITES {
                        results[index].store(to[index].add(at));
                    }
                    at += V::LANES;
                }
                if rest > 0 {
                    for index in 0..READS {
                        values[index] = V::load_part(from[index].add(whole), rest);
                    }
                    let results = compute(values);
                    for index in 0..WRITES {
                        results[index].store_part(to[index].add(whole), rest);
                    }
                }
            }
        },
    );
}

/// # Safety
/// The one write has `operands.rows` rows of `operands.width`, and is this thread's alone.
pub(super) unsafe fn fill<V: Vector>(value: f64, operands: &Operands<V::T>) {
    // SAFETY: the caller's promise.
    unsafe { columnwise!(operands, [] -> [0], |[]| [V::constant(value)]) }
}

/// # Safety
/// That of [`each_vector`], for as many reads as `function` takes and one write.
pub(super) unsafe fn apply<V: Vector>(function: Function, operands: &Operands<V::T>) {
    macro_rules! kernel {
        (|$a:ident| $result:expr) => { kernel!([0] [$a] $result) };
        (|$a:ident, $b:ident| $result:expr) => { kernel!([0, 1] [$a, $b] $result) };
        (|$a:ident, $b:ident, $c:ident| $result:expr) => { kernel!([0, 1, 2] [$a, $b, $c] $result) };
        ($reads:tt $values:tt $result:expr) => {
            // SAFETY: the caller's promise; each arm below names as many operands as its function has.
            unsafe { columnwise!(operands, $reads -> [0], |$values| [$result]) }
        };
    }
    match function {
        Function::Identity => kernel!(|a| a),
        Function::Neg => kernel!(|a| a * V::constant(-1.0)),
        Function::Abs => kernel!(|a| math::abs(a)),
        Function::Sign => kernel!(|a| math::less(V::zero(), a) - math::less(a, V::zero())),
        Function::Floor => kernel!(|a| math::floor(a)),
        Function::Round => kernel!(|a| math::round(a)),
        Function::Sqrt => kernel!(|a| math::sqrt(a)),
        Function::Exp => kernel!(|a| math::exp(a)),
        Function::Expm1 => kernel!(|a| math::expm1(a)),
        Function::Log => kernel!(|a| math::log(a)),
        Function::Log1p => kernel!(|a| math::log1p(a)),
        Function::Sin => kernel!(|a| math::sin(a)),
        Function::Cos => kernel!(|a| math::cos(a)),
        Function::Erf => kernel!(|a| math::erf(a)),
        Function::Sigmoid => kernel!(|a| sigmoid(a)),
        Function::Tanh => kernel!(|a| tanh(a)),
        Function::Relu => kernel!(|a| a.at_least(V::zero())),
        Function::Softplus => kernel!(|a| math::softplus(a)),
        Function::Add => kernel!(|a, b| a + b),
        Function::Sub => kernel!(|a, b| a - b),
        Function::Mul => kernel!(|a, b| a * b),
        Function::Div => kernel!(|a, b| a / b),
        Function::Pow => kernel!(|a, b| math::pow(a, b)),
        Function::Max | Function::AtLeast => kernel!(|a, b| math::max(a, b)),
        Function::Min | Function::AtMost => kernel!(|a, b| math::min(a, b)),
        Function::Less => kernel!(|a, b| math::less(a, b)),
        Function::LessEqual => kernel!(|a, b| a.if_at_most(b, V::one(), V::zero())),
        Function::Equal => kernel!(|a, b| a.if_at_most(b, b.if_at_most(a, V::one(), V::zero()), V::zero())),
        Function::MulAdd => kernel!(|a, b, c| a.mul_add(b, c)),
        Function::Select => kernel!(|a, b, c| math::abs(a).if_at_most(V::zero(), c, b)),
        _ => unreachable!("{function:?} has no kernel"),
    }
}
