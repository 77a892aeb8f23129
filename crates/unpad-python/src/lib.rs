//! The native module of the Python package. It converts arguments, releases the GIL, and holds no logic.
//!
//! `python/unpad` has already made each array aligned, of native byte order and of the right element type.

mod convert;
mod cuda;
mod direct;
mod dlpack;
mod errors;
mod files;
mod keras;
mod layout;
mod memory;
mod openmp;
mod operators;
mod program;
mod rnn;
mod scan;
mod sequence_rnn;
mod streams;
mod tensor;
mod train;

use pyo3::prelude::*;

use convert::Raise;

#[pyfunction]
fn set_num_threads(threads: usize) -> PyResult<()> {
    unpad::set_num_threads(threads).raise()
}

#[pyfunction]
fn get_num_threads() -> usize {
    unpad::num_threads()
}

#[pyfunction]
fn simd_level() -> PyResult<&'static str> {
    unpad::simd_level().raise()
}

#[pyfunction]
fn bf16_level() -> PyResult<&'static str> {
    unpad::bf16_level().raise()
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(set_num_threads, module)?)?;
    module.add_function(wrap_pyfunction!(get_num_threads, module)?)?;
    module.add_function(wrap_pyfunction!(simd_level, module)?)?;
    module.add_function(wrap_pyfunction!(bf16_level, module)?)?;
    module.add_function(wrap_pyfunction!(memory::recycled, module)?)?;
    module.add_function(wrap_pyfunction!(openmp::borrow_openmp, module)?)?;
    cuda::register(module)?;
    module.add_class::<layout::Layout>()?;
    keras::register(module)?;
    operators::register(module)?;
    module.add_class::<program::Program>()?;
    module.add_class::<rnn::Rnn>()?;
    module.add_class::<rnn::EmbeddedRnn>()?;
    module.add_class::<sequence_rnn::SequenceRnn>()?;
    module.add_class::<streams::Streams>()?;
    module.add_function(wrap_pyfunction!(train::tape_width, module)?)?;
    module.add_function(wrap_pyfunction!(train::forward, module)?)?;
    module.add_function(wrap_pyfunction!(train::backward, module)?)?;
    module.add_function(wrap_pyfunction!(scan::scan_forward, module)?)?;
    module.add_function(wrap_pyfunction!(scan::scan_backward, module)?)?;
    module.add_function(wrap_pyfunction!(tensor::connect_pytorch, module)?)?;
    module.add_function(wrap_pyfunction!(files::load, module)?)?;
    module.add_function(wrap_pyfunction!(files::inspect, module)?)?;
    module.add_function(wrap_pyfunction!(files::looks_recurrent, module)?)?;
    module.add_function(wrap_pyfunction!(files::save, module)?)?;
    module.add_function(wrap_pyfunction!(files::to_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(files::list_layers, module)?)?;
    module.add_function(wrap_pyfunction!(files::from_onnx_arrays, module)?)?;
    Ok(())
}
