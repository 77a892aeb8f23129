//! Every 8-bit kernel against a scalar one, bit for bit, on seeded shapes.

use super::dot::Kernel;
use super::*;
use crate::kernels::Kernels;
use crate::product::tests::{Case, Dice};
use crate::product::{Order, Right};
use crate::rows::Rows;

/// A row's scale and integers.
fn quantised(level: Level, row: &[f32]) -> (f32, Vec<i32>) {
    let scale = largest(row) / 127.0;
    let integer = |&value: &f32| match level {
        Level::Portable => (value * scale.recip()).round_ties_even() as i32,
        _ => (f64::from(value) * f64::from(scale.recip())).round_ties_even() as i32,
    };
    (scale, Vec::from_iter(row.iter().map(integer)))
}

/// Those of `level`, and with the portable one the models of those that this CPU may lack.
fn kernels(level: Level) -> impl Iterator<Item = Kernel> {
    let models = [Kernel::AMX_MODEL].into_iter();
    #[cfg(target_arch = "x86_64")]
    let models = models.chain(Kernel::avx512_model());
    Kernel::available(level).chain(models.filter(move |_| level == Level::Portable))
}

fn check(dice: &mut Dice, level: Level, kernel: Kernel, case: Case<f32>, name: &str) {
    let (depth, width) = (case.depth, case.width);
    // The ends of the range are common, since sums in 16 bits could saturate there.
    let mut integer = || [i8::MIN, i8::MAX, dice.below(256) as i8][dice.below(3)];
    let integers = Vec::from_iter((0..width * depth).map(|_| integer()));
    let zero_points = Vec::from_iter((0..width).map(|_| integer()));
    let scales = Vec::from_iter((0..width).map(|_| 1.5 + dice.number::<f32>()));
    let steps = |column: usize, k: usize| i32::from(integers[column * depth + k]) - i32::from(zero_points[column]);
    let value = |index: usize| steps(index / depth, index % depth) as f32 * scales[index / depth];
    let values = Vec::from_iter((0..width * depth).map(value));
    let weights = Integers::with_kernel(&values, [width, depth], Some((&scales, &zero_points)), kernel).unwrap();

    let left = Vec::from_iter(case.left().iter().map(|row| quantised(level, row)));
    let scalar = |start: Option<f32>, row: usize, column: usize| {
        let (start, (scale, integers)) = (start.unwrap_or(0.0), &left[row]);
        let exact = || (0..depth).map(|k| integers[k] * steps(column, k)).sum::<i32>();
        if column < width && depth > 0 { start + exact() as f32 * (scale * scales[column]) } else { start }
    };
    // SAFETY: `check` sizes the other operands for these weights, which outlive the call, and pads the rows.
    let multiply = |product: &Product<f32>| unsafe { (Kernels::at(level).multiply)(product) };
    case.check(dice, Right::Integers(&raw const weights), multiply, scalar, name);
}

#[test]
fn every_kernel_has_the_bits_of_the_scalar_product() {
    for level in Level::ALL.into_iter().filter(|level| level.is_available()) {
        for (index, kernel) in kernels(level).enumerate() {
            for seed in 0..100 {
                let dice = &mut Dice::new(seed);
                let case = match seed {
                    0 => Case::sized(dice, [3, MAX_INTEGER_DEPTH, 5], true, false),
                    1 => Case::sized(dice, [300, 500, 17], true, false),
                    _ => Case::new(dice, true, false),
                };
                check(dice, level, kernel, case, &format!("{level:?}, kernel {index}, seed {seed}"));
            }
        }
    }
}

/// A quantised row is then all ±127, and the weights are the largest: without VNNI, a term of every pair spills.
#[test]
fn saturated_rows_of_the_greatest_depth_have_exact_sums() {
    let (depth, signs) = (MAX_INTEGER_DEPTH, [1.0f32, -1.0, 1.0]);
    let left = Vec::from_iter(signs.iter().flat_map(|&sign| vec![127.0 * sign; depth]));
    for level in Level::ALL.into_iter().filter(|level| level.is_available()) {
        for kernel in kernels(level) {
            let weights = Integers::with_kernel(&vec![127.0; depth], [1, depth], None, kernel).unwrap();
            let mut out = [[f32::NAN; LANES]; 3];
            let product = Product {
                rows: signs.len(),
                depth,
                lines: 0..1,
                columns: LANES,
                left: Rows::strided(left.as_ptr(), depth),
                transposed: false,
                right: Right::Integers(&raw const weights),
                start: None,
                out: Rows::strided(out.as_mut_ptr().cast::<f32>(), LANES),
                order: Order::FirstLast,
                rounds: false,
            };
            // SAFETY: the operands have these sizes, and the result's rows are a whole line.
            unsafe { (Kernels::at(level).multiply)(&product) };
            assert_eq!(out.map(|row| row[0]), signs.map(|sign| sign * (127 * 127 * depth) as f32), "{level:?}");
        }
    }
}
