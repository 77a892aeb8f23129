//! The backward pass against differences of the oracle, and against itself.

use unpad::ndarray::{Array2, ArrayD, ArrayViewMutD, OwnedRepr};
use unpad::{Batch, Cell, ErrorKind, Gradients, Layout, Real, Stack, State, TapeView, with_num_threads};

use crate::cases::{ABREAST, ALONE, Case, Dice, Kind, LARGE, SMALL, assert_close, flat, random_like};

/// The loss is the sum of the output and the final state, weighted by these.
struct Loss {
    output: Array2<f64>,
    state: State<f64>,
}

impl Loss {
    fn new(dice: &mut Dice, case: &Case) -> Self {
        Self {
            output: dice.array((case.ragged.tokens(), case.stack.output_size()), 1.0),
            state: random_like(dice, &case.state),
        }
    }

    fn of(&self, case: &Case) -> f64 {
        let (output, state) = case.expected();
        (output * &self.output).sum() + flat(&state).dot(&flat(&self.state))
    }

    /// The gradients of the input, the state and each parameter, where `wanted` says so of its place in that list.
    fn gradients<T>(&self, case: &Case, layout: &Layout, wanted: impl Fn(usize) -> bool) -> Vec<Option<ArrayD<f64>>>
    where
        T: Real + unpad::Element<Compute = T>,
    {
        let cast = |s: &State<f64>| State { h: s.h.mapv(T::from_f64), c: s.c.as_ref().map(|c| c.mapv(T::from_f64)) };
        let arrange = |ragged: &Array2<f64>| case.arrange(ragged, layout, f64::NAN).mapv(T::from_f64);
        let (stack, x): (Stack<T>, _) = (case.stack.cast().unwrap(), arrange(&case.x));
        let mask = case.resets.as_ref().map(|mask| case.arrange(mask, layout, true));
        let (_, tape) = stack
            .record(mask.iter().fold(Batch::new(&x, layout), Batch::with_resets), Some(&cast(&case.state)))
            .unwrap();

        let dirty = |place, shape: &[usize]| wanted(place).then(|| ArrayD::from_elem(shape, T::nan()));
        let parameters = stack.parameters().zip(2..).map(|((_, array), place)| dirty(place, array.shape())).collect();
        let state = wanted(1).then(|| stack.zero_state(0).unwrap());
        let mut all: Gradients<OwnedRepr<T>> = Gradients { input: dirty(0, x.shape()), state, parameters };
        stack
            .backward(&tape, x.view(), Some(arrange(&self.output).view()), Some(&cast(&self.state)), &mut all)
            .unwrap();

        let input = all.input.map(|padded| {
            let ragged =
                unpad::rearrange(padded.view(), layout, &case.ragged, unpad::Padding::Right(T::zero())).unwrap();
            assert_eq!(case.arrange(&ragged, layout, T::zero()), padded, "padding must have no gradient");
            ragged
        });
        let all = [input, all.state.map(|state| flat(&state).into_dyn())].into_iter().chain(all.parameters);
        all.map(|gradient| gradient.map(|array| array.mapv(T::into_f64))).collect()
    }
}

/// The case with `step` added to the `place`-th array of `Loss::gradients`.
fn moved(case: &Case, place: usize, step: &ArrayD<f64>) -> Case {
    let mut case = case.clone();
    let arrays: Vec<ArrayViewMutD<f64>> = match place {
        0 => vec![case.x.view_mut().into_dyn()],
        1 => [Some(&mut case.state.h), case.state.c.as_mut()]
            .into_iter()
            .flatten()
            .map(|a| a.view_mut().into_dyn())
            .collect(),
        _ => case.stack.parameters_mut().skip(place - 2).take(1).collect(),
    };
    arrays.into_iter().flatten().zip(step).for_each(|(value, step)| *value += step);
    case
}

