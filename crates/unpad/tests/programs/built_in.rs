//! The standard cells' hand-written bodies against their own programs.

use unpad::Cell;
use unpad_model::program::{Op, Signature, description, from_description, lowered};

use crate::trial::{Trial, dice};

fn bodies(program: &unpad::Program) -> usize {
    let passes = lowered(program);
    let maps = [&passes.run, &passes.record, &passes.derivative].into_iter().flat_map(|pass| &pass.step);
    maps.flat_map(|phase| &phase.map.instructions).filter(|each| matches!(each.op, Op::Body(_))).count()
}

#[test]
fn a_fast_path_gives_its_programs_bits_and_gradients() {
    let cells = [(Cell::lstm(), None), (Cell::lstm(), Some(7)), (Cell::gru(), None)];
    // The first are too short for the narrow paths, and the others go alone and abreast.
    let batches = [vec![1, 2, 0], vec![70, 0, 33], (0..37).map(|sequence| sequence * 7 % 23).collect()];
    for (seed, (cell, projection)) in (0..36).zip(cells.into_iter().cycle()) {
        let (dice, hidden) = (&mut dice(seed), [1, 8, 19, 40][seed as usize / 3 % 4]);
        let lengths = &batches[seed as usize / 12];
        let signature = Signature { projection, biases: [seed % 2 == 0; 2], ..Signature::new(cell, 5, hidden) };
        let fast = Trial::new(&signature.program().unwrap(), lengths, dice);
        let plain = Trial { program: from_description(description(&fast.program).clone()).unwrap(), ..fast.clone() };
        assert_eq!([bodies(&fast.program), bodies(&plain.program)], [3, 0]);

        let ((results, gradients), (expected, expected_gradients)) = (fast.run(1, [true; 4]), plain.run(1, [true; 4]));
        assert!(results == expected, "{signature:?}");
        fast.assert_close(&gradients.concat(), &expected_gradients.concat());
    }
}

#[test]
fn every_standard_cell_has_an_outline() {
    for cell in [Cell::lstm(), Cell::gru(), Cell::simple(unpad::Activation::Relu)] {
        for (hidden, biases) in [(1, [true; 2]), (8, [false; 2]), (16, [true, false]), (40, [false, true])] {
            let program = Signature { biases, ..Signature::new(cell, 3, hidden) }.program().unwrap();
            let passes = lowered(&program);
            assert!(passes.run.outline.is_some() && passes.record.outline.is_some(), "{program}");
        }
    }
}

#[test]
fn a_standard_cells_tape_keeps_only_what_a_product_would_have_to_compute_again() {
    for (cell, numbers) in [(Cell::lstm(), 6), (Cell::gru(), 5), (Cell::simple(unpad::Activation::Tanh), 2)] {
        assert_eq!(lowered(&Signature::new(cell, 3, 2).program().unwrap()).tape, numbers * 2);
    }
}
