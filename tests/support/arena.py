"""Many guarded arrays in one allocation, for calls that take more than two."""

import numpy as np

import r4d
import reference
from guarded import GUARD, UNWRITTEN, Guarded


def raw(values, dtype):
    return reference.narrow(np.asarray(values), dtype)


def rounded(values, dtype):
    """As fp32, or as the integers that they are."""
    return reference.widen(raw(values, dtype), dtype).reshape(np.shape(values))


class Arena:
    def __init__(self, device, capacity):
        self.device, self.start, self.capacity = device, device.allocate(capacity), capacity
        self.ordinal = -1 if device.name == "cpu" else int(device.name.split(":")[1])
        self.clear()

    def clear(self, unaligned=False):
        """With `unaligned`, arrays are aligned to their elements and no further."""
        self.used, self.unaligned = 0, unaligned

    def _place(self, data, shape, dtype):
        guarded = Guarded(self.device, 0, self.start + self.used)
        self.used += (len(data) + 4 * len(GUARD)) // 16 * 16
        assert self.used <= self.capacity
        address = guarded.put(data, self.unaligned * reference.size(dtype))
        array = r4d.Array.at(address, shape, dtype, self.ordinal)
        array.owner = guarded
        return array

    def put(self, values, dtype):
        return self._place(raw(values, dtype), np.shape(values), dtype)

    def blank(self, shape, dtype):
        return self._place(UNWRITTEN * (reference.size(dtype) * int(np.prod(shape))), shape, dtype)


def fetch(array):
    dtype = list(reference.TYPES)[array.code]
    return reference.widen(array.owner.get(), dtype).reshape(array.shape)
