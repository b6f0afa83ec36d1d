#include "machine.h"

#include <dlfcn.h>
#include <link.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <random>
#include <utility>
#include <vector>

namespace r4d::machine {
namespace {

constexpr u32 kRankBytes = 1 << 20, kStackBytes = 1 << 17, kMostInFlight = 24;

struct Store {
  u8* to;
  u32 size;
  u64 value;
  bool overlaps(const u8* start, u32 bytes) const {
    return to < start + bytes && start < to + size;
  }
};

struct Block {
  u32 rank, index, count, threads;
  std::vector<u8> shared;
  // In program order. The block's own loads see them at once.
  std::vector<Store> in_flight = {};
  u32 arrived = 0;
  bool any = false, verdict = false;
};

enum class State { Ready, AtBarrier, Swapping, Polling, Joining, Ended };

struct Fiber {
  jmp_buf start, resume;
  std::vector<char> stack;
  std::function<void()> job;
  State state;
  bool is_new;
  u32 rank, thread, children, swapped;
  Block* block;
  Fiber* parent;
  // The rank's `changes` when this thread's latest poll began.
  u64 seen;
  u64 held_until_step, stalled_until_tick;
  const u64* alarm;
};

struct Rank {
  alignas(kLineBytes) u8 memory[kRankBytes];
  bool is_allocated[kRankBytes];
  u32 used, host_bytes;
  // Holds the stores to host memory that have outlived their launches.
  Block lingering;
  u64 changes;
  u32 steps_to_trap;
  std::function<void()> trap;
  std::function<void(const u8*)> watch;
};

std::map<std::string, Body> kernels;
size_t shared_bytes;
std::vector<std::vector<u8>> spare_shared;

Rank ranks[kMostRanks];
std::deque<Block> all_blocks;
// The blocks that may have stores in flight.
std::vector<Block*> senders;
std::vector<Fiber*> live, spare;
Fiber* self;
jmp_buf dispatcher;

std::mt19937_64 generator;
u64 seed, steps, ticks;
// One step in so many does this. They are powers of two.
u32 switch_odds, hold_odds, delivery_odds;

// Only the first entry uses swapcontext, which makes a system call.
Fiber* new_fiber() {
  static ucontext_t maker, made;
  static Fiber* fiber;
  fiber = new Fiber();
  fiber->stack.resize(kStackBytes);
  getcontext(&made);
  made.uc_stack = {fiber->stack.data(), 0, kStackBytes};
  const auto enter = [] {
    if (!_setjmp(fiber->start)) setcontext(&maker);
    self->job();
    self->state = State::Ended;
    if (self->parent && --self->parent->children == 0) self->parent->state = State::Ready;
    _longjmp(dispatcher, 1);
  };
  makecontext(&made, enter, 0);
  swapcontext(&maker, &made);
  return fiber;
}

void start(u32 rank, Block* block, u32 thread, std::function<void()> job) {
  if (spare.empty()) spare.push_back(new_fiber());
  Fiber& fiber = *live.emplace_back(spare.back());
  spare.pop_back();
  fiber.job = std::move(job), fiber.state = State::Ready, fiber.is_new = true;
  fiber.rank = rank, fiber.block = block, fiber.thread = thread;
  fiber.parent = block ? self : nullptr;
  fiber.held_until_step = fiber.stalled_until_tick = 0;
}

void suspend(State state) {
  self->state = state;
  if (!_setjmp(self->resume)) _longjmp(dispatcher, 1);
}

bool is_willing(const Fiber* fiber) {
  if (fiber->stalled_until_tick > ticks && !(fiber->alarm && *fiber->alarm)) return false;
  return fiber->state == State::Ready ||
         (fiber->state == State::Polling && fiber->seen != ranks[fiber->rank].changes);
}

// An element of `all` that `suits`, or null.
template <class T, class Suits>
T* pick(const std::vector<T*>& all, Suits suits) {
  for (size_t i = all.empty() ? 0 : below(all.size()), left = all.size(); left > 0; --left) {
    if (suits(all[i])) return all[i];
    if (++i == all.size()) i = 0;
  }
  return nullptr;
}

Rank& owner_of(const void* address, u32 size, u32 alignment) {
  const uintptr_t index = (uintptr_t(address) - uintptr_t(ranks)) / sizeof(Rank);
  const uintptr_t offset = (uintptr_t(address) - uintptr_t(ranks)) % sizeof(Rank);
  if (index >= kMostRanks || offset + size > kRankBytes || !ranks[index].is_allocated[offset] ||
      !ranks[index].is_allocated[offset + size - 1])
    fail("an access is out of bounds");
  if (offset & (alignment - 1)) fail("an access is misaligned");
  return ranks[index];
}

bool is_in_host_memory(const u8* address) {
  const Rank& owner = owner_of(address, 1, 1);
  return address < owner.memory + owner.host_bytes;
}

// Stores to one place keep their order, so an older one may arrive instead.
void deliver(Block& block, size_t index) {
  std::vector<Store>& stores = block.in_flight;
  for (size_t older = index; older-- > 0;) {
    if (stores[older].overlaps(stores[index].to, stores[index].size)) index = older;
  }
  memcpy(stores[index].to, &stores[index].value, stores[index].size);
  ++owner_of(stores[index].to, 1, 1).changes;
  if (is_in_host_memory(stores[index].to)) {
    for (Rank& rank : ranks) ++rank.changes;
  }
  stores.erase(stores.begin() + index);
}

// Nobody waits for a clear. So in half of the schedules, a clear of host memory stays on its way
// until a fence or its rank's next access to that place.
bool may_arrive(const Store& store) {
  return seed % 2 == 0 || store.value || !is_in_host_memory(store.to);
}

// Delivers the store at `index`, or else the next older one that may arrive, wrapping around.
bool deliver_from(Block& block, size_t index) {
  const size_t count = block.in_flight.size();
  for (size_t left = count; left > 0; --left, index = (index + count - 1) % count) {
    if (may_arrive(block.in_flight[index])) return deliver(block, index), true;
  }
  return false;
}

bool deliver_any() {
  Block* sender = pick(senders, [](Block* block) {
    return std::any_of(block->in_flight.begin(), block->in_flight.end(), may_arrive);
  });
  return sender && deliver_from(*sender, below(sender->in_flight.size()));
}

// Mostly the newest, so that a store which nobody waits for stays on its way through several calls.
bool deliver_lingering() {
  for (u32 left = kMostRanks, number = below(kMostRanks); left > 0; --left, ++number) {
    Block& block = ranks[number % kMostRanks].lingering;
    const size_t count = block.in_flight.size();
    if (count && deliver_from(block, one_in(16) ? below(count) : count - 1)) return true;
  }
  return false;
}

// A rank's own accesses follow its earlier launches' stores to the same place.
void catch_up_on(const void* address, u32 size) {
  Block& block = ranks[self->rank].lingering;
  for (size_t i = 0; i < block.in_flight.size();) {
    const bool overlaps = block.in_flight[i].overlaps(static_cast<const u8*>(address), size);
    overlaps ? (deliver(block, i), void(i = 0)) : void(++i);
  }
}

// Visits the caller, or its block, or its rank.
template <class Visit>
void some_around_self(Visit visit) {
  const u32 reach = below(3);
  for (Fiber* fiber : live) {
    const bool is_near = fiber->rank == self->rank && (reach == 2 || fiber->block == self->block);
    if (fiber == self || (reach > 0 && is_near)) visit(fiber);
  }
}

// Precedes every access, barrier and launch.
void step() {
  ++steps;
  Rank& rank = ranks[self->rank];
  if (rank.trap && rank.steps_to_trap-- == 0) std::exchange(rank.trap, nullptr)();
  const u64 generator = random();
  if ((generator & (delivery_odds - 1)) == 0) deliver_any();
  if ((generator >> 16 & (hold_odds - 1)) == 0) {
    const u64 until = steps + (u64{1} << below(16));
    some_around_self([&](Fiber* fiber) { fiber->held_until_step = until; });
  } else if (generator >> 32 & (switch_odds - 1)) {
    return;
  }
  suspend(State::Ready);
}

void tick() {
  ++ticks;
  for (Rank& rank : ranks) ++rank.changes;
}

// Null once all have ended.
Fiber* next_fiber(u64 most_ticks) {
  if (self && self->state == State::Ended) {
    const auto has_ended = [](Fiber* fiber) { return fiber->state == State::Ended; };
    const auto ended = std::partition(live.begin(), live.end(), std::not_fn(has_ended));
    spare.insert(spare.end(), ended, live.end());
    live.erase(ended, live.end());
  }
  while (!live.empty()) {
    const auto is_free = [](Fiber* f) { return f->held_until_step <= steps && is_willing(f); };
    if (Fiber* fiber = pick(live, is_free)) return fiber;
    Fiber* held = pick(live, is_willing);
    if (ticks < kIdleTicks && one_in(32)) {
      tick();
    } else if (held && one_in(8)) {
      held->held_until_step = 0;
    } else if (!deliver_any() && !deliver_lingering() && !held) {
      tick();
      if (ticks > most_ticks) fail("it hangs");
    }
  }
  return nullptr;
}

}  // namespace

const std::map<std::string, Body>& load(const char* path) {
  if (!dlopen(path, RTLD_NOW)) fail(dlerror());
  const auto measure = [](dl_phdr_info* library, size_t, void* path) {
    if (strcmp(library->dlpi_name, static_cast<char*>(path))) return 0;
    for (int i = 0; i < library->dlpi_phnum; ++i) {
      if (library->dlpi_phdr[i].p_type == PT_TLS) shared_bytes = library->dlpi_phdr[i].p_memsz;
    }
    return 1;
  };
  dl_iterate_phdr(measure, const_cast<char*>(path));
  return kernels;
}

void begin(u64 number) {
  generator.seed(seed = number);
  steps = ticks = 0, self = nullptr;
  all_blocks.clear(), senders.clear();
  for (Rank& rank : ranks) {
    memset(rank.is_allocated, 0, rank.used);
    rank.used = rank.host_bytes = 0, rank.trap = nullptr, rank.watch = nullptr;
    rank.lingering.in_flight.clear();
  }
  switch_odds = one_of({1, 4, 16, 256});
  hold_odds = one_of({32, 256, 2048});
  delivery_odds = one_of({1, 4, 64, 4096});
}

void fail(const std::string& why) {
  printf("seed %llu: %s\n", static_cast<unsigned long long>(seed), why.c_str());
  exit(1);
}

u64 random() { return generator(); }

u8* allocate(u32 number, u32 bytes, u32 offset) {
  Rank& rank = ranks[number];
  const u32 first = (rank.used + 63) / 16 * 16 + offset;
  if ((rank.used = first + bytes) > kRankBytes) fail("a rank's memory is full");
  memset(rank.is_allocated + first, true, bytes);
  return static_cast<u8*>(memset(rank.memory + first, 0, bytes));
}

void place_in_host_memory(u32 rank) { ranks[rank].host_bytes = ranks[rank].used; }

void drain(u32 rank) {
  while (!ranks[rank].lingering.in_flight.empty()) deliver(ranks[rank].lingering, 0);
}

void spawn(u32 rank, std::function<void()> host) { start(rank, nullptr, 0, std::move(host)); }

void run(u64 most_ticks) {
  _setjmp(dispatcher);
  if ((self = next_fiber(most_ticks))) {
    self->state = State::Ready;
    _longjmp(std::exchange(self->is_new, false) ? self->start : self->resume, 1);
  }
}

void launch(Body body, const Launch& launch, u32 blocks, u32 threads) {
  step();
  const size_t first = all_blocks.size();
  for (u32 index = 0; index < blocks; ++index) {
    if (spare_shared.empty()) spare_shared.emplace_back();
    spare_shared.back().assign(shared_bytes, 0xcd);
    all_blocks.push_back({self->rank, index, blocks, threads, std::move(spare_shared.back())});
    spare_shared.pop_back();
    senders.push_back(&all_blocks.back());
    for (u32 thread = 0; thread < threads; ++thread) {
      start(self->rank, senders.back(), thread, [body, &launch] { body(launch); });
    }
  }
  self->children = blocks * threads;
  suspend(State::Joining);
  for (size_t index = first; index < first + blocks; ++index) {
    Block& block = all_blocks[index];
    while (!block.in_flight.empty()) {
      if (!is_in_host_memory(block.in_flight[0].to)) {
        deliver(block, 0);
        continue;
      }
      ranks[block.rank].lingering.in_flight.push_back(block.in_flight[0]);
      block.in_flight.erase(block.in_flight.begin());
    }
    senders.erase(std::find(senders.begin(), senders.end(), &block));
    spare_shared.push_back(std::move(block.shared));
  }
}

void after(u32 count, std::function<void()> trap) {
  ranks[self->rank].steps_to_trap = count, ranks[self->rank].trap = std::move(trap);
}

void watch_stores(std::function<void(const u8*)> watch) {
  ranks[self->rank].watch = std::move(watch);
}

void stall(u64 count, bool others, const u64* alarm) {
  const auto stop = [&](Fiber* fiber) {
    fiber->stalled_until_tick = ticks + count, fiber->alarm = alarm;
  };
  others ? some_around_self(stop) : stop(self);
  suspend(State::Ready);
}

void die() {
  drain(self->rank);
  for (Fiber* fiber : live) {
    if (fiber->rank == self->rank) fiber->state = State::Ended;
  }
  for (Block* block : senders) {
    if (block->rank == self->rank) block->in_flight.resize(below(block->in_flight.size() + 1));
  }
  _longjmp(dispatcher, 1);
}

}  // namespace r4d::machine

