// Random calls of the fused kernels, on data for which plain loops give the very same bits.
#pragma once

#include <cmath>
#include <numeric>

#include "calls.h"
#include "shard_calls.h"

namespace r4d::machine {

template <class T>
Bytes bytes_of(const std::vector<T>& values) {
  const u8* first = reinterpret_cast<const u8*>(values.data());
  return Bytes(first, first + values.size() * sizeof(T));
}

inline Bytes as_bf16(const std::vector<float>& values) {
  std::vector<uint16_t> halves;
  for (float value : values) halves.push_back(narrow_one_bf16(value));
  return bytes_of(halves);
}

inline std::vector<float> small_numbers(u32 count) {
  std::vector<float> numbers(count);
  for (float& number : numbers) number = 1.0f + below(15);
  return numbers;
}

// These kernels need whole warps.
inline Call fused_call(u32 world, const std::string& symbol, const Launch& common) {
  Call call = blank_call(world, symbol, common);
  for (Part& part : call) part.threads = kWarpSize * (1 + below(3));
  return call;
}

template <class T>
void point(T*& pointer, u64 address) {
  pointer = reinterpret_cast<T*>(address);
}

inline u64 add_output(Part& part, const Bytes& expected, u32 poison) {
  const u64 address = part.add(Bytes(expected.size(), kUnwritten), expected);
  part.arrays.back().poison = poison;
  return address;
}

// Each group is a few Hadamard rows, the largest 31 times over, which six bits hold exactly.
inline Call compressed_sum(const Spec& spec) {
  Launch common{};
  common.channels = 1 + below(kMostChannels), common.tile_packs = one_of({8, 8, 16});
  const u32 count = 64 * below(9);
  common.bytes = 2 * count;
  cut_into_channels(common, 1);
  std::vector<float> inputs[2], sum(count);
  for (std::vector<float>& input : inputs) {
    while (input.size() < count) {
      const u32 row = below(64), other_row = row ^ (1 + below(63)), weight = below(31);
      for (u32 i = 0; i < 64; ++i) {
        const auto sign = [&](u32 row) { return __builtin_parity(row & i) ? -1.0f : 1.0f; };
        input.push_back((31 * sign(row) + weight * sign(other_row)) / 8);
        sum[input.size() - 1] += input.back();
      }
    }
  }
  Call call = fused_call(2, spec.name + "_bf16_any", common);
  for (Part& part : call) {
    place_arrays(part, spec, as_bf16(inputs[part.launch.rank]), as_bf16(sum), false, false);
  }
  return call;
}

// In each group all ranks have a multiple of the same Hadamard row, so six bits hold the sum too.
inline Call compressed_twoshot(const Spec& spec, u32 world) {
  Launch common{};
  common.channels = 1 + below(kMostChannels), common.tile_packs = 8;
  const u32 count = 64 * below(3 * world + 2);
  common.bytes = 2 * count;
  cut_into_channels(common, world);
  std::vector<std::vector<float>> inputs(world);
  std::vector<float> sum(count);
  for (u32 first = 0; first < count; first += 64) {
    const u32 row = below(64);
    for (std::vector<float>& input : inputs) {
      const float size = 31.0f * (1 + below(8));
      for (u32 i = 0; i < 64; ++i)
        sum[first + i] += input.emplace_back(__builtin_parity(row & i) ? -size : size);
    }
  }
  Call call = fused_call(world, spec.name + "_bf16_any", common);
  for (Part& part : call) {
    place_arrays(part, spec, as_bf16(inputs[part.launch.rank]), as_bf16(sum), false, false);
    part.has_spare_block = spec.is_in_host_memory && one_in(2);
  }
  return call;
}

// The e4m3fn nearest to a positive `value`, or of two the even one.
inline u8 nearest_fp8(float value) {
  const auto distance = [&](int code) {
    return std::abs(value -
                    (code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10)));
  };
  int best = 0;
  for (int code = 1; code < 127; ++code) {
    if (distance(code) < distance(best) || (distance(code) == distance(best) && code % 2 == 0))
      best = code;
  }
  return best;
}

// Positive values, rounded to bf16, as fp8 with a scale for each 128.
struct InGroups {
  explicit InGroups(std::vector<float> values) {
    for (float& value : values) value = bit_cast<float>(u32{narrow_one_bf16(value)} << 16);
    for (auto group = values.begin(); values.end() - group >= 128; group += 128) {
      scales.push_back(*std::max_element(group, group + 128) / 448);
      for (u32 i = 0; i < 128; ++i) codes.push_back(nearest_fp8(group[i] * (1 / scales.back())));
    }
  }
  Bytes codes;
  std::vector<float> scales;
};

