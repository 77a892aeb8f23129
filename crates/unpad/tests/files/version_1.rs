//! Files of format version 1. Every later release must open them, so they are never written again.

use unpad::{ErrorKind, Rnn};

use crate::{assert_same, variants};

fn file(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/files/version-1-{name}.safetensors", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn they_open() {
    for (name, expected) in variants::<f32>() {
        assert_same(&Rnn::from_bytes(&file(name), None, None).unwrap(), &expected);
    }
}

/// The other files are older than the mark of a variant.
#[test]
fn their_layers_are_still_written_with_the_same_bytes() {
    for name in ["quantised", "needs-state"] {
        assert!(Rnn::<f32>::from_bytes(&file(name), None, None).unwrap().to_bytes().unwrap() == file(name), "{name}");
    }
}

#[test]
fn what_they_do_not_describe_is_refused() {
    for (old, new, kind, cause) in [
        (r#"version\":1"#, r#"version\":9"#, ErrorKind::Unsupported, "format version 9"),
        ("Clamp", "Cramp", ErrorKind::Format, "metadata is corrupt"),
        ("bias_ih_l0", "bias_ih_l1", ErrorKind::Format, "holds bias_ih_l1"),
        ("weight_hh_l0", "weight_hh_l1", ErrorKind::Format, "weight_hh_l0 is missing"),
    ] {
        let mut bytes = file("rnn");
        let start = bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
        bytes[start..][..new.len()].copy_from_slice(new.as_bytes());
        let error = Rnn::<f32>::from_bytes(&bytes, None, None).err().unwrap();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error}");
    }
}
