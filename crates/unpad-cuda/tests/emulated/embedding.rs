//! The lookup, and `max_norm` as the race that it is.

use fastrand::Rng;
use unpad::half::{bf16, f16};
use unpad::ndarray::{Array1, Array2, ArrayD, Axis, array};
use unpad::{Element, EmbeddingOptions, ErrorKind, Real};
use unpad_cuda::{Gpu, Value};

use crate::emulator::{self, Device, SMALL, gpu};
use crate::{random, refused};

fn wide<T: Element>(array: &ArrayD<T>) -> ArrayD<f64> {
    array.mapv(|value| value.widen().into_f64())
}

fn matches_the_cpu<T: Value + Element + PartialEq>(epsilon: f64) {
    let (gpu, mut rng) = (gpu(), Rng::with_seed(1));
    for p in [2.0, 1.0, 0.0, 3.5, 0.5, -1.0, f64::INFINITY, f64::NEG_INFINITY] {
        for max_norm in [None, Some(0.01), Some(2.0)] {
            let width = rng.choice([0, 1, 5, 32, 70]).unwrap();
            let mut expected_table = random(&mut rng, (40, width), |x| T::narrow(Real::from_f64(x)));
            expected_table.row_mut(3).fill(T::default());
            let indices = random(&mut rng, (3, 9), |x| (x.abs() * 40.0) as i32);
            let (before, options) =
                (expected_table.clone(), EmbeddingOptions::default().max_norm(max_norm).norm_type(p));
            let expected = unpad::embedding(indices.view(), expected_table.view_mut(), options).unwrap();

            let mut table = gpu.upload(&before).unwrap();
            let shared = gpu.embedding(&gpu.upload(&indices.mapv(i64::from)).unwrap(), &table, options).unwrap();
            assert_eq!(gpu.download::<T>(&table).unwrap(), before.into_dyn());
            let output = gpu.embedding_in_place(&gpu.upload(&indices).unwrap(), &mut table, options).unwrap();
            assert_eq!(gpu.download::<T>(&output).unwrap(), gpu.download::<T>(&shared).unwrap());
            for (found, expected) in [(output, expected.into_dyn()), (table, expected_table.into_dyn())] {
                let (found, expected) = (wide(&gpu.download::<T>(&found).unwrap()), wide(&expected));
                let close = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= epsilon * b.abs());
                assert!(close && found.shape() == expected.shape(), "{options:?}");
            }
        }
    }
}

#[test]
fn every_type_and_norm_matches_the_cpu() {
    matches_the_cpu::<f64>(1e-14);
    matches_the_cpu::<f32>(f32::EPSILON.into());
    matches_the_cpu::<f16>(f16::EPSILON.into());
    matches_the_cpu::<bf16>(bf16::EPSILON.into());
}

#[test]
fn extreme_rows_neither_overflow_nor_spread() {
    let gpu = gpu();
    let table = gpu.upload(&array![[3e200, 4e200], [f64::NAN, 7.0], [3.0, 4.0]]).unwrap();
    let output = gpu.embedding(&gpu.upload(&[0, 1, 2]).unwrap(), &table, EmbeddingOptions::default().max_norm(1.0));
    let output = gpu.download::<f64>(&output.unwrap()).unwrap();
    assert!((output[[0, 1]] - 0.8).abs() < 1e-12 && (output[[2, 0]] - 0.6).abs() < 1e-7);
    assert!(output[[1, 0]].is_nan() && output[[1, 1]] == 7.0);
}

/// The table after thousands of interleaved repeats of a few wide rows, and whether each was rescaled just once.
fn race(gpu: &Gpu, seed: u64) -> (ArrayD<f32>, bool) {
    let before: Array2<f32> = random(&mut Rng::with_seed(0), (5, 512), |x| x as f32);
    let indices = Array1::from_iter((0..2000).map(|position| position % 4));
    let (mut table, options) = (gpu.upload(&before).unwrap(), EmbeddingOptions::default().max_norm(1.0));
    emulator::seed(seed);
    gpu.embedding_in_place(&gpu.upload(&indices).unwrap(), &mut table, options).unwrap();
    let after = gpu.download::<f32>(&table).unwrap();

    let before = before.mapv(f64::from);
    let mut scales = before.map_axis(Axis(1), |row| 1.0 / (row.dot(&row).sqrt() + 1e-7));
    scales[4] = 1.0;
    let expected = before * scales.insert_axis(Axis(1));
    let once = after.iter().zip(&expected).all(|(&found, expected)| (f64::from(found) - expected).abs() < 1e-7);
    (after, once)
}

#[test]
fn each_row_is_rescaled_once_in_any_order_of_the_blocks() {
    let gpu = gpu();
    let first = race(&gpu, 0);
    assert!(first.1);
    (1..8).for_each(|seed| assert_eq!(race(&gpu, seed), first));
}

#[test]
fn a_kernel_that_only_drops_adjacent_repeats_loses_the_race() {
    let adjacent = "position == 0 || row_named(a, position - 1) != row";
    let naive = Device { edit: ["!(atomicOr(a.flags + row / 32, bit) & bit)", adjacent], ..SMALL }.gpu();
    let runs = Vec::from_iter((0..8).map(|seed| race(&naive, seed)));
    assert!(runs.iter().any(|(_, once)| !once));
    assert!(runs.iter().any(|(table, _)| table != runs[0].0));
}

#[test]
fn a_bad_index_is_found_before_any_row_changes() {
    let (gpu, options) = (gpu(), EmbeddingOptions::default().max_norm(1.0));
    let before = array![[3.0f32, 4.0], [6.0, 8.0]];
    let mut table = gpu.upload(&before).unwrap();
    let mut look_up = |indices, options| gpu.embedding_in_place(&indices, &mut table, options);
    refused(look_up(gpu.upload(&array![[0, 1], [2, 0]]).unwrap(), options), ErrorKind::Index, "input[1, 0] is 2");
    refused(look_up(gpu.upload(&[0, -1i64]).unwrap(), options), ErrorKind::Index, "input[1] is -1");
    refused(look_up(gpu.upload(&[1i64 << 32]).unwrap(), options), ErrorKind::Index, "is 4294967296");
    refused(look_up(gpu.upload(&[0u8]).unwrap(), options), ErrorKind::Argument, "uint8");
    refused(look_up(gpu.upload(&[0]).unwrap(), options.padding_idx(2)), ErrorKind::Argument, "padding_idx is 2");
    assert_eq!(gpu.download::<f32>(&table).unwrap(), before.into_dyn());
}
