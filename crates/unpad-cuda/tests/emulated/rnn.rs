//! Recurrent layers against the oracle, on both paths.

use fastrand::Rng;
use unpad::half::{bf16, f16};
use unpad::ndarray::{Array, s};
use unpad::{Activation, Cell, ErrorKind, Gru, Layout, Lstm, Simple};
use unpad_cuda::{DType, Gpu, Rnn, State, Tensor, Weights};

use crate::emulator::{self, Device, H100, NO_SHARED_MEMORY, SMALL, gpu, launches};
use crate::problem::Problem;
use crate::{all_forms, refused};

fn cells() -> [Cell; 3] {
    [Cell::lstm(), Cell::gru(), Cell::simple(Activation::Tanh)]
}

fn both_paths() -> [Gpu; 2] {
    [SMALL, NO_SHARED_MEMORY].map(Device::gpu)
}

fn lengths(count: usize, longest: usize) -> Vec<usize> {
    let mut rng = Rng::with_seed(count as u64);
    (0..count).map(|_| rng.usize(..=longest)).collect()
}

#[test]
fn random_stacks_match_the_oracle_in_every_form_on_both_paths() {
    let mut rng = Rng::with_seed(1);
    for (gpu, kernel) in both_paths().into_iter().zip(["persistent", "step"]) {
        for cell in cells() {
            for layout in [0, 1, 7, 24].into_iter().flat_map(|batch| all_forms(&lengths(batch, 6), batch % 2)) {
                emulator::seed(rng.u64(..));
                let problem = Problem {
                    inputs: rng.usize(..7),
                    layers: rng.usize(1..4),
                    directions: rng.choice([&[false][..], &[true], &[false, true]]).unwrap(),
                    bias: rng.bool(),
                    state: rng.bool(),
                    layout,
                    ..Problem::new(cell, 11, &[])
                };
                problem.check(&gpu);
                assert!(problem.layout.tokens() == 0 || !launches(kernel).is_empty());
            }
        }
    }
}

#[test]
fn batches_with_no_padding_or_no_steps_are_served() {
    for gpu in both_paths() {
        for layout in [[3, 3], [0, 0]].iter().flat_map(|lengths| all_forms(lengths, 0)) {
            Problem { layers: 2, layout, ..Problem::new(Cell::lstm(), 11, &[]) }.check(&gpu);
        }
    }
}

#[test]
fn the_benchmarks_layers_run_in_one_launch_on_an_h100() {
    let gpu = H100.gpu();
    let relu = Cell::simple(Activation::Relu);
    for (cell, hidden, directions, slices) in [
        (Cell::lstm(), 64, 2, 1),
        (Cell::lstm(), 128, 2, 1),
        (Cell::lstm(), 256, 2, 8),
        (Cell::lstm(), 1024, 1, 128),
        (Cell::gru(), 128, 2, 1),
        (relu, 256, 2, 1),
    ] {
        Problem { directions: &[false, true][..directions], ..Problem::new(cell, hidden, &[2, 3, 0]) }.check(&gpu);
        let [grid] = &launches("persistent")[..] else { panic!("{cell:?} of {hidden}") };
        assert_eq!(grid.blocks, [(3 * slices).min(128), directions]);
        assert_eq!(grid.cooperative, slices > 1);
    }
}

/// Two teams in each direction. With little shared memory, each takes its sequences in several turns.
const TEAMS: Device = Device { processors: 16, shared_bytes: 12 << 10, resident_blocks: 16, ..SMALL };

#[test]
fn teams_of_blocks_give_the_same_bits_in_any_order() {
    let gpu = TEAMS.gpu();
    for (cell, hidden) in [(Cell::lstm(), 126), (Cell::gru(), 150), (Cell::simple(Activation::Tanh), 250)] {
        let problem = Problem { layout: all_forms(&lengths(37, 4), 0)[2].clone(), ..Problem::new(cell, hidden, &[]) };
        let (data, _) = (problem.data::<f32>(), problem.check(&gpu));
        let first = problem.found::<f32>(&gpu, &data);
        for seed in 1..3 {
            emulator::seed(seed);
            assert_eq!(problem.found::<f32>(&gpu, &data), first);
        }
        assert!(matches!(&launches("persistent")[..], [grid, ..] if grid.cooperative), "{cell:?}");
    }
}

