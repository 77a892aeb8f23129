//! Makes ONNX Runtime's provider appear in `OUT_DIR`, from where maturin puts it into the package.
//!
//! The provider is a library of its own, because programs without Python load it, and maturin packs only one.

use std::env::{var, var_os};
use std::path::{Path, PathBuf};
use std::process::Command;

fn setting(name: &str) -> String {
    var(name).expect("cargo sets it")
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if var_os("CARGO_FEATURE_PROVIDER").is_none() {
        return;
    }
    let name = match setting("CARGO_CFG_TARGET_OS").as_str() {
        "windows" => "unpad_ort.dll",
        "macos" => "libunpad_ort.dylib",
        _ => "libunpad_ort.so",
    };
    let out = PathBuf::from(setting("OUT_DIR"));
    // A link of an earlier run must not be written through. There may be none.
    _ = std::fs::remove_file(out.join(name));
    if !link_to_dependency(&out, name) {
        build_again(&out, name);
    }
}

/// Cargo builds the provider as a dependency, on the same compiled engine, but perhaps only after this script. A link
/// can precede its file. Cargo does not promise the folder, so this gives up where that is not found.
#[cfg(unix)]
fn link_to_dependency(out: &Path, name: &str) -> bool {
    let dependencies = Path::new("../../../deps");
    out.join(dependencies).is_dir() && std::os::unix::fs::symlink(dependencies.join(name), out.join(name)).is_ok()
}

/// On Windows, a link needs a privilege.
#[cfg(not(unix))]
fn link_to_dependency(_: &Path, _: &str) -> bool {
    false
}

/// Compiles the engine a second time, since the cargo that runs this script has locked its own folder.
fn build_again(out: &Path, name: &str) {
    println!("cargo::rerun-if-changed=..");
    println!("cargo::rerun-if-changed=../../Cargo.lock");
    let (folder, target, profile) = (out.join("target"), setting("TARGET"), setting("PROFILE"));
    let status = Command::new(setting("CARGO"))
        .args(["build", "--manifest-path", "../unpad-ort/Cargo.toml", "--target", &target])
        .args((profile == "release").then_some("--release"))
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .status();
    assert!(status.expect("cargo runs").success(), "unpad-ort did not build");
    std::fs::copy(folder.join(target).join(profile).join(name), out.join(name)).expect("the library was built");
}
