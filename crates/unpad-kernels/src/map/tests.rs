//! Each map kernel against a scalar one in f64, on seeded shapes and on every level.

use unpad_model::Function::{self, *};
use unpad_model::program::{Body, arity};

use super::*;
use crate::product::tests::{Dice, Table};
use crate::simd::FloatMode;
use crate::{Level, Real};

const FUNCTIONS: [Function; 32] = [
    Identity, Neg, Abs, Sign, Floor, Round, Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Erf, Sigmoid, Tanh, Relu, Softplus,
    Add, Sub, Mul, Div, Pow, Max, Min, AtLeast, AtMost, Less, LessEqual, Equal, MulAdd, Select,
];
/// What a kernel must leave in the columns beside its result.
const GAP: f64 = -77.0;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn scalar(function: Function, operands: &[f64]) -> f64 {
    let [a, b, c] = [0, 1, 2].map(|index| operands.get(index).copied().unwrap_or(0.0));
    let unless_nan = |value: f64| if a.is_nan() || b.is_nan() { f64::NAN } else { value };
    match function {
        Identity => a,
        Neg => -a,
        Abs => a.abs(),
        Sign => f64::from(a > 0.0) - f64::from(a < 0.0),
        Floor => a.floor(),
        Round => a.round_ties_even(),
        Sqrt => a.sqrt(),
        Exp => a.exp(),
        Expm1 => a.exp_m1(),
        Log => a.ln(),
        Log1p => a.ln_1p(),
        Sin => a.sin(),
        Cos => a.cos(),
        Erf => libm::erf(a),
        Sigmoid => sigmoid(a),
        Tanh => a.tanh(),
        Relu => unless_nan(a.max(0.0)),
        Softplus => unless_nan(a.max(0.0) + (-a.abs()).exp().ln_1p()),
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Pow => a.powf(b),
        Max | AtLeast => unless_nan(a.max(b)),
        Min | AtMost => unless_nan(a.min(b)),
        Less => (a < b).into(),
        LessEqual => (a <= b).into(),
        Equal => (a == b).into(),
        MulAdd => a * b + c,
        Select => [b, c][usize::from(a == 0.0)],
        _ => panic!("{function:?} has no scalar form"),
    }
}

/// An instruction's shape: `reads` operands of `source_width`, and `writes` results of `width`.
#[derive(Clone, Copy)]
struct Shape {
    rows: usize,
    reads: usize,
    source_width: usize,
    writes: usize,
    width: usize,
}

/// Runs `op` on numbers from `draw`, and hands each row's operands and results to `check`.
fn run_on<T: Real>(
    op: &Op,
    Shape { rows, reads, source_width, writes, width }: Shape,
    dice: &mut Dice,
    mut draw: impl FnMut(&mut Dice) -> f64,
    check: impl Fn(&[Vec<f64>], &[Vec<f64>], Level),
) {
    let gap = T::from_f64(GAP);
    let source = |_| Table::new(dice, [rows, source_width], T::nan(), |dice| T::from_f64(draw(dice)));
    let mut sources = Vec::from_iter((0..reads).map(source));
    for level in Level::ALL.into_iter().filter(|level| level.is_available()) {
        let mut results = Vec::from_iter((0..writes).map(|_| Table::new(dice, [rows, width + 1], gap, |_| gap)));
        let mut operands = Operands { rows, width, source_width, results: writes, ..Operands::none() };
        let mut echo = results[0].clone();
        operands.echo = (matches!(op, Op::Apply(_) | Op::Body(_)) && dice.coin()).then(|| echo.rows(dice.coin()));
        operands.reads.iter_mut().zip(&mut sources).for_each(|(rows, table)| *rows = table.rows(dice.coin()));
        operands.writes.iter_mut().zip(&mut results).for_each(|(rows, table)| *rows = table.rows(dice.coin()));
        let mode = FloatMode::flushing();
        // SAFETY: the tables have the shape that `op` takes.
        unsafe { (Kernels::<T>::at(level).execute)(op, &operands) };
        drop(mode);
        for row in 0..rows {
            let of = |tables: &[Table<T>], width| {
                Vec::from_iter(
                    tables.iter().map(|table| Vec::from_iter((0..width).map(|at| table.get(row, at).into_f64()))),
                )
            };
            assert!(results.iter().all(|table| table.get(row, width) == gap), "{op:?} writes past its row");
            let echoed =
                |at| echo.get(row, at).into_f64().to_bits() == results[writes - 1].get(row, at).into_f64().to_bits();
            assert!(operands.echo.is_none() || (0..=width).all(echoed), "{op:?} has a wrong echo");
            check(&of(&sources, source_width), &of(&results, width), level);
        }
    }
}

