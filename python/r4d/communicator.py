"""The communicator. `docs/communicator.md` has the rules."""

import contextlib
import ctypes
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from . import _abi, _interrupts, _lifetime, _settings, arrays, queries
from . import _comm_calls as c
from ._abi import INT
from ._call import Call
from ._library import fetch, fitting, parse_reduce, sized, spelling
from ._quick import quick_sum
from ._shards import Shards
from ._tracing import untraced
from .arrays import Array
from .errors import Error, InvalidArgument
from .norm import Norms
from .sampler import Sampler

_DEFAULT_MAX_BYTES = 8 << 20
# As `timeout_ms`, it tells the other ranks that this one has a setting which is not valid.
_UNREADABLE = -1
# How long a rank that leaves a capture scope by an exception waits for its peers to leave too.
_UNWIND_SECONDS = 10.0


@dataclass(frozen=True)
class Progress:
    """How far a broadcast has come. A resumed one counts what it skipped as completed."""

    completed_elements: int
    total_elements: int
    completed_chunks: int
    total_chunks: int


def _config(rank: int, world_size: int, device: Any) -> Any:
    return sized(
        _abi.r4d_config,
        rank=fitting("rank", rank),
        world_size=fitting("world_size", world_size),
        device=spelling(f"cuda:{device}" if isinstance(device, int) else device),
    )


def workspace_bytes(
    world_size: int, device: Any = "cuda", max_bytes: int = _DEFAULT_MAX_BYTES
) -> int:
    """The size of a rank's workspace, and so of each of a `Communicator`'s `buffers`."""
    config = _config(0, world_size, device)
    config.max_bytes = _settings.byte_count("max_bytes", max_bytes)
    return int(fetch(c.workspace_bytes, INT, ctypes.byref(config)))