// Whole numbers, so that the squares sum exactly in any order.
inline Call normalised_sum(const Spec& spec, u32 world,
                           const std::map<std::string, Body>& kernels) {
  const bool is_grouped = one_in(3);
  const u32 cols = is_grouped ? 128 * (1 + below(2)) : 8 * (1 + below(7));
  // A two-shot sends each rank's segments of a row, and then their sums.
  const u32 turn = world * kWarpSize * PACK_BYTES;
  const u32 row_bytes =
      spec.shots == 1 ? 2 * cols : (2 * cols + turn - 1) / turn * 2 * turn / world;
  const u32 rows = 1 + below(std::min(4u, kLamportBytes / row_bytes));
  Launch common{};
  common.bytes = 2 * rows * cols, common.stride = u64{rows} << 32 | 2 * cols;
  const std::vector<float> residual = small_numbers(rows * cols), weight = small_numbers(cols);
  std::vector<std::vector<float>> inputs;
  std::vector<float> sum = residual, normed;
  for (u32 rank = 0; rank < world; ++rank) {
    inputs.push_back(small_numbers(rows * cols));
    for (u32 i = 0; i < rows * cols; ++i) sum[i] += inputs[rank][i];
  }
  for (u32 first = 0; first < rows * cols; first += cols) {
    float squares = 0;
    for (u32 i = 0; i < cols; ++i) squares += sum[first + i] * sum[first + i];
    const float factor = 1 / std::sqrt(squares / cols + 1e-5f);
    for (u32 i = 0; i < cols; ++i) normed.push_back(sum[first + i] * (1 + weight[i]) * factor);
  }

  constexpr u32 kNans = 0x7fff7fff;
  const InGroups fp8(normed);
  Call call = fused_call(world, instance(spec.name, "bf16", world, kernels), common);
  for (Part& part : call) {
    Launch& launch = part.launch;
    r4d_rmsnorm& norm = (launch.tail.norm = {}).call;
    norm.rows = rows, norm.cols = cols, launch.tail.norm.eps = 1e-5f, norm.unit_offset = 1;
    part.blocks = 1 + below(rows);
    const Bytes input = as_bf16(inputs[launch.rank]);
    if (is_grouped) {
      norm.group_size = 128;
      launch.input = part.add(input, input),
      launch.output = add_output(part, fp8.codes, 0x7f7f7f7f);
      point(norm.scale_out, add_output(part, bytes_of(fp8.scales), 0x7fffffff));
    } else {
      place_arrays(part, spec, input, as_bf16(normed), false, false);
      part.arrays.back().poison = kNans;
    }
    point(norm.inp, launch.input), point(norm.out, launch.output);
    // As in src/ops/allreduce_rmsnorm.rs, the other instances take only aligned arrays.
    if ((launch.input | launch.output) % PACK_BYTES) part.symbol = spec.name + "_bf16_any";
    point(norm.residual_out, part.add(as_bf16(residual), as_bf16(sum)));
    norm.residual = norm.residual_out;
    part.arrays.back().poison = kNans;
    point(norm.weight, part.add(as_bf16(weight), as_bf16(weight)));
  }
  return call;
}

// Greedy rows, since all that crosses between ranks shows in the ids. Ranks differ in their tiles.
inline Call sampling(const Spec& spec, u32 world) {
  const u32 rows = 1 + below(2);
  std::vector<u32> offsets{0};
  for (u32 rank = 0; rank < world; ++rank) offsets.push_back(offsets.back() + 1 + below(70));
  std::vector<std::vector<float>> logits;
  std::vector<int> tokens, ids;
  for (u32 row = 0; row < rows; ++row) {
    logits.push_back(small_numbers(offsets.back()));
    std::vector<int> best(offsets.back());
    std::iota(best.begin(), best.end(), 0);
    std::stable_sort(best.begin(), best.end(),
                     [&](int a, int b) { return logits[row][a] > logits[row][b]; });
    tokens.push_back(best[0]);
    best.resize(CANDIDATES, -1);
    std::sort(best.begin(), best.end(), std::less<u32>());
    ids.insert(ids.end(), best.begin(), best.end());
  }

  Launch common{};
  common.dtype = Dtype::Fp32, common.bytes = rows * SAMPLE_ROW_PACKS * PACK_BYTES;
  const Bytes keys = random_values(Dtype::U8, 24 * rows), greedy(rows);
  Call call = fused_call(world, spec.name + "_any", common);
  for (Part& part : call) {
    r4d_sampling& own = part.launch.tail.sampler.call = {};
    part.is_sampler = true, part.launch.channels = 1 + below(3);
    part.blocks = 1 + below(rows * part.launch.channels);
    const u32 first = offsets[part.launch.rank], end = offsets[part.launch.rank + 1];
    own.rows = rows, own.temperature = 1, own.dtype = int(Dtype::Fp32);
    own.vocab_offset = first, own.logits_stride = own.shard_size = end - first;
    std::vector<float> shard;
    for (const std::vector<float>& row : logits)
      shard.insert(shard.end(), row.begin() + first, row.begin() + end);
    point(own.logits, part.add(bytes_of(shard), bytes_of(shard)));
    point(own.keys, part.add(keys, keys));
    point(own.sample, part.add(greedy, greedy));
    point(own.token, add_output(part, bytes_of(tokens), 0));
    point(own.ids, add_output(part, bytes_of(ids), ~0u));
    point(own.q, add_output(part, Bytes(4 * ids.size()), ~0u));
    point(own.error, add_output(part, Bytes(4 * rows), 2));
  }
  return call;
}

// A call of the kernel, or a barrier if the kernel does not serve this rank count.
inline Call random_call(const Spec& spec, u32 world, const std::map<std::string, Body>& kernels) {
  if (!(spec.world_mask >> world & 1)) return barrier("barrier_lamport", world, kernels);
  // A lossy kernel needs data that its codec holds exactly.
  if (spec.name == "allreduce_wht6") return compressed_sum(spec);
  if (spec.is_compressed) return compressed_twoshot(spec, world);
  if (spec.output != "None") return collective(spec, world, kernels);
  if (spec.op == "all_gatherv" || spec.op == "reduce_scatterv")
    return on_shards(spec, world, kernels);
  if (spec.op == "barrier") return barrier(spec.name, world, kernels);
  if (spec.op == "allreduce_rmsnorm") return normalised_sum(spec, world, kernels);
  if (spec.op == "sample_top32") return sampling(spec, world);
  fail("tests/scheduler/ has no calls for the op " + spec.op);
}

}  // namespace r4d::machine
