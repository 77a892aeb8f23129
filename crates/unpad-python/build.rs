//! Builds ONNX Runtime's provider into `OUT_DIR`, from where maturin puts it into the package.
//!
//! It is a library of its own, because programs without Python load it, and maturin builds only one.

use std::env::{var, var_os};
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if var_os("CARGO_FEATURE_PROVIDER").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed=..");
    println!("cargo::rerun-if-changed=../../Cargo.lock");
    let setting = |name| var(name).expect("cargo sets it");
    let (out, target, profile) = (PathBuf::from(setting("OUT_DIR")), setting("TARGET"), setting("PROFILE"));
    // The cargo that runs this script has locked its own folder.
    let folder = out.join("target");
    let status = Command::new(setting("CARGO"))
        .args(["build", "--manifest-path", "../unpad-ort/Cargo.toml", "--target", &target])
        .args((profile == "release").then_some("--release"))
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .status();
    assert!(status.expect("cargo runs").success(), "unpad-ort did not build");

    let name = match setting("CARGO_CFG_TARGET_OS").as_str() {
        "windows" => "unpad_ort.dll",
        "macos" => "libunpad_ort.dylib",
        _ => "libunpad_ort.so",
    };

    std::fs::copy(folder.join(target).join(profile).join(name), out.join(name)).expect("the library was built");
}
