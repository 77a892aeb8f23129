//! Special values, and activations' accuracy.

use unpad::ndarray::{Array1, Axis, array};
use unpad::{Activation, Batch, Cell, ErrorKind, Layout, Real, Rnn, Stack, Weights};

use crate::cases::{Case, Dice, Kind, SMALL};
use crate::oracle::activate;

/// `activation` of each value: a one-unit cell with an input weight of 1, on sequences of one step.
fn apply<T: Real + unpad::Element<Compute = T>>(activation: Activation, values: &Array1<T>) -> Array1<T> {
    let weights = Weights::new(Cell::simple(activation), array![[T::one()]], array![[T::zero()]]);
    let (rnn, layout) =
        (Rnn::new(Stack::new(vec![weights]).unwrap()).unwrap(), Layout::concatenated(&vec![1; values.len()]).unwrap());
    rnn.run(Batch::new(values.view().insert_axis(Axis(1)), &layout), None).unwrap().values.remove_axis(Axis(1))
}

/// Up to `±limit`, beyond which the sigmoid is subnormal. The `slopes` are for fused multiply-add and portable code.
fn sweep<T: Real + unpad::Element<Compute = T>>(limit: f64, slopes: [f64; 2]) {
    let slope = slopes[usize::from(unpad::simd_level().unwrap() == "portable")];
    let evenly = |end| Array1::linspace(0.01, end, 30_000);
    let magnitudes =
        Array1::geomspace(1e-30, 1.0, 10_000).unwrap().into_iter().chain(evenly(20.0)).chain(evenly(limit));
    let values = Array1::from_iter(magnitudes.flat_map(|size: f64| [size, -size]).map(T::from_f64));
    for activation in [Activation::Sigmoid, Activation::Tanh] {
        for (x, y) in values.iter().zip(apply(activation, &values)) {
            let (x, y) = (x.into_f64(), y.into_f64());
            let expected = activate(activation, x);
            let tail = if activation == Activation::Sigmoid { (-x).max(0.0) } else { 0.0 };
            let allowed = (3.0 + slope * tail) * T::epsilon().into_f64();
            assert!((y - expected).abs() <= allowed * expected.abs(), "{activation:?}({x}) is {y}, not {expected}");
        }
    }
    let extremes = Array1::from_iter([f64::NEG_INFINITY, -1e30, 1e30, f64::INFINITY].map(T::from_f64));
    assert_eq!(apply(Activation::Tanh, &extremes).mapv(T::into_f64), array![-1.0, -1.0, 1.0, 1.0]);
    assert_eq!(apply(Activation::Sigmoid, &extremes).mapv(T::into_f64), array![0.0, 0.0, 1.0, 1.0]);
}

#[test]
fn sigmoid_and_tanh_are_within_three_epsilons_plus_a_slope_in_the_sigmoids_tail() {
    sweep::<f32>(87.0, [0.01, 0.5]);
    sweep::<f64>(708.0, [0.16, 0.7]);
}

#[test]
fn nan_reaches_its_own_sequence_through_every_activation_and_no_other() {
    for seed in 0..200 {
        let dice = &mut Dice::new(seed);
        let mut case = Case { resets: None, ..Case::new(dice, SMALL) };
        if case.x.is_empty() {
            continue;
        }
        let (token, feature) = (dice.below(case.x.nrows()), dice.below(case.x.ncols()));
        case.x[[token, feature]] = f64::NAN;
        let rnn = Rnn::<f32>::new(case.stack.cast().unwrap()).unwrap();
        let output = rnn.run(Batch::new(&case.x.mapv(|v| v as f32), &case.ragged), None).unwrap().values;
        assert!(output.row(token).iter().all(|value| value.is_nan()), "seed {seed}");
        assert_eq!(output.mapv(f32::is_nan), case.expected().0.mapv(f64::is_nan), "seed {seed}");
    }
}

#[test]
fn subnormals_are_flushed_inside_a_call_and_not_after_it() {
    assert_eq!(apply(Activation::IDENTITY, &array![1e-40f32, 1e-30]), array![0.0, 1e-30]);
    assert!(std::hint::black_box(f32::MIN_POSITIVE) / 2.0 > 0.0);
}

#[test]
fn a_slice_must_have_the_layouts_size() {
    let layout = Layout::time_first(2, &[2, 1]).unwrap();
    assert!(Batch::from_slice(&[0.0f32; 12], 3, &layout).is_ok());
    assert_eq!(Batch::from_slice(&[0.0f32; 13], 3, &layout).unwrap_err().kind(), ErrorKind::Shape);
}

#[test]
fn a_zero_state_does_not_hide_a_recurrent_weight_that_is_not_finite() {
    for seed in 0..100 {
        let dice = &mut Dice::new(seed);
        let mut case = Case::new(dice, Kind { variants: false, longest: 2, ..SMALL });
        case.state = case.stack.zero_state(case.ragged.batch()).unwrap();
        let mut weight_hh = case.stack.parameters_mut().nth(1).unwrap();
        let at = dice.below(weight_hh.len());
        *weight_hh.iter_mut().nth(at).unwrap() = dice.pick(&[f64::NAN, f64::INFINITY]);

        let (batch, expected) =
            (|| Batch::new(&case.x, &case.ragged), Case { resets: None, ..case.clone() }.expected().0);
        let prepared = Rnn::new(case.stack.clone()).unwrap().run(batch(), None).unwrap();
        for output in [prepared, case.stack.record(batch(), None).unwrap().0] {
            assert_eq!(output.values.mapv(f64::is_nan), expected.mapv(f64::is_nan), "seed {seed}");
        }
    }
}
