// Random calls of the collectives' kernels, each with the answers that plain loops give.
//
// Lamport buffers and tiles are a few packs long, so that a short schedule has many steps and
// reuses them.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "machine.h"

namespace r4d::machine {

using Bytes = std::vector<u8>;

constexpr u32 kLamportBytes = 1024, kMostChannels = 4, kMostTilePacks = 9;
constexpr u32 kScratchBytes = 2 * kMostChannels * 2 * kMostTilePacks * PACK_BYTES;
constexpr u8 kUnwritten = 0xfe;

// Whether the present schedule is on the host transport.
inline bool uses_host_memory;

struct Array {
  u8* at;
  Bytes before, after;
  // After a fault, peers may go on writing an array that was registered with them.
  bool is_registered = false;
  // What a fault may leave in each word.
  u32 poison = ~0u;
};

// One rank's part in a call. The group's own fields of `launch` are left to fill in.
struct Part {
  std::string symbol;
  Launch launch;
  u32 blocks, threads;
  std::vector<Array> arrays;
  Mappings registered{};
  bool is_sampler = false;
  // Whether a flag kernel has arguments of its own.
  bool has_arguments = false;
  // Whether its last block may have no payload.
  bool has_spare_block = false;

  u64 add(Bytes before, Bytes after, u32 offset = 0) {
    u8* at = allocate(launch.rank, before.size(), offset);
    arrays.push_back({at, std::move(before), std::move(after)});
    return u64(at);
  }
};
using Call = std::vector<Part>;

// A kernel's spec, from tests/support/kernel_specs.json. src/ops/ explains the fields' values.
struct Spec {
  std::string name, op, input, output, protocol;
  u32 shots;
  std::string zero_copy;
  u32 world_mask;
  bool is_for_floats, is_in_host_memory, is_compressed;

