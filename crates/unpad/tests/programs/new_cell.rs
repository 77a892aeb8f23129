//! A cell that is written nowhere but here.

use unpad::ndarray::{Axis, Ix2, concatenate};
use unpad::{Batch, ErrorKind, Layout, Precision, Program, ProgramBuilder, Rnn, Stack, Streams};

use crate::trial::{Trial, dice};

/// Three states, a product that depends on another, and a layer norm.
fn new_cell(inputs: usize, units: usize) -> Program {
    let cell = ProgramBuilder::new();
    let x = cell.input("x", inputs);
    let [h, fast, slow] = ["h", "fast", "slow"].map(|name| cell.state(name, units));
    let gates = cell.concat(&[x, h]).linear(&cell.matrix("gates", 2 * units, inputs + units));
    let [keep, leak] = (gates.layer_norm(1e-5) * cell.vector("gain", 2 * units)).sigmoid().chunks();
    let next_fast = (keep * fast + leak).linear(&cell.matrix("mix", units, units)).tanh();
    let next_slow = slow + leak * (next_fast - slow);
    cell.update(h, next_fast + next_slow);
    cell.update(fast, next_fast);
    cell.update(slow, next_slow);
    cell.output("y", (next_fast + next_slow) * x.sum(1));
    cell.finish().unwrap()
}

#[test]
fn it_runs_forward_and_backward_on_ragged_batches() {
    for (seed, units) in [1, 5, 16, 21].into_iter().enumerate() {
        let dice = &mut dice(seed as u64);
        Trial::new(&new_cell(3, units), &[4, 0, 7, 1, 7], dice).assert_right(dice);
    }
}

#[test]
fn its_bits_depend_neither_on_the_batch_nor_on_the_threads() {
    let many = Vec::from_iter((0..70).map(|sequence| sequence * 7 % 11));
    for (seed, (units, lengths)) in [(48, &many[..]), (200, &[9, 3]), (256, &[6])].into_iter().enumerate() {
        let dice = &mut dice(seed as u64);
        Trial::new(&new_cell(20, units), lengths, dice).assert_independent(&[2, 3, 8], dice);
    }
}

/// Its step has the form of a standard cell's, which runs in registers.
#[test]
fn a_plain_cell_may_put_out_any_of_its_values() {
    for (seed, units) in [2, 8, 16].into_iter().enumerate() {
        for choice in 0..4 {
            let cell = ProgramBuilder::new();
            let (x, h) = (cell.input("x", 3), cell.state("h", units));
            let from_input = x.linear(&cell.matrix("w", units, 3)) + cell.vector("b", units);
            let sum = from_input + h.linear(&cell.matrix("u", units, units));
            cell.update(h, sum.tanh());
            cell.output("y", [sum, h, from_input, cell.concat(&[sum.tanh(), sum])][choice]);
            let dice = &mut dice(seed as u64);
            Trial::new(&cell.finish().unwrap(), &[40], dice).assert_right(dice);
        }
    }
}

#[test]
fn it_is_a_layer_like_any_other() {
    let mut trial = Trial { reverse: false, ..Trial::new(&new_cell(3, 20), &[5], &mut dice(0)) };
    trial.arguments[3].iter_mut().for_each(|state| state.fill(0.0));
    let [outputs, states] = trial.read();
    let stack =
        Stack::from_program(&trial.program, trial.arguments[0].iter().map(|array| array.view().into()).collect());
    let rnn = Rnn::new(stack.unwrap()).unwrap();
    let x = trial.arguments[1][0].view().into_dimensionality::<Ix2>().unwrap();

    let whole = rnn.run(Batch::new(x, &trial.layout), None).unwrap();
    let joined = concatenate(Axis(1), &Vec::from_iter(states.iter().map(|state| state.view()))).unwrap();
    let actual = [whole.values.clone().into_dyn(), whole.state.h.clone().remove_axis(Axis(0)).into_dyn()];
    trial.assert_close(&actual, &[outputs[0].clone(), joined]);

    let mut streams = Streams::new(&rnn).unwrap();
    let stream = streams.open().unwrap();
    let pieces = <[_; 2]>::from(x.split_at(Axis(0), 2)).map(|x| streams.advance(&[stream], &[x.nrows()], x).unwrap());
    assert_eq!(concatenate![Axis(0), pieces[0], pieces[1]], whole.values);

    let indices = unpad::ndarray::Array1::from_iter(0..5);
    assert_eq!(rnn.with_embedding(x).unwrap().run(indices.view(), &trial.layout, None).unwrap(), whole);

    for (precision, tolerance) in [(Precision::F16, 2e-3), (Precision::Int8, 3e-2)] {
        let narrow = rnn.cast::<f32>().unwrap().with_precision(precision).unwrap();
        let output = narrow.run(Batch::new(&x.mapv(|value| value as f32), &trial.layout), None).unwrap();
        let error = (output.values.mapv(f64::from) - &whole.values).fold(0.0f64, |most, error| most.max(error.abs()));
        assert!(0.0 < error && error < tolerance, "{precision:?} is off by {error}");
    }
}