class Communicator(Shards, Norms, Sampler):
    """One rank of a group of 1 to 16 on one machine. All ranks make the same calls, in one order.

    The ranks connect in one of three ways: under a `rendezvous` name; through `exchange`, the
    application's own all-gather of bytes; or through `buffers`. Those are the addresses of zeroed
    memory that the application has mapped from every rank, each of `workspace_bytes(...)`.
    `multicast` is their multicast address, if they have one. After a fault, leave them allocated
    and unused until every rank has closed or died.

    `max_bytes` sizes the workspace, not the message. `timeout` is seconds or a `timedelta`; by
    default it is `R4D_TIMEOUT_MS`, or ten minutes. `exact=False` also allows sums in the switch's
    own order. `tuning` changes the cost model or sets crossovers, as `R4D_TUNING` does.

    `transport` is "p2p", "host" for pinned host memory, or "auto", which takes P2P unless two ranks
    lack peer access or fail the link probe. By default it is `R4D_TRANSPORT`, or "auto". On the
    host transport, `link` is "host".
    """

    def __init__(
        self,
        rank: int,
        world_size: int,
        device: Any = "cuda",
        *,
        rendezvous: str | None = None,
        exchange: Callable[[bytes], Sequence[bytes]] | None = None,
        buffers: Sequence[int] | None = None,
        multicast: int = 0,
        max_bytes: int = _DEFAULT_MAX_BYTES,
        timeout: float | timedelta | None = None,
        exact: bool = True,
        tuning: str | None = None,
        transport: str | None = None,
    ) -> None:
        if sum(way is not None for way in (rendezvous, exchange, buffers)) != 1:
            raise InvalidArgument("give exactly one of rendezvous, exchange and buffers")
        _interrupts.watch_main_thread()
        _interrupts.watch_sigint()
        _lifetime.release_dropped()
        config, refusal = _config(rank, world_size, device), None
        config.tuning = None if tuning is None else spelling(tuning)
        config.transport = None if transport is None else spelling(transport)
        try:
            config.max_bytes = _settings.byte_count("max_bytes", max_bytes)
            config.timeout_ms = _settings.milliseconds(timeout)
            config.inexact = not _settings.switch("exact", exact)
        except InvalidArgument as error:
            config.timeout_ms, refusal = _UNREADABLE, error
        try:
            if exchange is not None:
                self._handle = _create_by_exchange(config, exchange)
            elif buffers is not None:
                self._handle = _create_on_buffers(config, buffers, multicast)
            else:
                self._handle = fetch(c.create, INT, ctypes.byref(config), spelling(rendezvous))
        except Error as error:
            raise (refusal or error) from None

        info = sized(_abi.r4d_info)
        c.info(self._handle, ctypes.byref(info))
        self.rank: int = info.rank
        self.world_size: int = info.world_size
        self.device = "cpu" if info.device == arrays.CPU else f"cuda:{info.device}"
        self.workspace_bytes: int = info.workspace_bytes
        self.link: str = info.link.decode()
        self.multimem = bool(info.multimem)
        self._resources = _lifetime.Resources(
            self._handle, info.device, repr(self), is_adopted=buffers is not None
        )
        self._owner = self._resources.owner()
        self._quick_sum = quick_sum(self._handle, info.device, self._owner)

    def all_reduce(
        self,
        x: Any,
        out: Any = None,
        op: Any = "sum",
        kernel: str | None = None,
        *,
        stream: Any = None,
        compress: str | None = None,
    ) -> Any:
        """The reduction of every rank's `x`. `out=x` works in place.

        `compress="wht6"` sends a sum of bf16 or fp16 in 6 bits for each value. The result is then
        lossy, and still the same on all ranks.
        """
        if (
            kernel is None
            and compress is None
            and stream is None
            and op == "sum"
            and (result := self._quick_sum(x, out)) is not None
        ):
            return result
        return self._all_reduce(x, out, op, kernel, stream, compress)

    @untraced
    def _all_reduce(
        self, x: Any, out: Any, op: Any, kernel: str | None, stream: Any, compress: Any
    ) -> Any:
        codec = _settings.codec("compress", compress)
        call = Call(self._resources, stream, x)
        source = call.view("x", x)
        code = arrays.reducible(source)
        out, target = call.result("out", out, x, [source.dtype], source.shape)
        call.run(
            _abi.OP_ALLREDUCE,
            kernel,
            None,
            source.address,
            target,
            source.numel,
            code,
            parse_reduce(op),
            0,
            codec,
        )
        return out

    @untraced
    def broadcast(
        self,
        x: Any,
        root: int = 0,
        max_chunk_bytes: int | None = None,
        progress: Callable[[Progress], object] | None = None,
        start_element: int = 0,
        *,
        stream: Any = None,
        kernel: str | None = None,
    ) -> Any:
        """Copies the root's `x`, of any dtype, over every other rank's.

        `progress` is called before the first chunk and after each, and makes the call block. If it
        raises, every rank stops with an error. `start_element` resumes at a chunk boundary.
        """
        call = Call(self._resources, stream, x)
        array = call.view("x", x, written=root != self.rank)
        code, root = array.code, fitting("root", root)
        if fitting("start_element", start_element) < 0:
            raise InvalidArgument(f"start_element is {start_element}")
        if code is not None and max_chunk_bytes is None and progress is None and not start_element:
            call.run(_abi.OP_BROADCAST, kernel, None, 0, array.address, array.numel, code, 0, root)
            return x
        budget = _settings.byte_count("max_chunk_bytes", max_chunk_bytes)
        options = sized(
            _abi.r4d_broadcast_options,
            max_chunk_bytes=budget,
            start_element=start_element,
            element_bytes=array.itemsize,
        )

        def report(_: object, counts: Any) -> None:
            assert progress is not None
            progress(
                Progress(*(getattr(counts.contents, name) for name in Progress.__annotations__))
            )

        with c.Relay(report) as relay:
            if progress is not None:
                options.progress = type(options.progress)(relay)
            code = arrays.U8 if code is None else code
            call.run(
                _abi.OP_BROADCAST, kernel, options, 0, array.address, array.numel, code, 0, root
            )
        return x

    @untraced
    def barrier(self, *, stream: Any = None, kernel: str | None = None) -> None:
        """Later work on the stream waits until every rank is here. On the CPU, the caller does."""
        Call(self._resources, stream).run(_abi.OP_BARRIER, kernel)

    def select(self, op: str, **geometry: Any) -> str | None:
        """Like `r4d.select`, for this group, and alike on all ranks. `numel` counts the input."""
        return queries.ask(functools.partial(c.select, self._handle), op, geometry)

    def explain(self, op: str, **geometry: Any) -> list[queries.Verdict]:
        """Like `r4d.explain`, for this group."""
        return queries.verdicts(functools.partial(c.explain, self._handle), op, geometry)

    def check(self) -> None:
        """Raises if a kernel that has run has failed. It does not synchronise."""
        c.check(self._handle)
        self._resources.let_go_of_finished()

    def synchronize(self) -> None:
        """Waits for this communicator's kernels, on any stream or in graphs, and then checks."""
        c.synchronize(self._handle)
        self._resources.let_go_of_finished()

    def abort(self) -> None:
        """Ends this rank's waits and its peers', for good. Any thread may call it."""
        c.abort(self._handle)

    @untraced
    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """An array on which collectives skip the staging copy. All ranks call together.

        It is a tensor, or a NumPy array if the device is the CPU and `dtype` is not torch's. Its
        memory goes once it has been dropped, and also unregistered or its communicator closed.
        """
        shape, itemsize = arrays.as_shape(shape), arrays.dtype_facts(dtype)[1]
        return arrays.wrap(self.allocate(max(math.prod(shape), 1) * itemsize), shape, dtype)

    def allocate(self, size: int) -> Array:
        """`empty` as plain bytes, for applications without torch or NumPy."""
        _lifetime.release_dropped()
        address, ordinal = INT(), self._resources.ordinal
        buffer = fetch(c.alloc, INT, self._handle, fitting("size", size), ctypes.byref(address))
        owner = _lifetime.buffer_owner(buffer, ordinal)
        return Array(address.value, (size,), "uint8", 1, ordinal, owner)

    @untraced
    def register(self, x: Any) -> None:
        """Lets collectives within `x` skip the staging copy, if the peers can map its memory.

        All ranks call together. That memory is kept until `unregister` or `close`.
        """
        _lifetime.release_dropped()
        array = Call(self._resources, None, x).view("x", x, written=True)
        c.register(self._handle, array.address, array.numel * array.itemsize)
        # A storage keeps its memory when its tensor is given another.
        keeper = array.owner.untyped_storage() if arrays.is_tensor(array.owner) else None
        self._resources.registered.append((x, array, keeper))

    @untraced
    def unregister(self, x: Any) -> None:
        """Undoes `register` or `empty`. All ranks call together, on what they shared together."""
        _lifetime.release_dropped()
        registered = self._resources.registered
        # `x` may have been given other memory since.
        addresses = [array.address for given, array, _ in registered if given is x]
        address = (addresses or [Call(self._resources, None, x).view("x", x).address])[-1]
        c.unregister(self._handle, address)
        if found := [i for i, entry in enumerate(registered) if entry[1].address == address]:
            del registered[found[-1]]

    @contextlib.contextmanager
    def capture(self, sample: Any = None) -> Iterator[None]:
        """Registers, as it ends, the arrays of the calls that were captured in graphs inside it.

        All ranks enter and leave it together, outside any graph capture. `sample` is an array from
        the allocator of those arrays. If every rank's can be shared, captured calls take the kernel
        that is best for registered arrays, and all ranks must then replay such a graph together.
        """
        address = 0 if sample is None else arrays.view("sample", sample, 0).address
        c.begin_capture(self._handle, address)
        try:
            yield
        except BaseException:
            # The peers may be waiting for a call that the exception skipped.
            timer = threading.Timer(_UNWIND_SECONDS, self._abort_if_open)
            timer.start()
            try:
                with contextlib.suppress(Error):
                    c.end_capture(self._handle)
            finally:
                timer.cancel()
            raise
        if not self._resources.is_closed:
            c.end_capture(self._handle)

    def close(self) -> None:
        """Waits for this communicator's kernels, and frees it. Closing again does nothing.

        Having closed, it raises any failure that no call has raised yet, unless this rank aborted.
        """
        try:
            self._resources.close()
        finally:
            _lifetime.release_dropped()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # The peers will never get the calls that the exception skipped.
        if kind is not None:
            self._abort_if_open()
        self.close()

    def _abort_if_open(self) -> None:
        # It may be closed already, or be a forked child's copy.
        with contextlib.suppress(InvalidArgument):
            self.abort()

    def __deepcopy__(self, _: object) -> "Communicator":
        """A copy of a model shares its communicator, as it must."""
        return self

    def __repr__(self) -> str:
        return f"<r4d.Communicator: rank {self.rank} of {self.world_size} on {self.device}>"


