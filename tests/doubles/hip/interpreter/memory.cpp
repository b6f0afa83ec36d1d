#include "memory.h"

#include <atomic>
#include <cstring>

namespace interpreter {
namespace {

std::atomic_ref<u64> in_memory(u64 word) { return std::atomic_ref(*reinterpret_cast<u64*>(word)); }

// Other ranks may be writing the word's other bytes.
void write(u64 word, Bytes bytes) {
  if (!~bytes.mask) return in_memory(word).store(bytes.value, std::memory_order_release);
  for (u64 old = in_memory(word); !in_memory(word).compare_exchange_weak(old, bytes.over(old));) {
  }
}

void merge(Bytes& older, Bytes newer) {
  older = {newer.over(older.value), older.mask | newer.mask};
}

// Calls `visit(word, first, done, count)` for each word of an access. The `count` bytes from byte
// `first` of that word are those from byte `done` of the access.
template <class Visit>
void each_word(u64 address, u32 size, Visit visit) {
  for (u32 done = 0; done < size;) {
    const u32 first = (address + done) % 8, count = std::min(8 - first, size - done);
    visit(address + done - first, first, done, count);
    done += count;
  }
}

}  // namespace

void write_back(L2Cache& l2) {
  for (const auto& [word, bytes] : l2) write(word, bytes);
  l2.clear();
}

u64 Port::load_word(u64 word, bool is_cached) {
  u64 value = in_memory(word).load(std::memory_order_acquire);
  if (const auto dirty = l2_.find(word); dirty != l2_.end()) value = dirty->second.over(value);
  if (is_cached) value = l1_.try_emplace(word, value).first->second;
  const auto own = late_.find(word);
  return own == late_.end() ? value : own->second.bytes.over(value);
}

void Port::load(u64 address, void* to, u32 size, bool is_cached) {
  each_word(address, size, [&](u64 word, u32 first, u32 done, u32 count) {
    const u64 value = load_word(word, is_cached) >> 8 * first;
    memcpy(static_cast<u8*>(to) + done, &value, count);
  });
}

void Port::store(u64 address, const void* from, u32 size, bool is_shared, bool stays_in_l2) {
  each_word(address, size, [&](u64 word, u32 first, u32 done, u32 count) {
    u64 value = 0;
    memcpy(&value, static_cast<const u8*>(from) + done, count);
    LateStore& late = late_.try_emplace(word, LateStore{{}, is_shared, true}).first->second;
    merge(late.bytes, {value << 8 * first, ~u64{0} >> (64 - 8 * count) << 8 * first});
    late.stays_in_l2 &= stays_in_l2;
  });
}

void Port::land(u64 word, const LateStore& store) {
  if (!store.is_shared) return write(word, store.bytes);
  if (const auto cached = l1_.find(word); cached != l1_.end())
    cached->second = store.bytes.over(cached->second);
  if (store.stays_in_l2) return merge(l2_[word], store.bytes);
  if (const auto dirty = l2_.extract(word)) write(word, dirty.mapped());
  write(word, store.bytes);
}

void Port::settle(u64 address) {
  const u64 word = address - address % 8;
  if (const auto own = late_.extract(word)) land(word, own.mapped());
  if (const auto dirty = l2_.extract(word)) write(word, dirty.mapped());
}

void Port::wait_for_stores() {
  for (const auto& [word, store] : late_) land(word, store);
  if (has_late_stores()) late_.clear();
  if (is_writing_back_) write_back(l2_);
  is_writing_back_ = false;
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

void Port::land_some_stores(std::minstd_rand& random) {
  std::erase_if(late_, [&](const auto& entry) {
    const bool lands = random() % 3 == 0;
    if (lands) land(entry.first, entry.second);
    return lands;
  });
}

}  // namespace interpreter
