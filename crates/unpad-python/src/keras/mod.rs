//! The time loop of a Keras layer, on memory that TensorFlow, JAX or PyTorch owns.

mod masked;
mod passes;
mod xla;

use numpy::PyReadonlyArrayDyn;
use pyo3::prelude::*;

use self::passes::{Loop, Pass};
use crate::convert::{AnyArray, Raise, by_real, is_f64, read, released, write};
use crate::openmp::on_threads;

/// A [`Loop`] on NumPy arrays. [`Pass`] says what the sources and the targets are.
#[pyclass(frozen, module = "unpad._native")]
struct KerasLoop(Loop);

#[pymethods]
impl KerasLoop {
    #[new]
    fn new(description: &str) -> PyResult<Self> {
        Loop::from_json(description.as_bytes()).map(Self).raise()
    }

    #[getter]
    fn tape_stride(&self) -> usize {
        self.0.tape_stride()
    }

    fn run(
        &self,
        backward: bool,
        mask: PyReadonlyArrayDyn<bool>,
        sources: Vec<AnyArray>,
        targets: Vec<AnyArray>,
        threads: Option<usize>,
    ) -> PyResult<()> {
        let pass = if backward { Pass::Backward } else { Pass::Forward };
        by_real!(sources.first().is_some_and(is_f64), T => {
            let sources = sources.iter().map(read::<T>).collect::<PyResult<Vec<_>>>()?;
            let mut targets = targets.iter().map(write::<T>).collect::<PyResult<Vec<_>>>()?;
            let sources = Vec::from_iter(sources.iter().map(|array| array.as_array()));
            let targets = Vec::from_iter(targets.iter_mut().map(|array| array.as_array_mut()));
            let (py, mask) = (mask.py(), mask.as_array());
            released(py, || on_threads(threads, || self.0.run(pass, mask, sources, targets)))
        })
    }
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<KerasLoop>()?;
    module.add_function(wrap_pyfunction!(xla::xla_handlers, module)?)
}
