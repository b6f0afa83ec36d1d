"""All-reduce, residual and RMSNorm in fp64, and arrays to try it on."""

import zlib
from dataclasses import dataclass

import numpy as np

import reference
from arena import fetch, raw, rounded

_CODES = np.arange(128)
FP8 = np.where(_CODES < 8, _CODES * 2.0**-9, (8 + _CODES % 8) * 2.0 ** (_CODES // 8 - 10))[:127]


def to_fp8(values):
    """The nearest e4m3fn, or of two the even one."""
    magnitudes = np.minimum(np.abs(values), 448)
    below, above = (
        np.searchsorted((FP8[1:] + FP8[:-1]) / 2, magnitudes, side) for side in ("left", "right")
    )
    return np.where(below % 2, above, below) + 128 * np.signbit(values)


@dataclass
class Norm:
    rows: int
    cols: int
    dtype: str = "bf16"
    fp8: bool = True
    unit_offset: bool = True
    has_residual: bool = True
    in_place: bool = False
    eps: float = 1e-6
    fp32_weight: bool = False
    group_size: int | None = None
    is_static: bool = False
    multiplies: bool = False
    """As the bare entry does, by 1 / 448."""

    def load(self, me, arena, seed):
        random, shape, dtype = np.random.default_rng(seed), (self.rows, self.cols), self.dtype
        # Some rows are so faint that eps, or the least scale, decides.
        sizes = random.choice([0, 1e-7, 1e-3, 1, 1, 50], (self.rows, 1)).astype("f4")
        *xs, residual = rounded(sizes * random.standard_normal((me.world + 1, *shape), "f4"), dtype)
        weight_dtype = "fp32" if self.fp32_weight else dtype
        weight = random.normal(0, 1, self.cols) * random.choice([1e-4, 1], self.cols)
        weight = rounded(weight, weight_dtype)
        summed = reference.widen(reference.reduce([raw(x, dtype) for x in xs], dtype), dtype)
        self.values = (
            summed.reshape(shape) + residual if self.has_residual else summed.reshape(shape)
        )
        self.gain = weight.astype(np.float64) + 1 if self.unit_offset else weight

        self.inp, self.weight = arena.put(xs[me.rank], dtype), arena.put(weight, weight_dtype)
        self.residual = arena.put(residual, dtype) if self.has_residual else None
        reuses = self.in_place and not self.fp8
        self.out = self.inp if reuses else arena.blank(shape, "u8" if self.fp8 else dtype)
        self.residual_out = (self.in_place and self.residual) or arena.blank(shape, dtype)
        groups = self.cols // (self.group_size or self.cols)
        is_dynamic = self.fp8 and not self.is_static
        self.scale = arena.blank((self.rows, groups), "fp32") if is_dynamic else None
        # It is small enough that the largest values are clamped.
        self.static = arena.put(random.uniform(0.004, 0.01, 1), "fp32") if self.is_static else None
        return self

    def outputs(self):
        return [array for array in (self.out, self.residual_out, self.scale) if array]

    def verify(self):
        """Gives a digest of the results, for the ranks to compare."""
        reference.assert_same(self.residual_out.owner.get(), raw(self.values, self.dtype), self)
        wide = self.values.astype(np.float64)
        exact = wide * self.gain / np.sqrt((wide**2).mean(1, keepdims=True) + self.eps)
        # Where fp32 arithmetic may round the other way, these two differ.
        low, high = (rounded(exact * (1 + error), self.dtype) for error in (-1e-5, 1e-5))
        got = fetch(self.out)
        if self.is_static:
            low, high = (to_fp8(n * (1 / fetch(self.static))) for n in (low, high))
        elif self.fp8:
            groups = (*self.scale.shape, self.group_size or self.cols)
            low, high, got = (n.reshape(groups) for n in (low, high, got))
            scale, least = fetch(self.scale)[..., None], np.float32(1) / (448 * 512)
            peaks = [abs(n).max(2, keepdims=True) for n in (low, high)]
            scales = [n * (1 / np.float32(448)) if self.multiplies else n / 448 for n in peaks]
            scales = [np.maximum(scale, least) for scale in scales]
            assert ((scale == scales[0]) | (scale == scales[1])).all(), self
            low, high = (to_fp8(n * (1 / scale)) for n in (low, high))
        assert ((got == low) | (got == high)).all(), self
        return [zlib.crc32(array.owner.get()) for array in self.outputs()]

    def is_poisoned(self):
        out = fetch(self.out)
        floats = [fetch(array) for array in self.outputs()[self.fp8 :]]
        return all(np.isnan(x).all() for x in floats) and (not self.fp8 or (out == 0x7F).all())
