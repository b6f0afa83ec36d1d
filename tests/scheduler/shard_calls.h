// Random calls of the kernels on uneven or strided shards, with the answers that plain loops give.
#pragma once

#include <numeric>

#include "calls.h"

namespace r4d::machine {

// One array of a call, cut into its runs' shards.
struct Sharded {
  u32 runs, row_bytes;
  std::vector<u32> sizes;

  u32 bytes_before(u32 rank) const {
    return std::accumulate(sizes.begin(), sizes.begin() + rank, 0u) * row_bytes;
  }
  u32 joined_bytes() const { return runs * bytes_before(sizes.size()); }
  u32 run_packs() const {
    return (*std::max_element(sizes.begin(), sizes.end()) * row_bytes + PACK_BYTES - 1) /
           PACK_BYTES;
  }
  Bytes shard(const Bytes& joined, u32 rank) const {
    Bytes own;
    for (u32 run = 0; run < runs; ++run) {
      const auto start = joined.begin() + run * bytes_before(sizes.size());
      own.insert(own.end(), start + bytes_before(rank), start + bytes_before(rank + 1));
    }
    return own;
  }
};

// Gives every rank its two arrays, as `ShardArguments::arrays[number]`.
inline void add_arrays(Call& call, const Sharded& array, u32 number, bool scatters) {
  const Dtype dtype = call[0].launch.dtype;
  std::vector<Bytes> inputs;
  Bytes result = random_values(dtype, array.joined_bytes());
  for (u32 rank = 0; rank < call.size(); ++rank) {
    if (scatters) {
      inputs.push_back(rank ? random_values(dtype, result.size()) : result);
      if (rank) (dtype == Dtype::Fp32 ? add_to<float> : add_to<u8>)(result, inputs.back());
    } else {
      inputs.push_back(array.shard(result, rank));
    }
  }
  for (Part& part : call) {
    const u32 rank = part.launch.rank, offset = one_in(6) ? below(4) * 4 : 0;
    const Bytes &input = inputs[rank], output = scatters ? array.shard(result, rank) : result;
    ShardedArray& entry = part.launch.tail.shards.arrays[number];
    entry.row_bytes = array.row_bytes;
    if (array.runs == 1 && one_in(3)) {
      const u32 own_at = array.bytes_before(rank);
      Bytes before = scatters ? input : Bytes(output.size(), kUnwritten);
      Bytes after = scatters ? input : output;
      const Bytes& own = scatters ? output : input;
      std::copy(own.begin(), own.end(), (scatters ? after : before).begin() + own_at);
      entry.joined = part.add(before, after, offset), entry.own = entry.joined + own_at;
    } else {
      (scatters ? entry.joined : entry.own) = part.add(input, input, offset);
      (scatters ? entry.own : entry.joined) = part.add(Bytes(output.size(), kUnwritten), output);
    }
  }
}

inline Call on_shards(const Spec& spec, u32 world, const std::map<std::string, Body>& kernels) {
  const bool scatters = spec.op == "reduce_scatterv", is_tuned = one_in(2);
  const u32 unit = !one_in(3) ? PACK_BYTES : is_tuned ? 4 : 1;
  const u32 runs = one_in(3) ? 2 + below(3) : 1;
  std::vector<u32> sizes(world, 1);
  if (runs == 1)
    std::generate(sizes.begin(), sizes.end(), [] { return one_of({0u, 0u, 1u, 2u, 4u}); });
  std::vector<Sharded> arrays(scatters || runs > 1 || !one_in(3) ? 1
                                                                 : 2 + below(LAUNCH_ARRAYS - 1));

  Launch common{};
  common.dtype = is_tuned ? Dtype::Fp32 : Dtype::U8;
  ShardArguments& shards = common.tail.shards;
  std::partial_sum(sizes.begin(), sizes.end(), shards.starts + 1);
  shards.rows = shards.starts[world];
  u32 packs = 0;
  for (u32 k = 0; k < LAUNCH_ARRAYS; ++k) {
    shards.arrays[k].first_pack = k < arrays.size() ? packs : ~0u;
    if (k >= arrays.size()) continue;
    arrays[k] = {runs, below(arrays.size() > 1 ? 40 : 80) / unit * unit, sizes};
    packs += runs * arrays[k].run_packs();
  }
  if (runs > 1 && packs) {
    shards.run_packs = packs / runs;
    shards.run_reciprocal = ((u64{1} << 63) - 1) / shards.run_packs + 1;
  }
  common.bytes = packs * PACK_BYTES, common.tile_packs = std::max(packs, 1u);
  if (spec.protocol == "Flag") {
    common.channels = 1 + below(kMostChannels),
    common.tile_packs = one_of({1u, 2u, kMostTilePacks});
    cut_into_channels(common, 1);
    if (!one_in(8) && !uses_host_memory) common.options |= MAY_DISCARD;
  }

  const std::string type = is_tuned ? "fp32" : "fold";
  Call call = blank_call(world, instance(spec.name, type, 0, kernels), common);
  for (u32 k = 0; k < arrays.size(); ++k) add_arrays(call, arrays[k], k, scatters);
  for (Part& part : call) {
    Launch& launch = part.launch;
    const ShardedArray& first = launch.tail.shards.arrays[0];
    part.has_arguments = true;
    // `suit_fixed_instance` checks the alignment of `output` too.
    launch.input = first.own, launch.output = first.joined | first.row_bytes;
    launch.stride = runs * sizes[launch.rank] * first.row_bytes / PACK_BYTES;
    if (arrays.size() == 1 && !one_in(8) && !uses_host_memory && suit_fixed_instance(part)) {
      part.symbol = instance(spec.name, type, world, kernels);
      ShardArguments& in_packs = launch.tail.shards;
      for (u32& start : in_packs.starts) start *= first.row_bytes / PACK_BYTES;
      in_packs.rows = in_packs.starts[world], in_packs.arrays[0].row_bytes = PACK_BYTES;
    }
    // As in a message's first launch, or as in a later one.
    launch.output = one_in(3) ? 0 : first.joined;
    if (launch.output) launch.stride |= u64{shards.run_packs} << 32;
  }
  return call;
}

}  // namespace r4d::machine
