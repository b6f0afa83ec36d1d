"""The top-32 sampler over a sharded vocabulary. `docs/fused.md` has the formula."""

import ctypes
from collections.abc import Mapping
from typing import Any, NamedTuple

from ._abi import OP_SAMPLE_TOP32, r4d_markov, r4d_sampling
from ._call import Call, expect
from ._library import fitting, parse_dtype, real, sized
from ._lifetime import Resources
from ._tracing import untraced
from .errors import InvalidArgument

_CANDIDATES = 32
_INDICES = ["int32", "int64"]
_BF16 = ["bfloat16"]


class Markov(NamedTuple):
    """A bias on the logits, from each row's previous token. The matrices are bf16."""

    slot_of_token: Any
    """[vocabulary], int32 or int64: a row of `cache`, or a negative number if there is none."""
    cache: Any
    """[slots, local vocabulary]"""
    w1: Any
    """[vocabulary, rank]"""
    w2: Any
    """[local vocabulary, rank]"""


class Sampled(NamedTuple):
    token: Any
    """[B] int32"""
    ids: Any
    """[B, 32] int32, ascending; -1 where there is no candidate"""
    q: Any
    """[B, 32] fp32: the probabilities that were drawn from, or zeros for a greedy row"""
    error: Any
    """[B] int32: 0, or 1 for an invalid row, or 2 if the exchange failed"""


class Sampler:
    _resources: Resources

    @untraced
    def sample_top32(
        self,
        logits: Any,
        vocab_offset: int = 0,
        keys: Any = None,
        sample: Any = None,
        temperature: Any = 1.0,
        step: int = 0,
        markov: Any = None,
        previous: Any = None,
        *,
        out: Any = None,
        stream: Any = None,
        kernel: str | None = None,
    ) -> Sampled:
        """Draws a token for each row from its 32 largest logits over all ranks. All get the same.

        `logits` is this rank's shard, from `vocab_offset` on. `keys` is [B, 3] int64: seed, round
        and position. `sample` is a bool for each row; False takes the best token. `temperature` is
        a number, or [B] fp32. `markov` is a `Markov`, or any object or mapping with its names.
        `out` is an earlier result to overwrite.
        """
        call = Call(self._resources, stream, logits)
        source, stride = call.strided("logits", logits, 2)
        rows, width = source.shape
        if fitting("vocab_offset", vocab_offset) < 0:
            raise InvalidArgument(f"vocab_offset is {vocab_offset}, below zero")
        arguments = sized(
            r4d_sampling,
            rows=rows,
            shard_size=width,
            vocab_offset=vocab_offset,
            logits=source.address,
            logits_stride=stride,
            dtype=parse_dtype(source.dtype),
            keys=call.input("keys", keys, ["int64", "uint64"], (rows, 3)).address,
            step=fitting("step", step),
        )
        if getattr(temperature, "shape", ()):
            each = call.input("temperature", temperature, ["float32"], (rows,))
            arguments.temperatures = each.address
        else:
            arguments.temperature = real("temperature", temperature)
        if sample is not None:
            flags = ["bool", "uint8", "opaque8"]
            arguments.sample = call.input("sample", sample, flags, (rows,)).address
        if markov is not None:
            arguments.markov = ctypes.pointer(_bias(call, markov, previous, rows, width))
        given = Sampled(*_fields("out", out, Sampled._fields)) if out is not None else None

        def result(name: str, dtype: str, *shape: int) -> Any:
            place = None if given is None else getattr(given, name)
            made, address = call.result(name, place, logits, [dtype], (rows, *shape))
            setattr(arguments, name, address)
            return made

        drawn = Sampled(
            result("token", "int32"),
            result("ids", "int32", _CANDIDATES),
            result("q", "float32", _CANDIDATES),
            result("error", "int32"),
        )
        call.run(OP_SAMPLE_TOP32, kernel, arguments)
        return drawn


def _bias(call: Call, markov: Any, previous: Any, rows: int, width: int) -> Any:
    given = Markov(*_fields("markov", markov, Markov._fields))
    w1 = call.view("w1", given.w1)
    if len(w1.shape) != 2:
        raise InvalidArgument(f"w1 has shape {w1.shape}, not [vocabulary, rank]")
    tokens, rank = expect("w1", w1, _BF16, w1.shape).shape
    slot_of_token = call.input("slot_of_token", given.slot_of_token, _INDICES, (tokens,))
    cache, cache_stride = call.strided("cache", given.cache, 2)
    earlier, earlier_stride = call.strided("previous", previous, 1)
    return sized(
        r4d_markov,
        previous=expect("previous", earlier, _INDICES, (rows,)).address,
        previous_stride=earlier_stride,
        previous_dtype=earlier.code,
        vocab_size=tokens,
        slot_of_token=slot_of_token.address,
        slot_dtype=slot_of_token.code,
        cache=expect("cache", cache, _BF16, (cache.shape[0], width)).address,
        cache_stride=cache_stride,
        slots=cache.shape[0],
        w1=w1.address,
        w2=call.input("w2", given.w2, _BF16, (width, rank)).address,
        rank=rank,
    )


def _fields(name: str, holder: Any, names: tuple[str, ...]) -> list[Any]:
    try:
        return [
            holder[key] if isinstance(holder, Mapping) else getattr(holder, key) for key in names
        ]
    except (KeyError, AttributeError):
        raise InvalidArgument(f"{name} must hold {', '.join(names)}") from None
