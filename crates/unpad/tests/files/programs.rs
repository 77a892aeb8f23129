//! Cells of the user's own in files of format version 2. Every later release must open the file here.

use unpad::ndarray::array;
use unpad::{Batch, Layout, Rnn, Streams, list_layers};

/// Two states, a total and a count. Its output is the mean so far of `x · [1, 10]ᵀ`.
const RUNNING_MEAN: &[u8] = include_bytes!("version-2-program.safetensors");

#[test]
fn it_opens_runs_and_is_saved_with_the_same_bytes() {
    let rnn = Rnn::<f32>::from_bytes(RUNNING_MEAN, None, None).unwrap();
    let (x, layout) = (array![[1.0f32, 1.0], [3.0, 0.0], [0.0, 2.0]], Layout::concatenated(&[2, 1]).unwrap());
    let output = rnn.run(Batch::new(&x, &layout), None).unwrap();
    assert_eq!(output.values, array![[11.0], [7.0], [20.0]]);
    assert_eq!(output.state.h, array![[[14.0, 2.0], [20.0, 1.0]]]);

    let mut streams = Streams::new(&rnn).unwrap();
    let ids = [streams.open().unwrap(), streams.open().unwrap()];
    assert_eq!(streams.advance(&ids, &[2, 1], x.view()).unwrap(), output.values);

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("layer");
    rnn.save(&path).unwrap();
    assert_eq!(list_layers(&path).unwrap()[0].cell, "program");
    assert!(std::fs::read(&path).unwrap() == RUNNING_MEAN);
}
