"""Fast, bit-exact collectives inside one machine."""

from . import queries as _queries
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
    ar_oneshot_3rank_exact,
    ar_set_timeout_ms,
)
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
from .queries import abi_version, explain, kernels, library_path, select, selections

__version__ = _queries.version()
AR_MAX_BLOCKS = _queries.constant("AR_MAX_BLOCKS")
AR_WHT6_GROUP = _queries.constant("AR_WHT6_GROUP")
AR_WHT6_BITS = _queries.constant("AR_WHT6_BITS")

__all__ = [
    "AR_MAX_BLOCKS",
    "AR_WHT6_BITS",
    "AR_WHT6_GROUP",
    "Aborted",
    "Error",
    "InvalidArgument",
    "Mismatch",
    "OutOfMemory",
    "PeerFailed",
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
    "ar_oneshot_3rank_exact",
    "ar_set_timeout_ms",
    "explain",
    "kernels",
    "library_path",
    "select",
    "selections",
]