#[test]
fn it_prints_its_equations() {
    let cell = ProgramBuilder::new();
    let (x, h) = (cell.input("x", 2), cell.state("h", 3));
    let next = (x.linear(&cell.matrix("w", 3, 2)) + h * 0.5).tanh();
    cell.update(h, next);
    cell.output("y", next);
    let lines = [
        "input x [2]",
        "state h [3]",
        "parameter w [3, 2]",
        "  v2 [3] = x · wᵀ",
        "  v4 [3] = h * 0.5",
        "  v5 [3] = v2 + v4",
        "  v6 [3] = tanh(v5)",
        "next h = v6",
        "output y = v6",
    ];
    assert_eq!(Vec::from_iter(cell.finish().unwrap().to_string().lines()), lines);
}

#[test]
fn a_cell_that_makes_no_sense_is_refused_by_its_operation() {
    type Write = fn(&ProgramBuilder);
    let cases: [(Write, &str); 8] = [
        (|cell| cell.output("y", cell.input("x", 2) + cell.input("z", 3)), "v2 = x + z"),
        (|cell| cell.output("y", cell.input("x", 2).linear(&cell.matrix("w", 3, 4))), "x · wᵀ"),
        (|cell| cell.output("y", cell.input("x", 5).chunks::<2>()[1]), "x[3..6]"),
        (|cell| cell.output("y", cell.input("x", 5).sum(2)), "the groups must be equal"),
        (|cell| cell.output("y", cell.state("h", 2)), "the state h is updated 0 times"),
        (|cell| cell.update(cell.state("h", 2), cell.input("x", 3)), "the state h has width 2"),
        (|cell| cell.output("y", ProgramBuilder::new().input("x", 2)), "not a value of the same step"),
        (
            |cell| {
                let [_, foreign] = [cell, &ProgramBuilder::new()].map(|owner| owner.matrix("w", 2, 2));
                cell.output("y", cell.input("x", 2).linear(&foreign));
            },
            "of the same program",
        ),
    ];
    for (write, cause) in cases {
        let cell = ProgramBuilder::new();
        write(&cell);
        let message = cell.finish().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn arrays_that_do_not_fit_the_program_are_refused() {
    let trial = Trial::new(&new_cell(3, 4), &[2], &mut dice(0));
    let parameters = Vec::from_iter(trial.arguments[0].iter().map(|array| array.view()));
    assert_eq!(unpad::Scan::new(&trial.program, &parameters[1..]).unwrap_err().kind(), ErrorKind::Weights);
    let (scan, inputs) = (unpad::Scan::new(&trial.program, &parameters).unwrap(), [trial.arguments[1][0].view()]);
    let refusal = |layout: &Layout, states: usize, tape: usize| {
        let (mut output, mut state) = (trial.weights[0][0].clone(), unpad::ndarray::Array3::zeros((states, 1, 4)));
        let (inputs, states) =
            (unpad::ScanInputs::new(layout, &inputs, &[]), &mut Vec::from_iter(state.outer_iter_mut()));
        let error = scan.forward(&inputs, states, &mut [output.view_mut()], Some(&mut vec![0.0; tape])).unwrap_err();
        assert_eq!(output, trial.weights[0][0]);
        error.to_string()
    };
    let tape = scan.tape_len(&trial.layout).unwrap();
    assert!(refusal(&Layout::concatenated(&[3]).unwrap(), 3, tape).starts_with("x has shape [2, 3]"));
    assert!(refusal(&trial.layout, 2, tape).starts_with("there are 2 arrays for the states"));
    assert!(refusal(&trial.layout, 3, tape + 1).starts_with("the tape has"));
}
