//! Layers whose file has an initial state. Both files hold a relu RNN of one unit, whose weights are 1.

use unpad::ndarray::array;
use unpad::{Batch, ErrorKind, Layout, Rnn, Streams};

/// It starts from 10.
fn stored() -> Rnn {
    Rnn::from_bytes(include_bytes!("version-2-initial-state.safetensors"), None, None).unwrap()
}

/// It starts from a state that the file does not hold.
fn undetermined() -> Rnn {
    Rnn::from_bytes(include_bytes!("version-1-needs-state.safetensors"), None, None).unwrap()
}

#[test]
fn a_stored_one_is_the_default() {
    let (rnn, x, layout) = (stored(), array![[1.0f32], [2.0], [3.0]], Layout::concatenated(&[2, 1]).unwrap());
    let expected = array![[11.0], [13.0], [13.0]];
    assert_eq!(rnn.run(Batch::new(&x, &layout), None).unwrap().values, expected);
    assert_eq!(rnn.stack().record(Batch::new(&x, &layout), None).unwrap().0.values, expected);
    assert_eq!(rnn.clone().with_batch_first(true).initial_state(2).unwrap().h, array![[[10.0]], [[10.0]]]);
    let mut streams = Streams::new(&rnn).unwrap();
    let ids = [streams.open().unwrap(), streams.open().unwrap()];
    assert_eq!(streams.advance(&ids, &[2, 1], x.view()).unwrap(), expected);
}

#[test]
fn no_gradient_of_the_final_state_is_zero_whatever_the_initial_state() {
    let (x, layout) = (array![[1.0f32], [2.0]], Layout::concatenated(&[2]).unwrap());
    let state = stored().initial_state(1).unwrap();
    for rnn in [stored(), undetermined()] {
        let stack = rnn.stack();
        let (_, tape) = stack.record(Batch::new(&x, &layout), Some(&state)).unwrap();
        let mut gradients = stack.gradients(Some(x.shape())).unwrap();
        stack.backward(&tape, x.view(), Some(array![[1.0], [1.0]].view()), None, &mut gradients).unwrap();
        assert_eq!(gradients.input.unwrap(), array![[2.0], [1.0]].into_dyn());
    }
}

#[test]
fn an_undetermined_one_is_asked_for() {
    let (rnn, x, layout) = (undetermined(), array![[1.0f32]], Layout::concatenated(&[1]).unwrap());
    assert_eq!(rnn.run(Batch::new(&x, &layout), None).unwrap_err().kind(), ErrorKind::Argument);
    assert_eq!(rnn.stack().record(Batch::new(&x, &layout), None).unwrap_err().kind(), ErrorKind::Argument);
}
