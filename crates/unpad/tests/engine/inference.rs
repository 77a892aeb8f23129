//! Values, and their independence of everything but the sequence.

use unpad::half::{bf16, f16};
use unpad::ndarray::{Array1, ArrayD, Axis, ShapeBuilder};
use unpad::{Batch, Element, Layout, Output, Precision, Rnn, Stack, State, with_num_threads};

use crate::cases::{ABREAST, ALONE, Case, Dice, Kind, LARGE, SMALL, assert_close, flat, narrowed};

/// With NaN in the input's padding and resets all over the mask's.
fn run<E: Element>(
    case: &Case,
    rnn: &Rnn<E::Compute>,
    layout: &Layout,
    state: &State<E::Compute>,
) -> Output<E, unpad::ndarray::IxDyn> {
    let narrow = |value| E::narrow(unpad::Real::from_f64(value));
    let x = case.arrange(&case.x.mapv(narrow), layout, narrow(f64::NAN));
    let mask = case.resets.as_ref().map(|mask| case.arrange(mask, layout, true));
    rnn.run(mask.iter().fold(Batch::new(&x, layout), Batch::with_resets), Some(state)).unwrap()
}

fn in_f32(case: &Case) -> Rnn {
    Rnn::new(case.stack.cast().unwrap()).unwrap()
}

fn agrees_with_the_oracle(kind: Kind, seeds: std::ops::Range<u64>) {
    for seed in seeds {
        let dice = &mut Dice::new(seed);
        let case = Case::new(dice, kind);
        let (layout, (expected, state)) = (case.layout(dice), case.expected());
        let expected = case.arrange(&expected, &layout, 0.0);

        let wide = run::<f64>(&case, &Rnn::new(case.stack.clone()).unwrap(), &layout, &case.state);
        assert_close(&wide.values, &expected, 1e-13, seed);
        assert_close(&flat(&wide.state), &flat(&state), 1e-13, seed);
        let narrow = run::<f32>(&case, &in_f32(&case), &layout, &narrowed(&case.state));
        assert_close(&narrow.values, &expected, 5e-6, seed);
        assert_close(&flat(&narrow.state), &flat(&state), 5e-6, seed);
    }
}

#[test]
fn small_cases_agree_with_the_oracle() {
    agrees_with_the_oracle(SMALL, 0..400);
}

#[test]
fn narrow_cases_agree_with_the_oracle() {
    agrees_with_the_oracle(ALONE, 0..30);
    agrees_with_the_oracle(ABREAST, 0..40);
}

#[test]
fn large_cases_agree_with_the_oracle() {
    agrees_with_the_oracle(Kind { batches: &[1, 9, 31], longest: 12, ..LARGE }, 0..16);
}

#[test]
fn each_direction_may_have_an_output_of_its_own_or_none() {
    for seed in 0..60 {
        let dice = &mut Dice::new(seed);
        let case = Case { resets: None, ..Case::new(dice, SMALL) };
        let (rnn, layout, initial) = (in_f32(&case), case.layout(dice), narrowed(&case.state));
        let x = case.arrange(&case.x, &layout, f64::NAN).mapv(|value| value as f32);
        let expected = rnn.run(Batch::new(&x, &layout), Some(&initial)).unwrap();
        let width = rnn.stack().output_size() / rnn.stack().directions();
        let halves = Vec::from_iter(expected.values.axis_chunks_iter(Axis(x.ndim() - 1), width));

        let mut outputs = Vec::from_iter(halves.iter().map(|half| ArrayD::from_elem(half.shape(), f32::NAN)));
        let mut views = Vec::from_iter(outputs.iter_mut().map(|output| output.view_mut()));
        for count in [0, halves.len()] {
            let mut state = initial.clone();
            rnn.run_by_direction(Batch::new(&x, &layout), &mut views[..count], &mut state).unwrap();
            assert_eq!(state, expected.state, "seed {seed}");
        }
        let too_few = rnn.run_by_direction(Batch::new(&x, &layout), &mut views[..1], &mut initial.clone());
        assert_eq!(too_few.is_err(), halves.len() == 2);
        assert_eq!(outputs, halves, "seed {seed}");
    }
}