#[test]
fn every_gradient_is_the_oracles_slope() {
    for seed in 0..140 {
        let dice = &mut Dice::new(seed);
        let small = Kind { batches: &[1, 2, 5], longest: 5, ..SMALL };
        let mut case = Case::new(dice, if seed < 120 { small } else { Kind { widths: &[1, 2, 5], ..ABREAST } });
        // A zero cell state can sit on the corner of a variant's activation, where there is no slope.
        if matches!(case.stack.weights()[0].cell, cell @ Cell::Lstm(_) if cell != Cell::lstm()) {
            case.state = random_like(dice, &case.state);
        }
        let loss = Loss::new(dice, &case);
        for (place, gradient) in loss.gradients::<f64>(&case, &case.layout(dice), |_| true).iter().flatten().enumerate()
        {
            let direction = dice.array(gradient.shape(), 1.0);
            let [up, down] = [1e-7, -1e-7].map(|size| loss.of(&moved(&case, place, &(&direction * size))));
            let (slope, expected) = ((gradient * &direction).sum(), (up - down) / 2e-7);
            assert!(
                (slope - expected).abs() <= 1e-6 * expected.abs().max(1.0),
                "seed {seed}, array {place}: {slope}, not {expected}"
            );
        }
    }
}

#[test]
fn threads_and_skipped_gradients_change_nothing_but_rounding() {
    for seed in 0..48 {
        let dice = &mut Dice::new(seed);
        let case = Case::new(dice, if seed < 24 { LARGE } else { ABREAST });
        let loss = Loss::new(dice, &case);
        let expected = with_num_threads(1, || Ok(loss.gradients::<f64>(&case, &case.ragged, |_| true))).unwrap();
        let (layout, threads) = (case.layout(dice), dice.pick(&[2, 3, 8, 64]));
        let wanted = Vec::from_iter(expected.iter().map(|_| seed % 2 == 0 || dice.below(3) == 0));
        let run =
            || with_num_threads(threads, || Ok(loss.gradients::<f64>(&case, &layout, |place| wanted[place]))).unwrap();
        let actual = run();
        assert!(actual == run(), "seed {seed}: two runs differ");
        for ((actual, expected), &wanted) in actual.iter().zip(expected.iter().flatten()).zip(&wanted) {
            assert_eq!(actual.is_some(), wanted);
            actual.iter().for_each(|actual| assert_close(actual, expected, 1e-12, seed));
        }
    }
}

#[test]
fn f32_gradients_are_close_to_f64s() {
    for seed in 0..90 {
        let dice = &mut Dice::new(seed);
        let case = Case::new(dice, if seed < 60 { SMALL } else { [ALONE, ABREAST][seed as usize % 2] });
        let (loss, layout) = (Loss::new(dice, &case), case.layout(dice));
        let (narrow, wide) =
            (loss.gradients::<f32>(&case, &layout, |_| true), loss.gradients::<f64>(&case, &layout, |_| true));
        narrow
            .iter()
            .flatten()
            .zip(wide.iter().flatten())
            .for_each(|(narrow, wide)| assert_close(narrow, wide, 2e-5, seed));
    }
}

#[test]
fn a_tape_of_another_stack_is_refused() {
    let (first, second) = (Case::new(&mut Dice::new(1), SMALL), Case::new(&mut Dice::new(2), SMALL));
    let (_, tape) = first.stack.record(Batch::new(&first.x, &first.ragged), None).unwrap();
    let refusal = second.stack.backward(&tape, first.x.view(), None, None, &mut second.stack.gradients(None).unwrap());
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Weights);
}

#[test]
fn a_tape_in_the_callers_memory_gives_the_same_bits_and_needs_the_input_only_for_its_weights() {
    for seed in 0..20 {
        let dice = &mut Dice::new(seed);
        let Case { stack, ragged, x, resets, state } = &Case::new(dice, SMALL);
        let batch = || resets.iter().fold(Batch::new(x, ragged), Batch::with_resets);
        let (output, tape) = stack.record(batch(), Some(state)).unwrap();
        let [mut expected, mut actual] = [(); 2].map(|()| stack.gradients(Some(x.shape())).unwrap());
        stack.backward(&tape, x.view(), Some(output.values.view()), None, &mut expected).unwrap();

        let (mut own, mut values) = (vec![f64::NAN; stack.tape_len(ragged).unwrap()], output.values.clone());
        stack.record_onto(batch(), values.view_mut(), &mut state.clone(), &mut own).unwrap();
        let view = || resets.iter().fold(TapeView::new(&own, ragged), TapeView::with_resets);
        let refusal = stack.backward_from(view(), None, Some(values.view()), None, &mut actual).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Argument);
        for (index, (name, _)) in stack.parameters().enumerate() {
            if name.starts_with("weight_ih_l0") {
                [actual.parameters[index], expected.parameters[index]] = [None, None];
            }
        }
        stack.backward_from(view(), None, Some(values.view()), None, &mut actual).unwrap();
        assert!(actual.input == expected.input && actual.parameters == expected.parameters, "seed {seed}");
    }
}