#[test]
fn the_emulator_notices_a_team_that_does_not_wait_or_has_one_buffer() {
    for edit in [["acquire(counter) < arrivals", "false"], ["(meetings & 1)", "0"]] {
        let error = Problem::new(Cell::lstm(), 126, &[20, 20]).error::<f32>(&Device { edit, ..TEAMS }.gpu());
        assert!(error > 1e-3, "{error}");
    }
}

#[test]
fn a_lone_block_takes_a_long_batch_in_turns() {
    let gpu = Device { processors: 1, shared_bytes: 32 << 10, resident_blocks: 0, ..SMALL }.gpu();
    for cell in cells() {
        Problem::new(cell, 11, &lengths(150, 5)).check(&gpu);
        assert_eq!(launches("persistent")[0].blocks, [1, 2]);
    }
}

#[test]
fn the_plan_falls_back_when_a_team_cannot_be_resident() {
    let problem = Problem::new(Cell::lstm(), 256, &lengths(20, 2));
    // Room for one direction at a time; no cooperative launches; more processors than the driver lets us use.
    for (processors, resident_blocks, expected) in [(7, 7, [2, 0, 0]), (131, 0, [0, 2, 0]), (400, 100, [0, 2, 2])] {
        let gpu = Device { processors, resident_blocks, ..SMALL }.gpu();
        problem.check(&gpu);
        let paths = gpu.paths();
        assert_eq!([paths.team, paths.steps, paths.refused], expected);
        assert_eq!(launches("persistent").len() as u64, paths.team);
    }
}

#[test]
fn a_wide_batch_is_left_to_cublas() {
    // So few processors that a batch of a test's size is a wide one.
    let gpu = Device { processors: 1, resident_blocks: 0, ..SMALL }.gpu();
    for (batch, expected) in [(2, [1, 0]), (60, [1, 1])] {
        let problem = Problem { directions: &[false], ..Problem::new(Cell::lstm(), 128, &vec![2; batch]) };
        assert!(problem.error::<f16>(&gpu) < f64::from(f16::EPSILON));
        assert_eq!([gpu.paths().block, gpu.paths().steps], expected);
    }
}

#[test]
fn a_projection_takes_the_general_path() {
    for (layout, width) in all_forms(&[4, 0, 2, 4], 1).into_iter().zip([3, 11, 50, 1]) {
        Problem { projection: Some(width), layers: 2, layout, ..Problem::new(Cell::lstm(), 11, &[]) }.check(&gpu());
    }
}

#[test]
fn sixteen_bit_layers_are_within_a_few_roundings() {
    for gpu in both_paths() {
        let problem = |cell, hidden| Problem { layers: 2, ..Problem::new(cell, hidden, &[6, 0, 3]) };
        assert!(problem(Cell::lstm(), 12).error::<f16>(&gpu) < f64::from(f16::EPSILON));
        assert!(problem(Cell::gru(), 11).error::<bf16>(&gpu) < f64::from(bf16::EPSILON));
    }
}

#[test]
fn every_activation_clip_and_coupled_gates_match_the_oracle() {
    use Activation::*;
    let (alpha, beta, clip) = (0.5, 0.25, Some(0.75));
    let lstm = |gate, candidate, output, clip: Option<_>| {
        Cell::Lstm(Lstm { gate, candidate, output, clip, input_forget: clip.is_some() })
    };
    for cell in [
        lstm(HardSigmoid { alpha, beta }, ScaledTanh { alpha, beta }, Softsign, clip),
        lstm(Clamp { min: 0.0, max: 0.5 }, LeakyRelu { alpha }, Affine { alpha, beta }, None),
        Cell::Gru(Gru { gate: Softplus, candidate: Elu { alpha }, clip, linear_before_reset: true }),
        Cell::Simple(Simple { activation: ThresholdedRelu { alpha }, clip }),
    ] {
        Problem::new(cell, 4, &[5, 3]).check(&gpu());
        nan_stays_in_its_sequence(cell, 4, &gpu());
    }
}

fn nan_stays_in_its_sequence(cell: Cell, hidden: usize, gpu: &Gpu) {
    let problem = Problem { directions: &[false], ..Problem::new(cell, hidden, &[3, 1, 2, 2, 3, 1, 2, 3, 2, 2, 3, 1]) };
    let mut data = problem.data::<f32>();
    let [clean, ..] = problem.found::<f32>(gpu, &data);
    data.input[[0, 0]] = f64::NAN;
    let [output, ..] = problem.found::<f32>(gpu, &data);
    assert!(output.slice(s![..3, ..]).iter().all(|value| value.is_nan()), "{cell:?}");
    assert_eq!(output.slice(s![3.., ..]), clean.slice(s![3.., ..]));
}

