//! Instructions in which each column of the result comes from the same column of the operands.

use unpad_model::Function;

use super::{Operands, math};
use crate::activation::{sigmoid, tanh};
use crate::rows::Rows;
use crate::simd::Vector;

/// `columnwise!(operands, [read, ..] -> [write, ..], echo, |[a, ..]| [result, ..])` is [`each_vector`] with its closure
/// inlined. It only compiles in an `unsafe` block, which must meet that function's contract.
macro_rules! columnwise {
    ($operands:expr, $reads:tt -> $writes:tt, $echo:expr, |$values:tt| $results:expr) => {
        $crate::map::columnwise::each_vector::<V, _, _>(
            [$operands.rows, $operands.width],
            $reads,
            $writes,
            $echo,
            #[inline(always)]
            |$values| $results,
        )
    };
}
pub(super) use columnwise;

/// Sets `writes` to `compute` of `reads`, a vector at a time, and `echo` to the last of the writes.
///
/// # Safety
/// Each of them has `rows` rows of `width`. The writes and the echo are this thread's alone. One may be a read too,
/// but does not overlap one otherwise.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops")]
pub(super) unsafe fn each_vector<V: Vector, const READS: usize, const WRITES: usize>(
    [rows, width]: [usize; 2],
    reads: [Rows<V::T>; READS],
    writes: [Rows<V::T>; WRITES],
    echo: Option<Rows<V::T>>,
    compute: impl Fn([V; READS]) -> [V; WRITES],
) {
    V::enabled(
        #[inline(always)]
        // SAFETY: the caller's promise. Whole vectors end within the width, and the last one is cut to it.
        move || unsafe {
            let (mut from, mut to) = ([std::ptr::null_mut(); READS], [std::ptr::null_mut(); WRITES]);
            let mut values = [V::zero(); READS];
            let whole = width / V::LANES * V::LANES;
            for row in 0..rows {
                for index in 0..READS {
                    from[index] = reads[index].at(row);
                }
                for index in 0..WRITES {
                    to[index] = writes[index].at(row);
                }
                let echo = echo.map(
                    #[inline(always)]
                    |echo| echo.at(row),
                );
                let mut at = 0;
                while at < whole {
                    for index in 0..READS {
                        values[index] = V::load(from[index].add(at));
                    }
                    let results = compute(values);
                    for index in 0..WRITES {
                        results[index].store(to[index].add(at));
                    }
                    if let Some(echo) = echo {
                        results[WRITES - 1].store(echo.add(at));
                    }
                    at += V::LANES;
                }
                if whole < width {
                    for index in 0..READS {
                        values[index] = V::load_part(from[index].add(whole), width - whole);
                    }
                    let results = compute(values);
                    for index in 0..WRITES {
                        results[index].store_part(to[index].add(whole), width - whole);
                    }
                    if let Some(echo) = echo {
                        results[WRITES - 1].store_part(echo.add(whole), width - whole);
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
    unsafe { columnwise!(operands, [] -> [operands.writes[0]], None, |[]| [V::constant(value)]) }
}

/// # Safety
/// That of [`each_vector`], for as many reads as `function` takes and one write.
pub(super) unsafe fn apply<V: Vector>(function: Function, operands: &Operands<V::T>) {
    let ([first, second, third, ..], result) = (operands.reads, operands.writes[0]);
    macro_rules! kernel {
        (|$a:ident| $result:expr) => { kernel!([first] [$a] $result) };
        (|$a:ident, $b:ident| $result:expr) => { kernel!([first, second] [$a, $b] $result) };
        (|$a:ident, $b:ident, $c:ident| $result:expr) => { kernel!([first, second, third] [$a, $b, $c] $result) };
        ($reads:tt $values:tt $result:expr) => {
            // SAFETY: the caller's promise; each arm below names as many operands as its function has.
            unsafe { columnwise!(operands, $reads -> [result], operands.echo, |$values| [$result]) }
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