/// Within `ulps` units in the last place of the larger of `expected` and `scale`. What is subnormal in `T` may be 0.
fn is_close<T: Real>(actual: f64, expected: f64, ulps: f64, scale: f64) -> bool {
    let rounded = T::from_f64(expected).into_f64();
    let allowed = ulps * T::epsilon().into_f64() * expected.abs().max(scale) + 2.0 * T::min_positive_value().into_f64();
    actual == rounded
        || (actual.is_nan() && expected.is_nan())
        || (rounded.is_finite() && (actual - expected).abs() <= allowed)
}

fn columnwise_shape(dice: &mut Dice, reads: usize, writes: usize) -> Shape {
    let width = dice.size(&[4, 20, 70]);
    Shape { rows: dice.size(&[5]), reads, source_width: width, writes, width }
}

/// Numbers of every size, ties, and the special ones.
fn any_number(dice: &mut Dice) -> f64 {
    const SPECIAL: [f64; 12] =
        [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.0, 1e30, -1e30, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    match dice.below(6) {
        0 => SPECIAL[dice.below(SPECIAL.len())],
        1 => dice.number::<f64>() * 10f64.powi(dice.below(40) as i32 - 30),
        2 => dice.number::<f64>() * [90.0, 750.0][dice.below(2)],
        _ => dice.number::<f64>() * 4.0,
    }
}

fn functions<T: Real>() {
    for (function, seed) in FUNCTIONS.into_iter().flat_map(|function| (0..150).map(move |seed| (function, seed))) {
        let dice = &mut Dice::new(seed);
        let shape = columnwise_shape(dice, arity(function), 1);
        run_on::<T>(&Op::Apply(function), shape, dice, any_number, |sources, results, level| {
            for (column, &actual) in results[0].iter().enumerate() {
                let operands = Vec::from_iter(sources.iter().map(|source| source[column]));
                let expected = scalar(function, &operands);
                let (ulps, scale) = match function {
                    Exp | Expm1 | Log | Log1p | Softplus | Erf | Tanh => (8.0, 0.0),
                    // Its tail has a bound of its own, which the engine's tests sweep.
                    Sigmoid => (8.0, 1.0),
                    // The product may be rounded before the sum, and so overflow where the sum would not.
                    MulAdd if !T::from_f64(operands[0] * operands[1]).is_finite() => continue,
                    MulAdd => (1.0, (operands[0] * operands[1]).abs()),
                    _ => (1.0, 0.0),
                };
                let is_right = is_close::<T>(actual, expected, ulps, scale);
                assert!(is_right, "{function:?}{operands:?} is {actual:e}, not {expected:e}, on {level:?}");
            }
        });
    }
}

#[test]
fn every_function_is_its_scalar_one() {
    functions::<f32>();
    functions::<f64>();
}

fn scalar_body(body: Body, operands: &[f64]) -> Vec<f64> {
    match (body, operands) {
        (Body::Lstm, &[i, f, g, o, c]) => {
            let next_c = sigmoid(f) * c + sigmoid(i) * g.tanh();
            vec![sigmoid(i), sigmoid(f), g.tanh(), sigmoid(o), next_c, sigmoid(o) * next_c.tanh()]
        }
        (Body::LstmGradient, &[i, f, g, o, c, later_dc, dh]) => {
            let squashed = (f * c + i * g).tanh();
            let dc = later_dc + dh * o * (1.0 - squashed * squashed);
            let slope = |gate: f64| gate * (1.0 - gate);
            vec![dc * g * slope(i), dc * c * slope(f), dc * i * (1.0 - g * g), dh * squashed * slope(o), dc * f]
        }
        (Body::Gru, &[r, z, recurrent_n, input_n, h]) => {
            let n = (input_n + sigmoid(r) * recurrent_n).tanh();
            vec![sigmoid(r), sigmoid(z), n, (1.0 - sigmoid(z)) * n + sigmoid(z) * h]
        }
        (Body::GruGradient, &[r, z, n, recurrent_n, h, dh]) => {
            let dn = dh * (1.0 - z) * (1.0 - n * n);
            vec![dn * recurrent_n * r * (1.0 - r), dh * (h - n) * z * (1.0 - z), dn * r, dn, dh * z]
        }
        _ => panic!("{body:?} does not take {} operands", operands.len()),
    }
}

fn bodies<T: Real>() {
    for (body, reads) in [(Body::Lstm, 5), (Body::LstmGradient, 7), (Body::Gru, 5), (Body::GruGradient, 6)] {
        for seed in 0..50 {
            let dice = &mut Dice::new(seed);
            let left_out = if dice.coin() { body.gates() } else { 0 };
            let shape = columnwise_shape(dice, reads, body.parts() - left_out);
            run_on::<T>(&Op::Body(body), shape, dice, Dice::number, |sources, results, level| {
                for column in 0..shape.width {
                    let expected = scalar_body(body, &Vec::from_iter(sources.iter().map(|source| source[column])));
                    for (part, expected) in expected.into_iter().skip(left_out).enumerate() {
                        let is_right = is_close::<T>(results[part][column], expected, 8.0, 1.0);
                        assert!(is_right, "part {part} of {body:?}, seed {seed}, on {level:?}");
                    }
                }
            });
        }
    }
}

#[test]
fn every_body_is_its_equations() {
    bodies::<f32>();
    bodies::<f64>();
}

fn within_rows<T: Real>() {
    for seed in 0..200 {
        let dice = &mut Dice::new(seed);
        let (groups, size, from_last) = (dice.size(&[1, 4]), dice.size(&[3, 20, 100]), dice.coin());
        let whole = groups * size;
        let picks: std::sync::Arc<[usize]> = (0..dice.size(&[30])).map(|_| dice.below(whole)).collect();
        let running = |row: &[f64], at: usize| {
            let first = at / size * size;
            if from_last { &row[at..first + size] } else { &row[first..=at] }.iter().sum()
        };
        let largest =
            |row: &[f64], at: usize| row[at * size..][..size].iter().fold(f64::MIN, |a, &b| scalar(Max, &[a, b]));
        let scattered =
            |row: &[f64], at: usize| picks.iter().zip(row).filter(|pair| *pair.0 == at).map(|pair| pair.1).sum();
        type Scalar<'a> = &'a dyn Fn(&[f64], usize) -> f64;
        let cases: [(Op, usize, usize, Scalar); 7] = [
            (Op::Constant(0.25.into()), 1, whole, &|_, _| 0.25),
            (Op::Sum, whole, groups, &|row, at| row[at * size..][..size].iter().sum()),
            (Op::Largest, whole, groups, &largest),
            (Op::Spread, groups, whole, &|row, at| row[at / size]),
            (Op::Cumsum { groups, from_last }, whole, whole, &running),
            (Op::Gather(picks.clone()), whole, picks.len(), &|row, at| row[picks[at]]),
            (Op::Scatter(picks.clone()), picks.len(), whole, &scattered),
        ];
        // Whole numbers, so that every sum is exact. Most are negative, so that a zero in a spare lane would show.
        let draw = |dice: &mut Dice| if dice.below(300) == 0 { f64::NAN } else { dice.below(100) as f64 - 98.0 };
        for (op, source_width, width, expected) in cases {
            let shape = Shape { rows: dice.size(&[4]), reads: 1, source_width, writes: 1, width };
            run_on::<T>(&op, shape, dice, draw, |sources, results, level| {
                for (at, &actual) in results[0].iter().enumerate() {
                    assert!(
                        is_close::<T>(actual, expected(&sources[0], at), 0.0, 0.0),
                        "{op:?}, seed {seed}, on {level:?}"
                    );
                }
            });
        }
    }
}

#[test]
fn every_operation_within_a_row_is_its_scalar_one() {
    within_rows::<f32>();
    within_rows::<f64>();
}

#[test]
fn sums_of_rows_are_their_scalar_ones() {
    for (seed, level) in (0..100).flat_map(|seed| Level::ALL.map(|level| (seed, level))) {
        let (dice, kernels) = (&mut Dice::new(seed), Kernels::<f32>::at(level));
        let (rows, width) = (dice.size(&[9]), dice.size(&[5, 150]));
        let columns = dice.below(width)..width;
        let whole_number = |dice: &mut Dice| dice.below(9) as f32 - 4.0;
        let [mut a, mut b] = [(); 2].map(|()| Table::new(dice, [rows, width], f32::NAN, whole_number));
        let (mut sum, mut totals) = (Table::new(dice, [rows, width + 1], 7.0, |_| 7.0), vec![7.0; width + 1]);
        // SAFETY: every table has these rows and columns.
        let magnitude = unsafe {
            (kernels.add)(sum.rows(dice.coin()), a.rows(dice.coin()), Some(b.rows(false)), rows, columns.clone());
            (kernels.add_column_sums)(totals.as_mut_ptr(), a.rows(dice.coin()), rows, columns.clone());
            (kernels.magnitude)(a.rows(dice.coin()), rows, columns.clone())
        };

        let down = |column: usize| Vec::from_iter((0..rows).map(|row| a.get(row, column)));
        assert_eq!(magnitude, columns.clone().flat_map(down).map(f32::abs).sum::<f32>());
        for (column, &total) in totals.iter().enumerate() {
            let is_own = columns.contains(&column);
            assert_eq!(total, 7.0 + if is_own { down(column).iter().sum() } else { 0.0 });
            for row in 0..rows {
                assert_eq!(sum.get(row, column), if is_own { a.get(row, column) + b.get(row, column) } else { 7.0 });
            }
        }
    }
}

#[test]
#[cfg(debug_assertions)]
#[should_panic(expected = "is outside")]
fn a_debug_build_sees_a_part_that_overruns_its_area() {
    let block = [0.0f32; 64];
    crate::rows::Area::strided(block.as_ptr(), 16, [2, 16]).part(1..3, 0..16);
}