  bool is_broadcast() const { return input == "Whole" && output == "FromRoot"; }
  bool lets_peers_read(bool in_place) const {
    return zero_copy == "Input" || zero_copy == "Both" ||
           (zero_copy == "InputUnlessInPlace" && !in_place);
  }
  bool lets_peers_write() const { return zero_copy == "Output" || zero_copy == "Both"; }
};

// In a send buffer.
inline u32 segments(u32 world) { return world * kLamportBytes / PACK_BYTES / HOST_SEGMENT_PACKS; }

// A call with no arrays yet. Each rank draws a grid of its own.
inline Call blank_call(u32 world, const std::string& symbol, const Launch& common) {
  Call call;
  for (u32 rank = 0; rank < world; ++rank) {
    // As in src/launch/plan/, every block has work.
    const u32 threads = 1 + below(4), whole = (common.bytes + PACK_BYTES - 1) / PACK_BYTES;
    const u32 packs = common.tile_packs ? common.tile_packs : whole;
    const u32 most = common.channels ? common.channels : std::clamp(packs / threads, 1u, 3u);
    call.push_back({symbol, common, 1 + below(most), threads, {}});
    call.back().launch.rank = rank;
    if (one_in(3)) call.back().launch.options |= HAS_LARGE_BLOCKS;
  }
  return call;
}

// Sets the tiles for `bytes`, which a step takes `width` tiles at a time.
inline void cut_into_channels(Launch& launch, u32 width) {
  const u32 step = width * launch.tile_packs * PACK_BYTES;
  launch.channels = std::clamp<u32>((launch.bytes + step - 1) / step, 1, launch.channels);
}

inline Bytes random_values(Dtype dtype, u32 size) {
  Bytes values(size + 8);
  for (u32 i = 0; i < size; i += 8) {
    // The two words that the Lamport protocol must escape, and those that it turns them into.
    u64 word = one_in(4) ? one_of<u64>({0xfff67f9d00000000, 0xfff67f9cffb57fa2, 0, 1}) : random();
    // Of very different sizes, so that the order of a sum shows.
    if (dtype == Dtype::Fp32) word = (random() & 0x87ffffff87ffffff) | 0x4000000040000000;
    memcpy(&values[i], &word, 8);
  }
  values.resize(size);
  return values;
}

template <class T>
void add_to(Bytes& total, const Bytes& other) {
  for (size_t i = 0; i < total.size(); i += sizeof(T)) {
    T a, b;
    memcpy(&a, &total[i], sizeof a), memcpy(&b, &other[i], sizeof b);
    a += b;
    memcpy(&total[i], &a, sizeof a);
  }
}

// What `rank` must get, from the shard that each rank has for it.
inline Bytes expected_output(const Spec& spec, const Launch& launch,
                             const std::vector<Bytes>& inputs, u32 rank) {
  const auto shard_from = [&](u32 sender) {
    const auto first =
        inputs[sender].begin() + (spec.input == "Scattered" ? rank * launch.bytes : 0);
    return Bytes(first, first + launch.bytes);
  };
  if (spec.output == "FromRoot") return shard_from(launch.root);
  Bytes output = shard_from(0);
  for (u32 sender = 1; sender < inputs.size(); ++sender) {
    const Bytes shard = shard_from(sender);
    if (spec.output == "Gathered") {
      output.insert(output.end(), shard.begin(), shard.end());
    } else {
      (launch.dtype == Dtype::Fp32 ? add_to<float> : add_to<u8>)(output, shard);
    }
  }
  return output;
}

// The instance of `file` for this type and rank count, of those in kernels/core/instances.h.
inline std::string instance(const std::string& file, const std::string& type, u32 world,
                            const std::map<std::string, Body>& kernels) {
  // As in src/launch/launcher.rs, where only those begin with a fence.
  if (uses_host_memory) world = 0;
  const std::string typed = file + "_" + type,
                    fixed = world > 4 ? "_w5to8" : "_w" + std::to_string(world);
  // Of the reducing kernels, only those for floats have instances for a fixed rank count.
  const bool is_fold = type == "fold" && kernels.count(typed + "_any");
  for (const std::string& symbol : {typed + fixed, file + fixed, typed + "_any", file + "_any"}) {
    if (kernels.count(symbol) && !(is_fold && symbol == file + fixed)) return symbol;
  }
  return "";
}

inline void place_arrays(Part& part, const Spec& spec, const Bytes& input, const Bytes& output,
                         bool registers_input, bool registers_output) {
  Launch& launch = part.launch;
  const auto offset = [&] {
    return one_in(4) ? below(4) * (launch.dtype == Dtype::U8 ? 1 : 4) : 0;
  };
  const bool has_no_in_place_form = spec.input == "Scattered" && spec.output == "Gathered";
  const bool in_place = spec.is_broadcast() || (one_in(3) && !has_no_in_place_form);
  if (in_place) {
    const u32 shard = input.size() == output.size() ? 0 : launch.rank * launch.bytes;
    const u32 input_at = input.size() < output.size() ? shard : 0, output_at = shard - input_at;
    Bytes before(std::max(input.size(), output.size()), kUnwritten);
    std::copy(input.begin(), input.end(), before.begin() + input_at);
    Bytes after = before;
    std::copy(output.begin(), output.end(), after.begin() + output_at);
    const u64 both = part.add(before, after, offset());
    launch.input = both + input_at, launch.output = both + output_at;
  } else {
    launch.input = part.add(input, input, offset());
    launch.output = part.add(Bytes(output.size(), kUnwritten), output, offset());
  }
  registers_input &= spec.lets_peers_read(in_place) && launch.input % PACK_BYTES == 0;
  registers_output &= spec.lets_peers_write() && launch.output % PACK_BYTES == 0;
  if (!(launch.options & EXCHANGES_ADDRESSES)) return;
  part.arrays.back().is_registered = registers_output;
  // All ranks share one address space, so the distance is 0. In a graph, the word lies in memory.
  const auto word = [&](bool is_registered) -> u64 {
    if (one_in(2)) return is_registered;
    u8* in_memory = allocate(launch.rank, sizeof(u64));
    *in_memory = is_registered;
    return u64(in_memory);
  };
  part.registered = {word(registers_input), word(registers_output)};
}

// Whether the part can run the instance for its rank count, as src/launch/launcher.rs decides. A
// short Lamport message gets the thread for each pack that this needs.
inline bool suit_fixed_instance(Part& part) {
  const Launch& launch = part.launch;
  if (!launch.bytes || (launch.input | launch.output | launch.bytes) % PACK_BYTES) return false;
  if (launch.channels) return true;
  if (launch.tile_packs > 16) return false;
  part.blocks = (launch.tile_packs + part.threads - 1) / part.threads;
  return true;
}

inline Call collective(const Spec& spec, u32 world, const std::map<std::string, Body>& kernels) {
  const std::string& file = spec.name;
  Launch common{};
  const bool is_pull = spec.protocol == "Pull";
  const bool is_tuned = spec.is_for_floats || one_in(2);
  common.dtype = is_tuned ? Dtype::Fp32 : Dtype::U8;
  common.root = below(world);
  // The bare entries exchange no addresses, and not every transport allows a discard.
  if (spec.zero_copy != "Never" && (is_pull || !one_in(4))) common.options |= EXCHANGES_ADDRESSES;
  if (!one_in(8) && !uses_host_memory) common.options |= MAY_DISCARD;
  const u32 width = spec.shots == 2 ? world : 1;
  u32 most = one_in(8) ? kLamportBytes : 256;
  const bool is_lamport = spec.protocol == "Lamport";
  if (spec.is_in_host_memory && one_in(2)) most = 64;
  if (is_lamport && spec.shots == 2) most = most / 2 * std::min(world, 4u);
  if (!is_lamport) {
    common.channels = 1 + below(kMostChannels),
    common.tile_packs = one_of({1u, 1u, 2u, kMostTilePacks});
    if (spec.is_in_host_memory) common.channels = std::min(common.channels, segments(world));
    most = std::min<u32>(4 * common.channels * width * common.tile_packs * PACK_BYTES, 640);
  }
  const u32 unit = !one_in(3) ? PACK_BYTES : is_tuned ? 4 : 1;
  common.bytes = common.stride = below(most + 1) / unit * unit;
  if (is_lamport) {
    const u32 packs = std::max<u32>((common.bytes + PACK_BYTES - 1) / PACK_BYTES, 1);
    common.tile_packs = (packs + width - 1) / width;
  } else if (is_pull) {
    // One tile of each shard for each channel. The last tiles may be empty.
    const u32 tiles = common.channels * width;
    common.tile_packs = common.bytes / PACK_BYTES / tiles + 1;
  } else {
    cut_into_channels(common, width);
  }

  std::vector<Bytes> inputs(world);
  const u32 shards = spec.input == "Scattered" ? world : 1;
  for (Bytes& input : inputs) input = random_values(common.dtype, common.bytes * shards);

  const std::string type = is_tuned ? "fp32" : "fold";
  Call call = blank_call(world, instance(file, type, 0, kernels), common);
  const bool register_inputs = !one_in(3) && !uses_host_memory,
             register_outputs = !one_in(3) && !uses_host_memory;
  const u32 unregistered_rank = below(4 * world);
  for (u32 rank = 0; rank < world; ++rank) {
    place_arrays(call[rank], spec, inputs[rank], expected_output(spec, common, inputs, rank),
                 register_inputs && rank != unregistered_rank,
                 register_outputs && rank != unregistered_rank);
    call[rank].has_spare_block = spec.is_in_host_memory && one_in(2);
    if (!one_in(8) && !uses_host_memory && suit_fixed_instance(call[rank]))
      call[rank].symbol = instance(file, type, world, kernels);
    // A block of the Lamport broadcast takes whole tiles.
    const u32 tile = BROADCAST_TILE_WARPS * kWarpSize,
              tiles = (common.tile_packs + tile - 1) / tile;
    if (is_lamport && spec.is_broadcast()) call[rank].blocks = std::min(call[rank].blocks, tiles);
  }
  return call;
}

inline Call barrier(const std::string& file, u32 world,
                    const std::map<std::string, Body>& kernels) {
  Launch common{};
  common.tail.barrier = {0, 0, 0, {random(), 0xfff67f9dffb57fa3, 0, random(), random()}};
  Call call = blank_call(world, instance(file, "fold", world, kernels), common);
  // If one rank's host waits, every rank acknowledges the broadcasts that follow.
  call[below(world)].launch.tail.barrier.awaits_result = one_in(2);
  return call;
}

}  // namespace r4d::machine