def _create_by_exchange(config: Any, exchange: Callable[[bytes], Sequence[bytes]]) -> int:
    def gather(_: object, mine: int, size: int, into: int) -> None:
        answer = exchange(ctypes.string_at(mine, size))
        joined = bytes(answer) if isinstance(answer, bytes | bytearray) else b"".join(answer)
        if len(joined) != size * config.world_size:
            raise InvalidArgument(
                f"the exchange gave {len(joined)} bytes, "
                f"not {size} from each of {config.world_size} ranks"
            )
        ctypes.memmove(into, joined, len(joined))

    with c.Relay(gather) as relay:
        return int(
            fetch(c.create_by_exchange, INT, ctypes.byref(config), _abi.r4d_exchange(relay), 0)
        )


def _create_on_buffers(config: Any, buffers: Sequence[int], multicast: int) -> int:
    if len(buffers) != config.world_size:
        raise InvalidArgument(f"there are {len(buffers)} buffers for {config.world_size} ranks")
    addresses = (INT * len(buffers))(*(fitting("a buffer", address) for address in buffers))
    multicast = fitting("multicast", multicast)
    size = fetch(c.workspace_bytes, INT, ctypes.byref(config))
    return int(fetch(c.create_on_buffers, INT, ctypes.byref(config), addresses, size, multicast))