#[test]
fn bits_do_not_depend_on_layout_threads_or_packing() {
    let (mut sliced, mut grouped) = (0, 0);
    for seed in 0..40 {
        let dice = &mut Dice::new(seed);
        let case = Case::new(dice, LARGE);
        let (rnn, state) = (in_f32(&case), narrowed(&case.state));
        let alone = with_num_threads(1, || Ok(run::<f32>(&case, &rnn, &case.ragged, &state))).unwrap();
        for threads in [2, dice.pick(&[3, 4, 7, 16, 64])] {
            let layout = case.layout(dice);
            let expected = case.arrange(&alone.values, &layout, 0.0);
            let shared = with_num_threads(threads, || {
                let plan = &rnn.plan(&layout)[0];
                assert!(plan.threads() <= threads);
                (sliced, grouped) = (sliced + usize::from(plan.slices() > 1), grouped + usize::from(plan.groups() > 1));
                Ok(run::<f32>(&case, &rnn, &layout, &state))
            });
            let shared = shared.unwrap();
            assert!(shared.values == expected && shared.state == alone.state, "seed {seed}, {threads} threads");

            let (x, mask) =
                (case.x.mapv(|v| v as f32), case.resets.as_ref().map(|mask| case.arrange(mask, &layout, true)));
            let (x, mut carried) = (case.arrange(&x, &layout, f32::NAN), state.clone());
            let mut output = ArrayD::from_elem(expected.shape(), f32::NAN);
            let batch = mask.iter().fold(Batch::new(&x, &layout), Batch::with_resets);
            with_num_threads(threads, || rnn.stack().run_into(batch, output.view_mut(), &mut carried)).unwrap();
            assert!(output == expected && carried == alone.state, "seed {seed}, {threads} threads, unpacked");
        }
    }
    assert!(sliced >= 5 && grouped >= 5, "only {sliced} sliced and {grouped} grouped plans were tried");
}

#[test]
fn a_sequence_has_the_same_bits_alone_in_every_precision() {
    for seed in 0..40 {
        let dice = &mut Dice::new(seed);
        let case = Case { resets: None, ..Case::new(dice, if seed % 4 == 0 { LARGE } else { SMALL }) };
        let rnn = in_f32(&case)
            .with_precision(dice.pick(&[
                Precision::Full,
                Precision::F16,
                Precision::Bf16,
                Precision::FastBf16,
                Precision::Int8,
            ]))
            .unwrap();
        let (state, sequence) = (narrowed(&case.state), dice.below(case.ragged.batch()));
        let together = run::<f32>(&case, &rnn, &case.ragged, &state);

        let offsets = case.ragged.offsets().unwrap();
        let rows = (offsets[sequence]..offsets[sequence + 1]).into();
        let pick = |s: &State<f32>| State {
            h: s.h.select(Axis(1), &[sequence]),
            c: s.c.as_ref().map(|c| c.select(Axis(1), &[sequence])),
        };
        let x = case.x.slice_axis(Axis(0), rows).mapv(|v| v as f32);
        let alone = rnn.run(Batch::new(&x, &Layout::concatenated(&[x.nrows()]).unwrap()), Some(&pick(&state))).unwrap();
        assert_eq!(alone.values.into_dyn(), together.values.slice_axis(Axis(0), rows), "seed {seed}");
        assert_eq!(alone.state, pick(&together.state), "seed {seed}");
    }
}

fn half_input_is_f32_rounded_once<E: Element<Compute = f32> + PartialEq>() {
    for seed in 0..30 {
        let dice = &mut Dice::new(seed);
        let mut case = Case::new(dice, SMALL);
        case.x.mapv_inplace(|value| E::narrow(value as f32).widen().into());
        let (rnn, layout, state) = (in_f32(&case), case.layout(dice), narrowed(&case.state));
        let (half, full) = (run::<E>(&case, &rnn, &layout, &state), run::<f32>(&case, &rnn, &layout, &state));
        assert_eq!((half.values, half.state), (full.values.mapv(E::narrow), full.state), "seed {seed}");
    }
}

#[test]
fn half_types_compute_in_f32() {
    half_input_is_f32_rounded_once::<f16>();
    half_input_is_f32_rounded_once::<bf16>();
}