namespace r4d {

using namespace machine;

// The kernels are linked to call this for the address of a thread-local variable.
extern "C" void* __wrap___tls_get_addr(const size_t module_and_offset[2]) {
  return self->block->shared.data() + module_and_offset[1];
}

bool add_kernel(const char* symbol, Body body) { return kernels.emplace(symbol, body).second; }

u32 thread() { return self->thread; }
u32 threads() { return self->block->threads; }
u32 block() { return self->block->index; }
u32 blocks() { return self->block->count; }

// A thread that ends without coming here leaves the others hanging.
bool any_in_block(bool mine) {
  step();
  Block& block = *self->block;
  block.any |= mine;
  if (++block.arrived < block.threads) {
    suspend(State::AtBarrier);
  } else {
    block.arrived = 0, block.verdict = std::exchange(block.any, false);
    for (Fiber* fiber : live) {
      if (fiber->block == &block) fiber->state = State::Ready;
    }
  }
  return block.verdict;
}

u32 shuffle_xor(u32 value, u32 mask) {
  for (Fiber* other : live) {
    if (other->block != self->block || other->thread != (self->thread ^ mask)) continue;
    if (other->state != State::Swapping) break;
    other->state = State::Ready;
    return std::exchange(other->swapped, value);
  }
  self->swapped = value;
  suspend(State::Swapping);
  return self->swapped;
}

void load_bytes(const void* from, void* value, u32 size, u32 alignment) {
  owner_of(from, size, alignment);
  catch_up_on(from, size);
  for (u32 done = 0; done < size; done += 8) {
    step();
    const u8* piece = static_cast<const u8*>(from) + done;
    u8* into = static_cast<u8*>(value) + done;
    const u32 bytes = std::min(size - done, 8u);
    memcpy(into, piece, bytes);
    for (const Store& store : self->block->in_flight) {
      if (!store.overlaps(piece, bytes)) continue;
      const u8 *first = std::max<const u8*>(piece, store.to),
               *end = std::min<const u8*>(piece + bytes, store.to + store.size);
      memcpy(into + (first - piece), reinterpret_cast<const u8*>(&store.value) + (first - store.to),
             end - first);
    }
  }
}

void store_bytes(void* to, const void* value, u32 size, u32 alignment) {
  owner_of(to, size, alignment);
  if (const auto& watch = ranks[self->rank].watch) watch(static_cast<u8*>(to));
  catch_up_on(to, size);
  for (u32 done = 0; done < size; done += 8) {
    step();
    Store store{static_cast<u8*>(to) + done, std::min(size - done, 8u), 0};
    memcpy(&store.value, static_cast<const u8*>(value) + done, store.size);
    std::vector<Store>& stores = self->block->in_flight;
    stores.push_back(store);
    if (stores.size() > kMostInFlight) deliver_from(*self->block, below(stores.size()));
  }
}

void fence() {
  step();
  drain(self->rank);
  while (!self->block->in_flight.empty()) deliver(*self->block, 0);
}

void fence_local() {
  step();
  const std::vector<Store>& stores = self->block->in_flight;
  for (size_t i = 0; i < stores.size();) {
    &owner_of(stores[i].to, 1, 1) == &ranks[self->rank] ? deliver(*self->block, i) : void(++i);
  }
}

template <class T, class Change>
static T atomically(T* word, Change change) {
  step();
  Rank& owner = owner_of(word, sizeof(T), alignof(T));
  if (&owner != &ranks[self->rank]) fail("a remote atomic, which PCIe lacks");
  ++owner.changes;
  return std::exchange(*word, change(*word));
}

bool claim(u64* word, u64 value) {
  return !atomically(word, [&](u64 before) { return before ? before : value; });
}

u32 add_local(u32* word, u32 amount) {
  return atomically(word, [&](u32 before) { return before + amount; });
}

// Polling again is pointless until something has arrived, or time has passed.
void relax(u32 polls) {
  if (polls > 1) suspend(State::Polling);
  self->seen = ranks[self->rank].changes;
}

u64 clock_ns() { return (1 + ticks) * kTickNs; }

}  // namespace r4d
