"""Uses the bare API on guarded arrays, and checks each call against the reference."""

import reference
from guarded import Guarded
from r4d.testing.bare_buffers import BareBuffers

KIB, MIB = 1 << 10, 1 << 20


def lamport_limit(me):
    """As in src/bare/entries.rs. Longer messages take the flag protocol."""
    return 512 if me.device.name == "cpu" else MIB


class Fixture(BareBuffers):
    def __init__(self, me, max_bytes=2 * MIB):
        self.inp, self.out = Guarded(me.device, max_bytes), Guarded(me.device, max_bytes)
        self.seed = 0
        super().__init__(me, max_bytes)

    def prepare(self, dtype, numel, inputs=None, offsets=(0, 0), in_place=False, arrays=None):
        """Loads new data. Gives a function that makes the call, and one that checks its result."""
        self.seed += 1
        source, target = arrays or (self.inp, self.out)
        inputs = inputs or reference.random_inputs(self.seed, self.me.world, dtype, numel)
        mine, width = inputs[self.me.rank], reference.size(dtype)
        inp = source.put(mine, offsets[0] * width)
        out = inp if in_place else target.blank(len(mine), offsets[1] * width)

        def call():
            self.all_reduce(inp, out, numel, reference.code(dtype), 4 + self.seed % 45)

        def verify():
            about = f"{numel} {dtype} at offsets {offsets}, in place: {in_place}"
            got = (source if in_place else target).get()
            reference.assert_same(got, reference.reduce(inputs, dtype), about)
            assert in_place or source.get() == mine, "the input was changed"

        return call, verify

    def check(self, *case, **options):
        call, verify = self.prepare(*case, **options)
        call()
        verify()
