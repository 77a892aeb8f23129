//! Packing and reversal only move bits, so they must equal the CPU's exactly.

use std::fmt::Debug;

use fastrand::Rng;
use unpad::half::f16;
use unpad::ndarray::{Array, array};
use unpad::{ErrorKind, Layout, Padding};
use unpad_cuda::{DType, Tensor, Value};
use unpad_model::layout::Placement;

use crate::emulator::gpu;
use crate::{all_forms, random, refused};

fn rearranges<T: Value + PartialEq + Debug + Send + Sync>(make: fn(f64) -> T) {
    let (gpu, mut rng) = (gpu(), Rng::with_seed(1));
    for case in 0..12 {
        let lengths = Vec::from_iter((0..case).map(|_| rng.usize(..case)));
        let row = Vec::from_iter((0..rng.usize(..3)).map(|_| rng.choice([0, 1, 2, 3, 4, 4, 16]).unwrap()));
        let padding = if rng.bool() { Padding::Right(make(0.75)) } else { Padding::Left(make(0.75)) };
        for from in all_forms(&lengths, rng.usize(..3)) {
            let input = random(&mut rng, Vec::from_iter(from.leading_axes().chain(row.clone())), make);
            for to in all_forms(&lengths, rng.usize(..3)) {
                let output = gpu.rearrange(&gpu.upload(&input).unwrap(), &from, &to, padding).unwrap();
                let expected = unpad::rearrange(input.view(), &from, &to, padding).unwrap();
                assert_eq!(gpu.download::<T>(&output).unwrap(), expected, "{from:?} to {to:?}");
            }
        }
    }
}

#[test]
fn every_form_converts_to_every_other() {
    rearranges(|x| x > 0.0);
    rearranges(f16::from_f64);
    rearranges(|x| x as f32);
    rearranges(|x| (x * 1e18) as i64);
}

#[test]
fn the_indices_of_a_packed_batch_are_honoured() {
    let gpu = gpu();
    let ties_reversed = Layout::packed(4, &[2, 2], Some(&[1, 0, 2]), None).unwrap();
    let (data, padded) = (gpu.upload(&array![1, 2, 3, 4]).unwrap(), ties_reversed.to_padded(true, None).unwrap());
    let output = gpu.rearrange(&data, &ties_reversed, &padded, Padding::Right(-1)).unwrap();
    assert_eq!(gpu.download::<i32>(&output).unwrap(), array![[2, 4], [1, 3], [-1, -1]].into_dyn());
    let again = gpu.rearrange(&output, &padded, &ties_reversed, Padding::Right(0)).unwrap();
    assert_eq!(gpu.download::<i32>(&again).unwrap(), array![1, 2, 3, 4].into_dyn());
}

fn reverses<T: Value + PartialEq + Debug + Send + Sync>(make: fn(f64) -> T) {
    let (gpu, mut rng) = (gpu(), Rng::with_seed(2));
    for _ in 0..60 {
        let shape = Vec::from_iter((0..rng.usize(2..7)).map(|_| rng.choice([0, 1, 2, 2, 3, 3, 4, 4, 5, 8]).unwrap()));
        let seq_axis = rng.usize(..shape.len());
        let batch_axis = (seq_axis + rng.usize(1..shape.len())) % shape.len();
        let lengths = Vec::from_iter((0..shape[batch_axis]).map(|_| rng.usize(..=shape[seq_axis])));
        let (seq_axis, batch_axis) = (seq_axis as isize - shape.len() as isize, batch_axis as isize);
        let input = random(&mut rng, shape, make);
        let output = gpu.reverse_sequence(&gpu.upload(&input).unwrap(), &lengths, seq_axis, batch_axis).unwrap();
        let expected = unpad::reverse_sequence(input.view(), &lengths, seq_axis, batch_axis).unwrap();
        assert_eq!(gpu.download::<T>(&output).unwrap(), expected);
    }
}

