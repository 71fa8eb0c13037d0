//! From our errors to the package's exceptions.

use std::fmt::Display;

use pyo3::{PyErr, import_exception};
use tokscope_bindings::{Error, Kind};

import_exception!(tokscope._errors, ArgumentError);
import_exception!(tokscope._errors, BusyError);
import_exception!(tokscope._errors, ConstraintError);
import_exception!(tokscope._errors, DeviceError);
import_exception!(tokscope._errors, ContextFullError);
import_exception!(tokscope._errors, HookError);
import_exception!(tokscope._errors, InternalError);
import_exception!(tokscope._errors, ModelError);

/// A hook's own exception is raised again as it is, with its traceback.
pub fn raised(Error { kind, message, hook_error }: Error) -> PyErr {
    if let Some(Ok(exception)) = hook_error.map(|error| error.downcast::<PyErr>()) {
        return *exception;
    }
    match kind {
        Kind::Argument => ArgumentError::new_err(message),
        Kind::Model => ModelError::new_err(message),
        Kind::ContextFull => ContextFullError::new_err(message),
        Kind::Constraint => ConstraintError::new_err(message),
        Kind::Hook => HookError::new_err(message),
        Kind::Busy => BusyError::new_err(message),
        Kind::Device => DeviceError::new_err(message),
        Kind::Internal => InternalError::new_err(message),
    }
}

pub fn bad_input(error: impl Display) -> PyErr {
    ArgumentError::new_err(format!("{error:#}"))
}
