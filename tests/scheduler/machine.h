// A simulated machine, on which a seed decides every interleaving.
//
// Each thread of each block, and each host, is a fiber. Before every access the machine may switch
// to another, or hold a thread, a block or a rank until all the rest are stuck. Stores go in pieces
// of at most 8 bytes, which arrive late and in any order, as far as fences allow. Loads are not
// reordered. The clock moves only while nothing can run, so a deadline passes only in a real stall.
#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <string>

#include "platform/platform.h"

namespace r4d::machine {

constexpr u32 kMostRanks = 8;
// The clock's unit, which is also how long a wait keeps quiet.
constexpr u64 kTickNs = 1'000'000;
// Delays alone add no more than this many ticks to a schedule.
constexpr u64 kIdleTicks = 6;

// Loads a library of kernels, and gives them by symbol.
const std::map<std::string, Body>& load(const char* path);

// Forgets the last schedule.
void begin(u64 seed);
// Ends the program, naming the seed.
[[noreturn]] void fail(const std::string& why);

u64 random();
inline u32 below(u32 limit) { return random() % limit; }
inline bool one_in(u32 odds) { return below(odds) == 0; }
template <class T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[below(choices.size())];
}

// Zeroed memory of a rank's, `offset` bytes past a multiple of 16. Kernels may touch nothing else.
u8* allocate(u32 rank, u32 bytes, u32 offset = 0);

// Makes all of a rank's memory so far a workspace in host memory. A store there may arrive after
// its launch has ended, though not after the rank's next fence, and any rank may be polling for it.
void place_in_host_memory(u32 rank);
// Delivers such stores of the rank's.
void drain(u32 rank);

// Adds a host thread, and runs them all to their end. That must take at most `most_ticks`.
void spawn(u32 rank, std::function<void()> host);
void run(u64 most_ticks);

// For hosts: runs a grid, and returns once it has ended.
void launch(Body body, const Launch& launch, u32 blocks, u32 threads);
// For hosts: calls `trap` on whichever thread takes this rank's `steps`th step from now.
void after(u32 steps, std::function<void()> trap);

// For hosts: shows `watch` the address of each of this rank's stores from now on.
void watch_stores(std::function<void(const u8*)> watch);

// Stops the caller for so long; with `others`, perhaps its block or its rank too.
// A word other than zero at `alarm` ends that early.
void stall(u64 ticks, bool others, const u64* alarm = nullptr);
// Ends the caller's rank on the spot. Some of its stores never arrive.
[[noreturn]] void die();

}  // namespace r4d::machine
