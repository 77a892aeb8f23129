//! A program with seeded arrays, and the properties that every one must have.

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use unpad::ndarray::{Array2, ArrayD, Axis, Ix2, Slice};
use unpad::{Layout, Program, Scan, ScanInputs, with_num_threads};
use unpad_model::program::{Port, description};

use crate::reading::{self, Numbers};

pub fn dice(seed: u64) -> TestRng {
    TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4))
}

fn random(dice: &mut TestRng, shape: &[usize], bound: f64) -> ArrayD<f64> {
    ArrayD::from_shape_simple_fn(shape, || dice.random_range(-bound..bound))
}

fn rows(dice: &mut TestRng, count: usize, ports: &[Port]) -> Vec<ArrayD<f64>> {
    ports.iter().map(|port| random(dice, &[count, port.width], 1.0)).collect()
}

fn matrices(arrays: &[ArrayD<f64>]) -> Vec<Array2<f64>> {
    arrays.iter().map(|array| array.clone().into_dimensionality::<Ix2>().unwrap()).collect()
}

/// The parameters, the inputs, the given and the initial states; or the gradients of those.
pub type Arguments = [Vec<ArrayD<f64>>; 4];
/// The outputs and the final states; or the gradients of those.
pub type Results = [Vec<ArrayD<f64>>; 2];

/// Every array of rows is ragged.
#[derive(Clone)]
pub struct Trial {
    pub program: Program,
    pub layout: Layout,
    pub reverse: bool,
    pub arguments: Arguments,
    /// The loss is the sum of the results, weighted by these.
    pub weights: Results,
}

impl Trial {
    pub fn new(program: &Program, lengths: &[usize], dice: &mut TestRng) -> Self {
        let (own, layout) = (description(program), Layout::concatenated(lengths).unwrap());
        let (tokens, batch) = (layout.tokens(), layout.batch());
        let bound =
            |shape: &[usize]| if let [rows, columns] = shape { (*rows.max(columns) as f64).powf(-0.5) } else { 1.0 };
        let parameters = own.parameters.iter().map(|each| random(dice, &each.shape, bound(&each.shape))).collect();
        let arguments = [
            parameters,
            rows(dice, tokens, &own.inputs),
            rows(dice, batch, &own.given),
            rows(dice, batch, &own.states),
        ];
        let weights = [rows(dice, tokens, &own.outputs), rows(dice, batch, &own.states)];
        Self { program: program.clone(), layout, reverse: dice.random(), arguments, weights }
    }

    /// The oracle's results.
    pub fn read(&self) -> Results {
        let [parameters, inputs, given, states] = &self.arguments;
        let row = |arrays: &[ArrayD<f64>], index| -> Vec<Numbers> {
            arrays.iter().map(|array| array.index_axis(Axis(0), index).iter().copied().collect()).collect()
        };
        let set = |arrays: &mut [ArrayD<f64>], index, rows: Vec<Numbers>| {
            for (array, row) in arrays.iter_mut().zip(rows) {
                array.index_axis_mut(Axis(0), index).iter_mut().zip(row).for_each(|(to, from)| *to = from);
            }
        };
        let [mut outputs, mut finals] = self.weights.clone();
        for (sequence, range) in self.layout.offsets().unwrap().windows(2).enumerate() {
            let (mut state, given) = (row(states, sequence), row(given, sequence));
            for step in 0..range[1] - range[0] {
                let token = if self.reverse { range[1] - 1 - step } else { range[0] + step };
                let own =
                    reading::step(description(&self.program), parameters, &row(inputs, token), &given, &mut state);
                set(&mut outputs, token, own);
            }
            set(&mut finals, sequence, state);
        }
        [outputs, finals]
    }

    /// The engine's results, and the gradients of the kinds of argument that are `wanted`. The others are NaN.
    pub fn run(&self, threads: usize, wanted: [bool; 4]) -> (Results, Arguments) {
        with_num_threads(threads, || {
            let [parameters, inputs, given, states] = &self.arguments;
            let [parameters, inputs] =
                [parameters, inputs].map(|all| Vec::from_iter(all.iter().map(|array| array.view())));
            let scan = Scan::new(&self.program, &parameters)?.reversed(self.reverse);
            let given = matrices(given);
            let given = Vec::from_iter(given.iter().map(|array| array.view()));
            let inputs = ScanInputs::new(&self.layout, &inputs, &given);
            let mut tape = vec![f64::NAN; scan.tape_len(&self.layout)?];
            let forward = |tape: Option<&mut [f64]>| -> unpad::Result<Results> {
                let (mut outputs, mut states) = (self.weights[0].clone(), matrices(states));
                let mut views = Vec::from_iter(states.iter_mut().map(|array| array.view_mut()));
                scan.forward(&inputs, &mut views, &mut Vec::from_iter(outputs.iter_mut().map(|a| a.view_mut())), tape)?;
                Ok([outputs, states.into_iter().map(Array2::into_dyn).collect()])
            };
            let results = forward(None)?;
            assert!(results == forward(Some(&mut tape))?, "recording changes the results of\n{}", self.program);

            let mut all = self.arguments.clone();
            all.iter_mut().flatten().for_each(|array| array.fill(f64::NAN));
            let [to_parameters, to_inputs, to_given, to_states] = &mut all;
            let mut gradients = scan.gradients();
            gradients.parameters = to_parameters.iter_mut().map(|a| wanted[0].then(|| a.view_mut())).collect();
            gradients.inputs = to_inputs.iter_mut().map(|a| wanted[1].then(|| a.view_mut())).collect();
            gradients.given =
                to_given.iter_mut().map(|a| a.view_mut().into_dimensionality().ok().filter(|_| wanted[2])).collect();
            gradients.states = wanted[3];
            let mut states = matrices(&self.weights[1]);
            let from_outputs = Vec::from_iter(self.weights[0].iter().map(|array| Some(array.view())));
            let mut views = Vec::from_iter(states.iter_mut().map(|array| array.view_mut()));
            scan.backward(&inputs, &tape, &from_outputs, &mut views, &mut gradients)?;
            if wanted[3] {
                *to_states = states.into_iter().map(Array2::into_dyn).collect();
            }
            Ok((results, all))
        })
        .unwrap()
    }

