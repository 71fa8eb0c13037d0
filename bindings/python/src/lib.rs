//! The extension module `tokscope._native`. The package's Python files give it its public form.

mod errors;
mod interrupts;

mod hooks;
mod loading;
mod stream;

mod model;

use std::ffi::OsString;
use std::path::PathBuf;

use numpy::{PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use tokscope::TraceWriter;
use tokscope::cli::hosted::{self, Host};
use tokscope_bindings::Request;

use errors::raised;

#[pyfunction]
fn main(py: Python<'_>, words: Vec<OsString>, library: PathBuf, command: Vec<OsString>) -> u8 {
    py.detach(|| hosted::main(Host { library, command }, words))
}

#[pyfunction]
fn check_request(request: &str) -> PyResult<()> {
    Request::from_json(request).and_then(|request| request.check()).map_err(raised)
}

#[pyfunction]
fn sweep_rows(py: Python<'_>, path: PathBuf) -> PyResult<String> {
    let rows = py.detach(|| hosted::sweep_rows(&path).map(|rows| rows.to_string()));
    rows.map_err(errors::bad_input)
}

#[pyfunction]
fn write_trace(
    path: PathBuf,
    tokens: Vec<u32>,
    precision: &str,
    metadata: Vec<(String, String)>,
    arrays: Vec<(String, PyReadonlyArray2<'_, f32>)>,
) -> PyResult<()> {
    let precision = precision.parse().map_err(errors::bad_input)?;
    let mut writer = TraceWriter::create(path, &tokens, precision).map_err(errors::bad_input)?;
    for (name, array) in &arrays {
        writer
            .append_named(name, array.shape()[1], array.as_slice()?)
            .map_err(errors::bad_input)?;
    }
    metadata.iter().for_each(|(key, value)| writer.set_metadata(key, value));
    writer.finish().map_err(errors::bad_input)
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{check_request, main, model::Model, stream::Stream, sweep_rows, write_trace};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const PROBE_TEXT: &str = tokscope_verify::probes::TEXT;
}
