// Global memory, as one launch sees it. It takes the liberties that LLVM's memory model allows:
//
// - A store lands late, 8 bytes at a time and in random order, unless its wave waits for it.
// - Where the instruction set has system-scope stores, any other store to shared memory then stays
//   in the L2 cache, until a write-back or the end of the launch.
// - A load of shared memory without system scope gets what its block has loaded before, until an
//   invalidation.
//
// Loads complete at once, so a missing wait for a load goes unnoticed.
#pragma once

#include <random>
#include <unordered_map>

#include "interpreter.h"
#include "syntax.h"

namespace interpreter {

// Some bytes of an aligned 8-byte word. `mask` has all the bits of those bytes.
struct Bytes {
  u64 value = 0, mask = 0;
  u64 over(u64 word) const { return (word & ~mask) | value; }
};

struct LateStore {
  Bytes bytes;
  bool is_shared, stays_in_l2;
};

// Each is keyed by the address of a word.
using LateStores = std::unordered_map<u64, LateStore>;
using L1Cache = std::unordered_map<u64, u64>;
using L2Cache = std::unordered_map<u64, Bytes>;

// A wave's path to memory, through the caches of its block and of its card.
class Port {
 public:
  Port(L1Cache& l1, L2Cache& l2) : l1_(l1), l2_(l2) {}

  void load(u64 address, void* to, u32 size, bool is_cached);
  void store(u64 address, const void* from, u32 size, bool is_shared, bool stays_in_l2);
  // Puts the word that holds `address` in memory, where an atomic can work on it.
  void settle(u64 address);

  void invalidate() { l1_.clear(); }
  // The write-back takes effect at the next `wait_for_stores`.
  void start_write_back() { is_writing_back_ = true; }
  void wait_for_stores();
  void land_some_stores(std::minstd_rand& random);
  bool has_late_stores() const { return !late_.empty(); }

 private:
  u64 load_word(u64 word, bool is_cached);
  void land(u64 word, const LateStore& store);

  L1Cache& l1_;
  L2Cache& l2_;
  LateStores late_;
  bool is_writing_back_ = false;
};

void write_back(L2Cache& l2);

}  // namespace interpreter
