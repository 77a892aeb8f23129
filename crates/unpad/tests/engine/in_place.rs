//! Borrowed weights of 16 bits, and borrowed weights that are multiplied in bf16.

use unpad::half::{bf16, f16};
use unpad::ndarray::{ArrayD, CowArray, Dimension, OwnedRepr};
use unpad::{Batch, Element, ErrorKind, Gradients, Layout, Precision, Rnn, Stack, TapeView, Weights};

use crate::cases::{Case, Dice, Kind, LARGE, SMALL, flat, narrowed};

/// The case's weights, each converted.
fn converted<W: Element>(case: &Case, convert: fn(f64) -> W) -> Stack<'static, W> {
    fn copy<W, D: Dimension>(array: &CowArray<f64, D>, convert: fn(f64) -> W) -> CowArray<'static, W, D> {
        array.mapv(convert).into()
    }
    let all = case.stack.weights().iter().map(|wide| {
        let mut own = Weights::of_elements(wide.cell, copy(&wide.weight_ih, convert), copy(&wide.weight_hh, convert));
        own.reverse = wide.reverse;
        own.weight_hr = wide.weight_hr.as_ref().map(|array| copy(array, convert));
        [own.bias_ih, own.bias_hh, own.peepholes] =
            [&wide.bias_ih, &wide.bias_hh, &wide.peepholes].map(|array| array.as_ref().map(|a| copy(a, convert)));
        own
    });
    Stack::of_elements(all.collect()).unwrap()
}

/// The output, the final state, and every gradient of half their squares.
fn results<W>(case: &Case, layout: &Layout, stack: &Stack<W>, precision: Precision) -> Vec<ArrayD<f32>>
where
    W: Element<Compute = f32>,
{
    let layer = stack.in_place().with_precision(precision).unwrap();
    let x = case.arrange(&case.x, layout, f64::NAN).mapv(|value| value as f32);
    let mut shape = x.shape().to_vec();
    shape[x.ndim() - 1] = layer.output_size();
    let (mut output, mut state) = (ArrayD::zeros(shape), narrowed(&case.state));
    let mut tape = vec![f32::NAN; layer.tape_len(layout).unwrap()];
    layer.record_onto(Batch::new(&x, layout), output.view_mut(), &mut state, &mut tape).unwrap();

    let parameters = case.stack.parameters().map(|(_, array)| Some(ArrayD::zeros(array.shape()))).collect();
    let mut gradients: Gradients<OwnedRepr<f32>> =
        Gradients { input: Some(x.clone()), state: Some(state.clone()), parameters };
    let tape = TapeView::new(&tape, layout);
    layer.backward_from(tape, Some(x.view()), Some(output.view()), Some(&state), &mut gradients).unwrap();
    let states = [&state, &gradients.state.unwrap()].map(|state| flat(state).into_dyn());
    [output]
        .into_iter()
        .chain(states)
        .chain(gradients.input)
        .chain(gradients.parameters.into_iter().flatten())
        .collect()
}

fn draw(seed: u64) -> (Case, Layout) {
    let dice = &mut Dice::new(seed);
    let case = Case::new(dice, if seed.is_multiple_of(8) { Kind { longest: 6, ..LARGE } } else { SMALL });
    let layout = case.layout(dice);
    (case, layout)
}

#[test]
fn sixteen_bits_give_the_bits_of_their_values_forward_and_backward() {
    for seed in 0..48 {
        let ((case, layout), precision) = (draw(seed), [Precision::Full, Precision::FastBf16][seed as usize % 3 % 2]);
        let wide = |convert| results(&case, &layout, &converted::<f32>(&case, convert), precision);
        let brain = results(&case, &layout, &converted(&case, bf16::from_f64), precision);
        assert!(brain == wide(|value| bf16::from_f64(value).into()), "seed {seed}, bf16");
        let half = results(&case, &layout, &converted(&case, f16::from_f64), precision);
        assert!(half == wide(|value| f16::from_f64(value).into()), "seed {seed}, f16");
    }
}

#[test]
fn products_in_bf16_have_the_same_bits_borrowed_and_prepared() {
    for seed in 0..48 {
        let (case, layout) = draw(seed);
        let stack = converted(&case, |value| value as f32);
        let borrowed = results(&case, &layout, &stack, Precision::FastBf16);
        let x = case.arrange(&case.x, &layout, f64::NAN).mapv(|value| value as f32);
        let rnn = Rnn::new(stack).unwrap().with_precision(Precision::FastBf16).unwrap();
        let prepared = rnn.run(Batch::new(&x, &layout), Some(&narrowed(&case.state))).unwrap();
        assert!(borrowed[..2] == [prepared.values, flat(&prepared.state).into_dyn()], "seed {seed}");
    }
}

#[test]
fn precisions_that_borrowed_weights_cannot_have_are_refused() {
    let (case, _) = draw(1);
    let single = converted(&case, |value| value as f32);
    assert_eq!(single.in_place().with_precision(Precision::Int8).unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(case.stack.in_place().with_precision(Precision::FastBf16).unwrap_err().kind(), ErrorKind::Unsupported);
}