#[test]
fn nan_reaches_its_own_sequence_and_no_other() {
    for gpu in both_paths() {
        for cell in cells().into_iter().chain([Cell::simple(Activation::Relu)]) {
            nan_stays_in_its_sequence(cell, 11, &gpu);
        }
    }
}

#[test]
fn peepholes_and_a_gru_that_resets_first_match_the_oracle() {
    let reset_first = Cell::Gru(Gru { linear_before_reset: false, ..Gru::default() });
    for gpu in both_paths() {
        Problem::new(reset_first, 11, &[5, 0, 3]).check(&gpu);
        Problem { peepholes: true, ..Problem::new(Cell::lstm(), 11, &[5, 0, 3]) }.check(&gpu);
    }
}

#[test]
fn arrays_that_do_not_fit_are_refused() {
    let gpu = gpu();
    let zeros = |shape: &[usize]| gpu.upload(&Array::<f32, _>::zeros(shape)).unwrap();
    let gru = |ih: &[usize], hh: &[usize]| Weights::new(Cell::gru(), zeros(ih), zeros(hh));
    let stack = |weights| Rnn::from_weights(&gpu, weights);
    refused(stack(vec![]), ErrorKind::Weights, "at least one layer");
    refused(stack(vec![gru(&[6, 4], &[6])]), ErrorKind::Weights, "weight_hh_l0 has shape [6]");
    refused(stack(vec![gru(&[6, 4], &[6, 3])]), ErrorKind::Weights, "must be [6, 2]");
    refused(stack(vec![gru(&[6, 4], &[7, 2])]), ErrorKind::Weights, "weight_hh_l0 has shape [7, 2]");
    refused(stack(vec![gru(&[6, 4], &[6, 2]), gru(&[6, 4], &[6, 2])]), ErrorKind::Weights, "weight_ih_l1");
    refused(
        Rnn::new(&gpu, &Problem::new(Cell::gru(), 2, &[]).data::<f32>().stack, DType::F64),
        ErrorKind::Unsupported,
        "float64",
    );
    let mut short_bias = gru(&[6, 4], &[6, 2]);
    short_bias.bias_hh = Some(zeros(&[5]));
    refused(stack(vec![short_bias]), ErrorKind::Weights, "bias_hh_l0");

    let (rnn, layout) = (stack(vec![gru(&[6, 4], &[6, 2])]).unwrap(), Layout::concatenated(&[1, 2]).unwrap());
    let run = |input: Tensor, state: Option<State>| rnn.run(&gpu, &input, &layout, state.as_ref());
    refused(run(zeros(&[3, 5]), None), ErrorKind::Shape, "must be [3, 4]");
    refused(run(gpu.upload(&Array::<f16, _>::default((3, 4))).unwrap(), None), ErrorKind::Argument, "float16");
    refused(run(zeros(&[3, 4]), Some(State { h: zeros(&[1, 3, 2]), c: None })), ErrorKind::Shape, "the state's h");
    let with_c = State { h: zeros(&[1, 2, 2]), c: Some(zeros(&[1, 2, 2])) };
    refused(run(zeros(&[3, 4]), Some(with_c)), ErrorKind::Shape, "only an LSTM");
}

#[test]
fn a_files_initial_state_is_the_default_or_is_asked_for() {
    let (gpu, layout) = (gpu(), Layout::concatenated(&[2, 1]).unwrap());
    let input = gpu.upload(&unpad::ndarray::array![[1.0f32], [2.0], [3.0]]).unwrap();
    let run = |file: &[u8]| {
        let loaded = unpad::Rnn::<f32>::from_bytes(file, None, None).unwrap();
        Rnn::new(&gpu, loaded.stack(), DType::F32).unwrap().run(&gpu, &input, &layout, None)
    };
    // A relu RNN of one unit that adds its inputs to 10.
    let (output, _) = run(include_bytes!("../../../unpad/tests/files/version-2-initial-state.safetensors")).unwrap();
    assert!(gpu.download::<f32>(&output).unwrap().iter().eq(&[11.0, 13.0, 13.0]));
    let undetermined = run(include_bytes!("../../../unpad/tests/files/version-1-needs-state.safetensors"));
    refused(undetermined, ErrorKind::Argument, "initial state");
}
