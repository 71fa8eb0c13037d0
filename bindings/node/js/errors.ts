/** The base of every error that tokscope throws. An abort throws its signal's reason instead. */
export class TokscopeError extends Error {
  override readonly name: string = "TokscopeError";
}

/** A setting or a prompt is wrong, or the model has been closed. */
export class ArgumentError extends TokscopeError {
  override readonly name = "ArgumentError";
}

/** The model is missing or damaged, or uses something that is not implemented. */
export class ModelError extends TokscopeError {
  override readonly name = "ModelError";
}

/** The prompt does not fit in the context. */
export class ContextFullError extends TokscopeError {
  override readonly name = "ContextFullError";
}

/** A schema, regular expression or grammar cannot be enforced. */
export class ConstraintError extends TokscopeError {
  override readonly name = "ConstraintError";
}

/** The model cannot take this call now. */
export class BusyError extends TokscopeError {
  override readonly name = "BusyError";
}

/** A GPU is missing, has too little memory, or has failed. */
export class DeviceError extends TokscopeError {
  override readonly name = "DeviceError";
}

/** A bug in tokscope. The model may have to be loaded again. */
export class InternalError extends TokscopeError {
  override readonly name = "InternalError";
}

/** The package has no addon that runs on this system. */
export class PlatformError extends TokscopeError {
  override readonly name = "PlatformError";
}
