"""Telling failures apart, without importing the libraries that raise them."""

from ..errors import BrokenProcessError, EngineError

# After these CUDA fails every later call in the process.
_STICKY_CUDA_ERRORS = (
    "device-side assert",
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "unspecified launch failure",
    "launch timed out",
    "uncorrectable ecc",
)


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError)
        or any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__)
        or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))
    )


def poisons_cuda(error: BaseException) -> bool:
    text = str(error).lower() if isinstance(error, RuntimeError) else ""
    return "cuda" in text and any(sign in text for sign in _STICKY_CUDA_ERRORS)


def is_interruption(error: BaseException | None) -> bool:
    """Ctrl-C, a cancellation or an exit: a `with` block that ends in one must not wait for the queue to drain."""
    return error is not None and not isinstance(error, Exception)


def as_engine_error(cause: BaseException, what_happened: str) -> EngineError:
    if isinstance(cause, EngineError):
        return cause
    error = EngineError(f"{what_happened}: {type(cause).__name__}: {cause}")
    if poisons_cuda(cause):
        error = BrokenProcessError(f"{error} (CUDA can't be used again in this process)")
    error.__cause__ = cause
    return error


def contained(error: BaseException) -> Exception:
    """What callers get for user code's `error`: never something that would cancel their task or end their process."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    wrapped = RuntimeError(f"user code raised {error!r}")
    wrapped.__cause__ = error
    return wrapped
