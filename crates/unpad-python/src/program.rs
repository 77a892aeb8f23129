//! A cell's program, from the JSON of its description.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use unpad_model::program::{self, from_description};

use crate::convert::Raise;

#[pyclass(frozen, module = "unpad._native")]
pub struct Program(pub program::Program);

#[pymethods]
impl Program {
    #[new]
    fn new(description: &str) -> PyResult<Self> {
        let parsed = serde_json::from_str(description).map_err(|error| PyValueError::new_err(error.to_string()))?;
        from_description(parsed).map(Self).raise()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}
