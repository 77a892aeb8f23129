//! Every 8-bit kernel against a scalar one, bit for bit, on seeded shapes.

use super::dot::Kernel;
use super::*;
use crate::kernels::Kernels;
use crate::product::Right;
use crate::product::tests::{Case, Dice};

/// A row's scale and integers.
fn quantised(level: Level, row: &[f32]) -> (f32, Vec<i32>) {
    let scale = largest(row) / 127.0;
    let integer = |&value: &f32| match level {
        Level::Portable => (value * scale.recip()).round_ties_even() as i32,
        _ => (f64::from(value) * f64::from(scale.recip())).round_ties_even() as i32,
    };
    (scale, Vec::from_iter(row.iter().map(integer)))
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
        for (index, kernel) in
            Kernel::available(level).chain((level == Level::Portable).then_some(Kernel::AMX_MODEL)).enumerate()
        {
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
