"""The sampler's formula in NumPy, on a whole vocabulary at once."""

import numpy as np

from arena import rounded

TICKETS = 1 << 24
# Counter, key and result, from the known-answer file of Random123 (D. E. Shaw Research).
PHILOX_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def philox(counter, key):
    for turn in range(10):
        (high0, low0), (high2, low2) = (
            divmod(counter[k] * factor, 2**32) for k, factor in [(0, 0xD2511F53), (2, 0xCD9E8D57)]
        )
        k0, k1 = (key[0] + turn * 0x9E3779B9) % 2**32, (key[1] + turn * 0xBB67AE85) % 2**32
        counter = [high2 ^ counter[1] ^ k0, low2, high0 ^ counter[3] ^ k1, low0]
    return counter


def token_for(ids, tickets, key, step):
    seed, turn, position = (int(word) for word in key)
    seed, turn, position = (
        divmod(word % 2**64, 2**32)[::-1] for word in (seed, turn, position + step)
    )
    number = philox([*turn, position[0], position[1] ^ 0x50503301], seed)[0] % TICKETS
    return ids[np.argmax(np.cumsum(tickets) > number)]


def biased(logits, previous, slot_of_token, cache, w1, w2):
    def bias(token):
        if slot_of_token[token] >= 0:
            return cache[slot_of_token[token]]
        # Unlike `sum`, this adds from left to right.
        return rounded(np.cumsum(w1[token] * w2, axis=1, dtype=np.float32)[:, -1], "bf16")

    return rounded(logits + np.stack([bias(token) for token in previous]), "bf16")


def check_row(row, key, is_sampled, temperature, step, token, ids, q, error):
    cannot_draw = is_sampled and not 0 < temperature < np.inf
    if cannot_draw or np.isnan(row).any() or not np.isfinite(row.max(initial=-np.inf)):
        assert (error, token, q.any()) == (1, 0, False)
        return
    best = np.argsort(-row, kind="stable")[:32]
    assert error == 0
    assert ids.tolist() == sorted(best) + [-1] * (32 - len(best))
    if not is_sampled:
        assert (token, q.any()) == (best[0], False)
        return
    with np.errstate(over="ignore"):
        exponents = (row[best] - row[best[0]]) / np.float32(temperature)
    weights = np.exp(exponents.astype(np.float64)).astype(np.float32).astype(np.float64)
    expected = np.floor(weights / weights.sum() * TICKETS)
    expected[0] += TICKETS - expected.sum()
    tickets = q.astype(np.float64) * TICKETS
    assert tickets.sum() == TICKETS and not (tickets % 1).any()
    assert np.abs(tickets[: len(best)] - expected[np.argsort(best)]).max() <= 2
    assert token == token_for(ids, tickets, key, step)
