//! Any program in a file is refused, or runs and survives saving.
//!
//! The input is the program's JSON alone. A file is built around it, so that changes reach the checks.

#![no_main]

use libfuzzer_sys::fuzz_target;
use serde_json::{Value, json};
use unpad::ndarray::Array2;
use unpad::{Batch, Layout, Rnn};

/// A saved file with the small parameters that `program` declares.
fn file(program: Value) -> Option<Vec<u8>> {
    let (mut header, mut end) = (json!({}), 0);
    for (index, parameter) in program["parameters"].as_array()?.iter().enumerate() {
        let mut sizes = parameter["shape"].as_array()?.iter().map(Value::as_u64);
        let bytes = sizes.try_fold(4u64, |bytes, size| bytes.checked_mul(size?)).filter(|&bytes| bytes < 1 << 16)?;
        let key = format!("{index}:{}", parameter["name"].as_str()?);
        header[key] = json!({"dtype": "F32", "shape": parameter["shape"], "data_offsets": [end, end + bytes]});
        end += bytes;
    }
    let layer = json!({
        "version": 2, "batch_first": false, "needs_state": false, "precision": "full", "cells": [], "program": program,
    });
    header["__metadata__"] = json!({"unpad": layer.to_string()});
    let header = header.to_string().into_bytes();
    Some([&(header.len() as u64).to_le_bytes()[..], &header, &vec![0x3e; end as usize]].concat())
}

fuzz_target!(|text: &[u8]| {
    let Some(bytes) = serde_json::from_slice(text).ok().and_then(file) else { return };
    let Ok(rnn) = Rnn::<f32>::from_bytes(&bytes, None, None) else { return };
    let (x, layout) = (Array2::<f32>::ones((3, rnn.stack().input_size())), Layout::concatenated(&[1, 2]).unwrap());
    rnn.run(Batch::new(&x, &layout), None).expect("a loaded layer runs");
    let saved = rnn.to_bytes().expect("and can be saved");
    assert!(Rnn::<f32>::from_bytes(&saved, None, None).and_then(|again| again.to_bytes()) == Ok(saved));
});
