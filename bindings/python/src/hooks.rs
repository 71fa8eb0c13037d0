//! Shows activations to Python. It gets copies, so an array that it keeps stays valid.

use numpy::{PyArray1, PyArray2, PyArrayMethods, PyReadonlyArray2};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use tokscope_bindings::Tap;

use crate::errors::HookError;
use crate::interrupts;

pub fn array_of(
    py: Python<'_>,
    values: Vec<f32>,
    width: usize,
) -> PyResult<Bound<'_, PyArray2<f32>>> {
    let rows = values.len() / width;
    PyArray1::from_vec(py, values).reshape([rows, width])
}

/// Calls `callback(name, values, positions, tokens)`, and takes the array that it returns.
pub fn call(callback: &Py<PyAny>, tap: &mut Tap<'_>) -> PyResult<()> {
    if tap.rows().is_empty() {
        return Ok(());
    }
    let (positions, tokens): (Vec<_>, Vec<_>) =
        tap.rows().iter().map(|row| (row.position, row.token)).unzip();
    Python::attach(|py| {
        let values = array_of(py, tap.values().to_vec(), tap.node().width)?;
        let returned = callback.bind(py).call1((tap.name(), values, positions, tokens));
        let returned =
            returned.map_err(|raised| match raised.is_instance_of::<PyException>(py) {
                true => raised,
                false => {
                    interrupts::keep(raised);
                    HookError::new_err(format!("the hook at {} was interrupted", tap.name()))
                }
            })?;
        let returned: PyReadonlyArray2<'_, f32> = returned.extract()?;
        let returned = returned.as_slice()?;
        if returned.len() != tap.values().len() {
            return Err(HookError::new_err(format!(
                "the hook at {} resized its array",
                tap.name()
            )));
        }
        tap.values_mut().copy_from_slice(returned);
        Ok(())
    })
}
