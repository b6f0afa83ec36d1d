"""Checks that a group's answers and launches follow the crossovers in R4D_TUNING."""

from comm_fixture import Case, Fixture


def follows(me, cases):
    """Each case is an op, the bytes of a bf16 input, and the choices there.

    Only rank 0 leaves the row to the library. Ranks that launch different rows get a `Mismatch`.
    """
    fixture = Fixture(me, exact=True)
    for op, size, choices in cases:
        offered = fixture.comm.multimem and op == "all_gather"
        serving = [name for name in choices if offered or "multimem" not in name]
        answer = fixture.comm.select(op, dtype="bf16", numel=size // 2)
        assert (answer or "fallback") == serving[0], (op, size)
        row = next(name for name in serving if name != "fallback")
        shard = size // 2 // (me.world if op == "reduce_scatter" else 1)
        fixture.check(Case(op, "bf16", shard), row if me.rank else None)
    fixture.close()