    fn loss(&self) -> f64 {
        self.read()
            .iter()
            .flatten()
            .zip(self.weights.iter().flatten())
            .map(|(result, weight)| (result * weight).sum())
            .sum()
    }

    #[track_caller]
    pub fn assert_close(&self, actual: &[ArrayD<f64>], expected: &[ArrayD<f64>]) {
        for (actual, expected) in actual.iter().zip(expected) {
            let scale = expected.fold(1.0f64, |most, value| most.max(value.abs()));
            let is_close = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-10 * scale);
            assert!(
                is_close && actual.shape() == expected.shape(),
                "{actual}\nis not\n{expected}\nin\n{}",
                self.program
            );
        }
    }

    /// The values are the oracle's, and each gradient is the oracle's slope in a random direction.
    pub fn assert_right(&self, dice: &mut TestRng) {
        let (results, gradients) = self.run(1, [true; 4]);
        self.assert_close(&results.concat(), &self.read().concat());
        for (kind, index) in (0..4).flat_map(|kind| (0..gradients[kind].len()).map(move |index| (kind, index))) {
            let direction = random(dice, gradients[kind][index].shape(), 1.0);
            let [up, down] = [1e-7, -1e-7].map(|size| {
                let mut moved = self.clone();
                moved.arguments[kind][index].scaled_add(size, &direction);
                moved.loss()
            });
            let (slope, expected) = ((&gradients[kind][index] * &direction).sum(), (up - down) / 2e-7);
            let is_close = (slope - expected).abs() <= 1e-5 * expected.abs().max(1.0);
            assert!(
                is_close,
                "argument {index} of kind {kind} has slope {slope}, not {expected}, in\n{}",
                self.program
            );
        }
    }

    /// The same for one of its sequences alone.
    fn alone(&self, sequence: usize) -> Self {
        let [parameters, inputs, given, states] = &self.arguments;
        let arguments =
            [parameters.clone(), self.tokens_of(inputs, sequence), part(given, sequence, 1), part(states, sequence, 1)];
        let weights = [self.tokens_of(&self.weights[0], sequence), part(&self.weights[1], sequence, 1)];
        let layout = Layout::concatenated(&[self.layout.lengths()[sequence]]).unwrap();
        Self { layout, arguments, weights, ..self.clone() }
    }

    fn tokens_of(&self, arrays: &[ArrayD<f64>], sequence: usize) -> Vec<ArrayD<f64>> {
        part(arrays, self.layout.offsets().unwrap()[sequence], self.layout.lengths()[sequence])
    }

    /// All that belongs to a sequence has the same bits on any `threads`, and alone. Sums over sequences may round.
    pub fn assert_independent(&self, threads: &[usize], dice: &mut TestRng) {
        let (results, gradients) = self.run(1, [true; 4]);
        for &count in threads {
            let wanted = [(); 4].map(|()| dice.random_bool(0.8));
            let (shared_results, shared) = self.run(count, wanted);
            assert!(shared_results == results, "{count} threads change the results of\n{}", self.program);
            for kind in (0..4).filter(|&kind| wanted[kind]) {
                self.assert_close(&shared[kind], &gradients[kind]);
                assert!(kind == 0 || shared[kind] == gradients[kind], "{count} threads change\n{}", self.program);
            }
        }
        let sequence = dice.random_range(0..self.layout.batch());
        let ([outputs, finals], [_, to_inputs, to_given, to_states]) = self.alone(sequence).run(1, [true; 4]);
        assert!([outputs, to_inputs] == [&results[0], &gradients[1]].map(|all| self.tokens_of(all, sequence)));
        assert!(
            [finals, to_given, to_states]
                == [&results[1], &gradients[2], &gradients[3]].map(|all| part(all, sequence, 1))
        );
    }
}

fn part(arrays: &[ArrayD<f64>], first: usize, rows: usize) -> Vec<ArrayD<f64>> {
    arrays.iter().map(|array| array.slice_axis(Axis(0), Slice::from(first..first + rows)).to_owned()).collect()
}