#[test]
fn reversal_takes_any_rank_and_axes() {
    reverses(|x| (x * 100.0) as i8);
    reverses(|x| x as f32);
    reverses(|x| x);
}

#[test]
fn a_grid_too_small_for_the_array_loops() {
    let (gpu, mut rng) = (gpu(), Rng::with_seed(3));
    let input = random(&mut rng, (300, 2, 151), |x| x as f32);
    let output = gpu.reverse_sequence(&gpu.upload(&input).unwrap(), &[300, 7], 0, 1).unwrap();
    assert_eq!(
        gpu.download::<f32>(&output).unwrap(),
        unpad::reverse_sequence(input.view(), &[300, 7], 0, 1).unwrap().into_dyn()
    );
}

#[test]
fn an_input_at_an_odd_offset_gets_narrow_words() {
    let gpu = gpu();
    let whole = gpu.upload(&Array::from_iter(0..12i32)).unwrap();
    // SAFETY: it is 8 of the 12 elements, which it keeps alive.
    let input =
        unsafe { Tensor::from_raw(whole.device(), whole.address() + 4, DType::I32, vec![2, 1, 4], whole) }.unwrap();
    let output = gpu.reverse_sequence(&input, &[2], 0, 1).unwrap();
    assert_eq!(gpu.download::<i32>(&output).unwrap(), array![[[5, 6, 7, 8]], [[1, 2, 3, 4]]].into_dyn());
}

#[test]
fn bad_lengths_and_shapes_are_refused() {
    let gpu = gpu();
    let input = gpu.upload(&array![[1, 2, 3], [4, 5, 6]]).unwrap();
    refused(gpu.reverse_sequence(&input, &[3, 4], 1, 0), ErrorKind::Lengths, "seq_lengths[1] is 4");
    refused(gpu.reverse_sequence(&input, &[-1, 2], 1, 0), ErrorKind::Lengths, "seq_lengths[0] is -1");
    refused(gpu.reverse_sequence(&input, &[1, 2], 1, -1), ErrorKind::Argument, "must differ");
    let ([time_first, batch_first, packed, _], [.., other]) = (all_forms(&[3, 1], 0), all_forms(&[2, 2], 0));
    refused(gpu.rearrange(&input, &time_first, &packed, Padding::Right(0)), ErrorKind::Shape, "[2, 3]");
    refused(gpu.rearrange(&input, &batch_first, &other, Padding::Right(0)), ErrorKind::Lengths, "lengths[0]");
    refused(gpu.rearrange(&input, &batch_first, &packed, Padding::Right(0f32)), ErrorKind::Argument, "int32");
    refused(gpu.rearrange_bytes(&input, &batch_first, &packed, Padding::Right(&[])), ErrorKind::Argument, "0 bytes");
}

#[test]
fn masked_batches_are_read_and_written_as_on_the_cpu() {
    let (gpu, mut rng) = (gpu(), fastrand::Rng::with_seed(3));
    for batch_first in [false, true] {
        let masked = Layout::masked(&crate::random(&mut rng, (5, 7), |x| x > 0.0), batch_first).unwrap();
        let input = crate::random(&mut rng, (5, 7, 3), |x| x as f32).into_dyn();
        for other in all_forms(masked.lengths(), 1) {
            let mut found = gpu.upload(&input).unwrap();
            let mut expected = input.clone();
            for (from, to) in [(&masked, &other), (&other, &masked)] {
                found = gpu.rearrange(&found, from, to, Padding::Right(9f32)).unwrap();
                expected = unpad::rearrange(expected.view(), from, to, Padding::Right(9.0)).unwrap();
                assert_eq!(gpu.download::<f32>(&found).unwrap(), expected);
            }
            refused(gpu.rearrange(&found, &masked, &other, Padding::Left(0f32)), ErrorKind::Argument, "has a mask");
        }
    }
}