#[test]
fn half_precision_is_full_precision_on_rounded_matrices() {
    type Round = fn(f32) -> f32;
    let roundings: [(_, Round); 2] =
        [(Precision::F16, |v| f16::from_f32(v).to_f32()), (Precision::Bf16, |v| bf16::from_f32(v).to_f32())];
    for seed in 0..30 {
        let dice = &mut Dice::new(seed);
        let (case, (precision, round)) =
            (Case::new(dice, if seed % 5 == 0 { LARGE } else { SMALL }), dice.pick(&roundings));
        let mut rounded: Stack<f32> = case.stack.cast().unwrap();
        rounded.parameters_mut().filter(|array| array.ndim() == 2).for_each(|mut matrix| matrix.mapv_inplace(round));
        let [actual, expected] = [in_f32(&case).with_precision(precision), Rnn::new(rounded)]
            .map(|rnn| run::<f32>(&case, &rnn.unwrap(), &case.ragged, &narrowed(&case.state)));
        assert_eq!(actual, expected, "seed {seed}");
    }
}

#[test]
fn eight_bits_stay_near_the_oracle() {
    for seed in 0..60 {
        let dice = &mut Dice::new(seed);
        let case = Case::new(dice, if seed % 10 == 0 { Kind { batches: &[9], ..LARGE } } else { SMALL });
        let rnn = in_f32(&case).with_precision(Precision::Int8).unwrap();
        let actual = run::<f32>(&case, &rnn, &case.ragged, &narrowed(&case.state));
        assert_close(&actual.values, &case.expected().0.into_dyn(), 2e-2, seed);
    }
}

#[test]
fn strided_arrays_give_the_same_bits() {
    for seed in 0..30 {
        let dice = &mut Dice::new(seed);
        let case = Case { resets: None, ..Case::new(dice, SMALL) };
        let (rnn, layout) = (Rnn::new(case.stack.clone()).unwrap(), case.layout(dice));
        let expected = run::<f64>(&case, &rnn, &layout, &case.state);
        let scramble = |dice: &mut Dice, clean: &ArrayD<f64>| {
            let mut other = ArrayD::zeros(clean.raw_dim().set_f(dice.coin()));
            other.invert_axis(Axis(dice.below(clean.ndim())));
            other.assign(clean);
            other
        };
        let x = scramble(dice, &case.arrange(&case.x, &layout, f64::NAN));
        let (mut output, mut state) = (scramble(dice, &(&expected.values + 1.0)), case.state.clone());
        state.h = scramble(dice, &state.h.into_dyn()).into_dimensionality().unwrap();
        rnn.run_into(Batch::new(&x, &layout), output.view_mut(), &mut state).unwrap();
        assert_eq!((output, state), (expected.values, expected.state), "seed {seed}");
    }
}

/// A folded layer always takes the plain loop, so this compares the narrow paths' bits with that loop's too.
#[test]
fn a_folded_embedding_gives_the_bits_of_a_lookup() {
    for seed in 0..80 {
        let dice = &mut Dice::new(seed);
        let mut case = Case::new(dice, if seed % 16 == 0 { LARGE } else { [ALONE, ABREAST, SMALL][seed as usize % 3] });
        let table = dice.array((11, case.stack.input_size()), 1.0);
        let indices = Array1::from_shape_simple_fn(case.ragged.tokens(), || dice.below(11));
        case.x = table.select(Axis(0), indices.as_slice().unwrap());
        let (rnn, layout, state) = (in_f32(&case), case.layout(dice), narrowed(&case.state));
        let embedded = rnn.with_embedding(&table.mapv(|v| v as f32)).unwrap();
        let indices = case.arrange(&indices, &layout, 999);
        let mut actual = embedded.run(indices.view(), &layout, Some(&state)).unwrap();
        if let Some(resets) = &case.resets {
            let resets = case.arrange(resets, &layout, true);
            actual.state = state.clone();
            let batch = Batch::new(&indices, &layout).with_resets(&resets);
            embedded.run_batch(batch, actual.values.view_mut(), &mut actual.state).unwrap();
        }
        assert_eq!(actual, run::<f32>(&case, &rnn, &layout, &state), "seed {seed}");
    }
}
