"""The package's exceptions."""


class TokscopeError(Exception):
    """The base of them all."""


class ArgumentError(TokscopeError, ValueError):
    """A setting, a prompt or a hook's name is wrong."""


class ContextFullError(ArgumentError):
    """The prompt does not fit in the context."""


class ConstraintError(ArgumentError):
    """A schema, regular expression or grammar cannot be enforced."""


class ModelError(TokscopeError):
    """The model is missing or damaged, or uses something that is not implemented."""


class HookError(TokscopeError, ValueError):
    """A hook returned something that cannot replace its array."""


class BusyError(TokscopeError, RuntimeError):
    """The model cannot take this call here, as from inside one of its own hooks."""


class DeviceError(TokscopeError, RuntimeError):
    """A GPU is missing, has too little memory, or has failed."""


class VerifyError(TokscopeError):
    """`verify` or `diff` could not reach a verdict."""


class DataError(TokscopeError):
    """The data could not be read, or holds nothing to use."""


class TrainError(TokscopeError):
    """`train` could not start, or its loss stopped being finite."""


class InternalError(TokscopeError):
    """A bug in tokscope."""


class TokscopeWarning(UserWarning):
    """The call goes on, but may not do what was meant."""
