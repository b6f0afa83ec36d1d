"""Fast, bit-exact collectives inside one machine."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

from . import queries as _queries
from . import rows as _rows
from .arrays import Array
from .bare import (
    ar_check,
    ar_get_timeout_ms,
    ar_ipc_alloc,
    ar_ipc_close,
    ar_ipc_enable_peer,
    ar_ipc_free,
    ar_ipc_memzero,
    ar_ipc_open,
    ar_oneshot_2rank_exact,
    ar_oneshot_2rank_exact_nq,
    ar_oneshot_2rank_wht6,
    ar_oneshot_3rank_exact,
    ar_set_timeout_ms,
)
from .communicator import Communicator, Progress, workspace_bytes
from .errors import (
    Aborted,
    Error,
    InvalidArgument,
    Mismatch,
    OutOfMemory,
    PeerFailed,
    Timeout,
    Unsupported,
)
from .norm import Normed
from .queries import abi_version, explain, kernels, library_path, select, selections
from .sampler import Markov, Sampled

__version__ = _queries.version()
AR_MAX_BLOCKS = _queries.constant("AR_MAX_BLOCKS")
AR_WHT6_GROUP = _queries.constant("AR_WHT6_GROUP")
AR_WHT6_BITS = _queries.constant("AR_WHT6_BITS")

__all__ = [
    "AR_MAX_BLOCKS",
    "AR_WHT6_BITS",
    "AR_WHT6_GROUP",
    "Aborted",
    "Array",
    "Communicator",
    "Error",
    "InvalidArgument",
    "Markov",
    "Mismatch",
    "Normed",
    "OutOfMemory",
    "PeerFailed",
    "Progress",
    "Sampled",
    "Timeout",
    "Unsupported",
    "__version__",
    "abi_version",
    "ar_check",
    "ar_get_timeout_ms",
    "ar_ipc_alloc",
    "ar_ipc_close",
    "ar_ipc_enable_peer",
    "ar_ipc_free",
    "ar_ipc_memzero",
    "ar_ipc_open",
    "ar_oneshot_2rank_exact",
    "ar_oneshot_2rank_exact_nq",
    "ar_oneshot_2rank_wht6",
    "ar_oneshot_3rank_exact",
    "ar_set_timeout_ms",
    "explain",
    "kernels",
    "library_path",
    "select",
    "selections",
    "workspace_bytes",
]


def __getattr__(name: str) -> _Callable[..., _Any]:
    """Every kernel is an attribute of this module."""
    if name not in _rows.FUNCTIONS:
        raise AttributeError(f"module 'r4d' has no attribute {name!r}")
    return _rows.FUNCTIONS[name]
