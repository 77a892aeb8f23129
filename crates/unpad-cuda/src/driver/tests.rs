//! Every kernel under the real NVRTC, which needs no device.

use std::io::Write;

use unpad::{Activation, Cell, Lstm};
use unpad_model::lower::Serves;
use unpad_model::program::Signature;

use super::Limits;
use super::libraries::{MAJORS, Nvrtc};
use crate::DType;
use crate::kernel::Module;
use crate::operators::{embedding, rearrange, reversal};
use crate::plan::{Plans, Purpose};
use crate::sweep::persistent::Geometry;

#[path = "../../tests/emulated/programs.rs"]
mod programs;

const A100: (i32, Limits) =
    (80, Limits { processors: 108, shared_bytes: 163 << 10, reserved_bytes: 1 << 10, cooperative: true });
const H100: (i32, Limits) = (90, Limits { processors: 132, shared_bytes: 227 << 10, ..A100.1 });

/// Each must compile with no warning, and keep its arrays in registers: a few words of stack at most.
fn compile(module: &Module, capability: i32) {
    let nvrtc = match Nvrtc::open(MAJORS[0]) {
        Ok(nvrtc) => nvrtc,
        Err(error) if std::env::var_os("UNPAD_REQUIRE_NVRTC").is_some() => panic!("{error}"),
        // Not `eprintln!`, which the test harness would swallow.
        Err(error) => return writeln!(std::io::stderr(), "SKIPPED, compiling under NVRTC: {error}").unwrap(),
    };
    let start = std::time::Instant::now();
    let image = nvrtc.compile(module, capability, &["--ptxas-options=-v"]).unwrap_or_else(|error| panic!("{error}"));
    let report = format!("{:?} for sm_{capability}, in {:.2?}\n{}", module.entries, start.elapsed(), image.log);
    println!("{report}");
    assert!(image.bytes.starts_with(b"\x7fELF") && !image.log.contains("warning"), "{report}");
    let frames = image.log.lines().filter_map(|line| line.split_once(" bytes stack frame"));
    let largest = frames.map(|(before, _)| before.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).max();
    assert!(largest.is_some_and(|bytes| bytes <= 64), "{report}");
    // The opt-in asks for all shared memory as dynamic.
    assert!(!image.log.contains("bytes smem"), "{report}");
}

fn layer(cell: Cell, hidden: usize) -> Signature {
    Signature { biases: [true; 2], ..Signature::new(cell, 8, hidden) }
}

fn compile_persistent(signature: Signature, directions: usize, dtype: DType) {
    let plan = Plans::of(&signature.program().unwrap()).unwrap().get(Purpose::Run, dtype).unwrap();
    let recurrence = plan.recurrence.as_ref().expect("its step is one product and a map");
    for (capability, limits) in [A100, H100] {
        let geometry = Geometry::choose(recurrence, directions, limits).expect("it fits");
        compile(&geometry.module(&plan, recurrence), capability);
    }
}

#[test]
fn operators_compile() {
    let modules = [&rearrange::MODULES[..], &reversal::MODULES[..], &embedding::LOOKUPS[..], &embedding::RESCALES[..]];
    for module in modules.into_iter().flatten() {
        [A100, H100].into_iter().for_each(|(capability, _)| compile(module, capability));
    }
}

#[test]
fn a_sample_of_programs_compiles_forward_and_backward() {
    let coupled =
        Cell::Lstm(Lstm { clip: Some(3.0), input_forget: true, output: Activation::Softsign, ..Lstm::default() });
    let projected = Signature { projection: Some(5), peepholes: true, ..layer(coupled, 300) };
    let sample = (0..programs::COVERING_SEEDS).map(programs::random).chain([projected.program().unwrap()]);
    for (index, program) in sample.enumerate() {
        let (plans, dtype) = (Plans::of(&program).unwrap(), [DType::F32, DType::F16, DType::BF16][index % 3]);
        let all = (0..64).flat_map(|index| [Serves::Output(index), Serves::Given(index), Serves::Parameter(index)]);
        for purpose in [Purpose::Record, Purpose::Derivative(all.collect())] {
            compile(plans.get(purpose, dtype).unwrap().module(), [A100.0, H100.0][index % 2]);
        }
    }
}

#[test]
fn persistent_lstm_kernels_compile() {
    for (hidden, directions) in [(64, 2), (128, 2), (256, 2), (1024, 1)] {
        compile_persistent(layer(Cell::lstm(), hidden), directions, DType::F32);
    }
    compile_persistent(Signature { peepholes: true, ..layer(Cell::lstm(), 50) }, 1, DType::BF16);
}

#[test]
fn other_persistent_kernels_compile() {
    compile_persistent(layer(Cell::gru(), 128), 2, DType::F32);
    compile_persistent(layer(Cell::gru(), 300), 2, DType::F16);
    compile_persistent(layer(Cell::simple(Activation::Relu), 256), 2, DType::F32);
}

#[test]
fn two_blocks_leave_each_other_the_reserved_shared_memory() {
    assert_eq!([1, 2].map(|blocks| H100.1.shared_bytes_each(blocks)), [227 << 10, 113 << 10]);
}

#[test]
fn a_device_newer_than_nvrtc_gets_ptx() {
    if let Ok(nvrtc) = Nvrtc::open(MAJORS[0]) {
        let image = nvrtc.compile(&embedding::LOOKUPS[0], 990, &[]).unwrap();
        assert!(String::from_utf8_lossy(&image.bytes).contains(".entry unpad_look_up") && image.bytes.ends_with(&[0]));
    }
}
