//! Saving, loading and ONNX's arrays, from Rust. The Python tests try the files of other programs.

mod initial_state;
mod programs;
mod version_1;

use unpad::ndarray::{Array, Array1, Array2, Array3, arr1};
use unpad::{
    Activation, Attribute, Cell, ErrorKind, Gru, Lstm, OnnxArrays, Real, Rnn, Simple, Stack, Weights, list_layers,
};

/// Every kind of cell, activation, optional array and direction. The files of `version_1` hold these.
fn variants<T: Real>() -> [(&'static str, Rnn<T>); 3] {
    use Activation::*;
    let mut count = 0.0;
    let mut next = || {
        count += 1.0;
        T::from_f64((count * 0.37) % 2.0 - 1.0)
    };
    let mut weights = |cell: Cell, reverse, inputs, width, biases: [bool; 2]| {
        let (rows, lstm) = (2 * cell.gates(), matches!(cell, Cell::Lstm(_)));
        let [weight_ih, weight_hh] =
            [inputs, width].map(|columns| Array2::from_shape_simple_fn((rows, columns), &mut next));
        let mut weights = Weights::new(cell, weight_ih, weight_hh);
        weights.reverse = reverse;
        [weights.bias_ih, weights.bias_hh] =
            biases.map(|has| has.then(|| Array1::from_shape_simple_fn(rows, &mut next).into()));
        weights.weight_hr = lstm.then(|| Array2::from_shape_simple_fn((width, 2), &mut next).into());
        weights.peepholes = (lstm && reverse).then(|| Array1::from_shape_simple_fn(6, &mut next).into());
        weights
    };
    let lstm =
        |gate, candidate, output, clip, input_forget| Cell::Lstm(Lstm { gate, candidate, output, clip, input_forget });
    let gru = |gate, candidate| Cell::Gru(Gru { gate, candidate, clip: Some(0.1), linear_before_reset: false });
    let (alpha, beta) = (0.3, -1e-20);
    let stacks = [
        vec![
            weights(Cell::lstm(), false, 3, 1, [true; 2]),
            weights(lstm(HardSigmoid { alpha, beta }, Softsign, Relu, Some(3.0), true), true, 3, 1, [true; 2]),
            weights(lstm(Softplus, Elu { alpha }, Affine { alpha, beta }, None, false), false, 2, 1, [false; 2]),
            weights(lstm(Sigmoid, LeakyRelu { alpha }, Tanh, Some(f32::INFINITY), false), true, 2, 1, [true, false]),
        ],
        vec![
            weights(gru(ThresholdedRelu { alpha }, ScaledTanh { alpha, beta }), true, 1, 2, [false, true]),
            weights(Cell::gru(), true, 2, 2, [true; 2]),
        ],
        vec![weights(
            Cell::Simple(Simple { activation: Clamp { min: -1.0, max: 6.0 }, clip: None }),
            false,
            1,
            2,
            [true; 2],
        )],
    ];
    let [lstm, gru, rnn] = stacks.map(|weights| Rnn::new(Stack::new(weights).unwrap()).unwrap());
    [("lstm", lstm), ("gru", gru.with_batch_first(true)), ("rnn", rnn)]
}

fn assert_same<T: Real>(ours: &Rnn<T>, expected: &Rnn<T>) {
    assert_eq!((ours.stack(), ours.is_batch_first()), (expected.stack(), expected.is_batch_first()));
}

#[test]
fn every_variant_comes_back_from_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("layer");
    for ((_, single), (_, double)) in variants::<f32>().iter().zip(&variants::<f64>()) {
        single.save(&path).unwrap();
        assert_same(&Rnn::load(&path, None, None).unwrap(), single);
        double.save(&path).unwrap();
        assert_same(&Rnn::load(&path, None, None).unwrap(), double);
        assert_same(&Rnn::load(&path, None, None).unwrap(), single);
    }
    assert_eq!(list_layers(&path).unwrap()[0].to_string(), r#""": RNN(1, 2)"#);
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn odd_values_keep_their_bits() {
    let values = [-0.0, f32::from_bits(1), f32::NEG_INFINITY, f32::from_bits(0xffc0_1234)];
    let weights =
        Weights::new(Cell::lstm(), Array::from_shape_vec((4, 1), values.into()).unwrap(), Array2::ones((4, 1)));
    let bytes = Rnn::new(Stack::new(vec![weights]).unwrap()).unwrap().to_bytes().unwrap();
    let rnn = Rnn::<f32>::from_bytes(&bytes, None, None).unwrap();
    assert!(rnn.stack().weights()[0].weight_ih.iter().map(|value| value.to_bits()).eq(values.map(f32::to_bits)));
}

#[test]
fn a_missing_file_is_named() {
    let error = list_layers("no/such.onnx").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io(std::io::ErrorKind::NotFound));
    assert!(error.to_string().starts_with("no/such.onnx: "));
}

#[test]
fn onnx_arrays_take_pytorchs_gate_order() {
    let w = Array::range(0.0, 4.0, 1.0).into_shape_with_order((1, 4, 1)).unwrap();
    let (r, b) = (Array3::zeros((1, 4, 1)), Array::range(0.0, 8.0, 1.0).into_shape_with_order((1, 8)).unwrap());
    let p = Array::range(0.0, 3.0, 1.0).into_shape_with_order((1, 3)).unwrap();
    let arrays = OnnxArrays { w: w.view(), r: r.view(), b: Some(b.view()), p: Some(p.view()) };
    let attributes = [("direction", Attribute::String("reverse".into())), ("layout", Attribute::Int(1))];
    let rnn = Rnn::<f32>::from_onnx_arrays("LSTM", arrays, &attributes).unwrap();

    let weights = &rnn.stack().weights()[0];
    assert!(weights.reverse && rnn.is_batch_first());
    assert_eq!(weights.weight_ih.column(0), arr1(&[0.0, 2.0, 3.0, 1.0]));
    assert_eq!(weights.bias_hh.as_ref().unwrap(), arr1(&[4.0, 6.0, 7.0, 5.0]));
    assert_eq!(weights.peepholes.as_ref().unwrap(), arr1(&[0.0, 2.0, 1.0]));
}
