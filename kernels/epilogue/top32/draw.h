// From a row's 32 best keys to its probabilities and its token. One warp does it.
//
// The probabilities are counted in 2^24 lottery tickets, so that they sum to exactly 1.
#pragma once

#include "epilogue/top32/best.h"
#include "epilogue/top32/logits.h"
#include "epilogue/top32/philox.h"

namespace r4d {

constexpr u32 kTickets = 1 << 24;
// In place of a ticket's number.
constexpr u32 kGreedy = kTickets;

R4D_FN u32 winning_ticket(const r4d_sampling& call, u32 row) {
  const u64 seed = element<u64>(call.keys, 3 * row), round = element<u64>(call.keys, 3 * row + 1);
  const u64 position = element<u64>(call.keys, 3 * row + 2) + call.step;
  if (call.sample && !element<u8>(call.sample, row)) return kGreedy;
  const Halves counter{round, position ^ u64{0x50503301} << 32};
  return philox(bit_cast<Pack>(counter), seed).word[0] % kTickets;
}

R4D_FN float temperature_of(const r4d_sampling& call, u32 row) {
  return call.temperatures ? bit_cast<float>(element<u32>(call.temperatures, row))
                           : float(call.temperature);
}

// For x up to 0. Libraries differ in their last bit, so this one uses only the four operators, in
// fp64. What it cuts to zero could neither earn a ticket nor change the total.
R4D_FN float exponential(float x) {
  if (!(x > -80)) return 0;
  const int twos = int(x * 1.4426950408889634 - 0.5);
  const double rest = x - twos * 0.6931471805599453;
  double series = 1;
  R4D_UNROLL
  for (int k = 11; k > 0; --k) series = 1 + rest * (1.0 / k) * series;
  return float(series * bit_cast<double>(u64(1023 + twos) << 52));
}

R4D_FN void store_word(void* array, u32 i, u32 word) {
  store_local(static_cast<u32*>(array) + i, word);
}

// The outcome of a row that has no token: an invalid one, or one whose exchange failed.
R4D_FN void give_no_token(const r4d_sampling& call, u32 row, bool has_failed) {
  Keys::each([&](u32 i, u32) {
    store_word(call.ids, row * CANDIDATES + i, ~0u);
    store_word(call.q, row * CANDIDATES + i, has_failed ? poison().word[0] : 0);
    if (i == 0) store_word(call.token, row, 0), store_word(call.error, row, 1 + has_failed);
  });
}

R4D_FN void draw(const r4d_sampling& call, u32 row, const Keys& best, u32 winner,
                 float temperature) {
  const float top = logit_in(best.fold([](u64 a, u64 b) { return most(a, b); }));
  constexpr u32 kInfinity = 0x7f800000;
  const bool can_draw = winner == kGreedy || bit_cast<u32>(temperature) - 1 < kInfinity - 1;
  if (magnitude_bits(top) >= kInfinity || !can_draw) return give_no_token(call, row, false);

  const auto weights = WarpVector<double, 5>::of([&](u32 i, u32 k) -> double {
    if (winner == kGreedy) return i == 0;
    return best.at[k] ? exponential((logit_in(best.at[k]) - top) / temperature) : 0;
  });
  const double total = weights.fold([](double a, double b) { return a + b; });
  const auto earned =
      WarpVector<u32, 5>::of([&](u32, u32 k) { return u32(weights.at[k] / total * kTickets); });
  const u32 spare = kTickets - earned.fold([](u32 a, u32 b) { return a + b; });

  // A key's lower half is its id reversed, so this sorts by id, with the absent ones last.
  const Keys by_id = sorted(
      Keys::of([&](u32 i, u32 k) { return best.at[k] << 32 | (earned.at[k] + (i ? 0 : spare)); }));
  struct Running {
    u32 before, in_all;
  };
  auto running =
      WarpVector<Running, 5>::of([&](u32, u32 k) { return Running{0, u32(by_id.at[k])}; });
  running.butterfly([](Running own, Running other, bool is_upper) {
    return Running{own.before + (is_upper ? other.in_all : 0), own.in_all + other.in_all};
  });

  Keys::each([&](u32 i, u32 k) {
    const u32 id = id_in(by_id.at[k] >> 32), tickets = by_id.at[k];
    const float q = winner == kGreedy ? 0 : float(tickets) / kTickets;
    store_word(call.ids, row * CANDIDATES + i, id);
    store_word(call.q, row * CANDIDATES + i, bit_cast<u32>(q));
    if (winner % kTickets - running.at[k].before < tickets)
      store_word(call.token, row, id), store_word(call.error, row, 0);
  });
}

}  // namespace r4d
