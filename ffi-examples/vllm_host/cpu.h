// The CPU form: shared pages for device memory, and plain loops as the fallback.
#pragma once

#include <cstdint>
#include <functional>
#include <r4d_vllm.hpp>

#include "ranks.h"

// Enough of bfloat16 for finite values.
struct Bf16 {
  uint16_t bits;

  Bf16() = default;
  explicit Bf16(float value) {
    uint32_t word;
    memcpy(&word, &value, sizeof word);
    bits = static_cast<uint16_t>((word + 0x7fff + (word >> 16 & 1)) >> 16);
  }
  explicit operator float() const {
    const uint32_t word = uint32_t{bits} << 16;
    float value;
    memcpy(&value, &word, sizeof value);
    return value;
  }
};

template <>
inline constexpr int64_t r4d::kDtype<Bf16> = R4D_DTYPE_BF16;

class Device {
 public:
  static constexpr const char* kName = "cpu";
  void* stream = nullptr;

  explicit Device(const Rank& me) : me_(me) {}

  // Zeroed.
  void* allocate(size_t bytes) {
    char* memory = me_.arena + me_.rank * Rank::kArenaBytes + used_;
    used_ += (bytes + 255) / 256 * 256;
    if (used_ > Rank::kArenaBytes) fail("allocate", "the arena is full");
    return memory;
  }

  // Zeroed memory on every rank. All have the arena at the same address.
  std::vector<void*> share(size_t bytes) {
    std::vector<void*> pointers;
    for (const auto& one : me_.exchange(std::vector<void*>{allocate(bytes)})) {
      pointers.push_back(one[0]);
    }
    return pointers;
  }

  void fill(void* to, int byte, size_t bytes) { memset(to, byte, bytes); }
  void copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
  void wait() {}

  // There are no graphs here, so a replay makes the calls.
  std::function<void()> capture(const std::function<void()>& work) { return work; }

 private:
  Rank me_;
  size_t used_ = 0;
};

class Fallback {
 public:
  static constexpr const char* kName = "the host's loops";

  Fallback(const Rank& me, Device& device, size_t most_bytes)
      : me_(me), inputs_(device.share(most_bytes)) {}

  template <class T>
  void all_reduce(const T* input, T* output, size_t numel) {
    sum(input, numel, 0, output, numel);
  }
  template <class T>
  void reduce_scatter(const T* input, T* output, size_t shard) {
    sum(input, me_.world * shard, me_.rank * shard, output, shard);
  }
  template <class T>
  void all_gather(const T* input, T* output, size_t shard) {
    publish(input, shard * sizeof(T));
    for (int r = 0; r < me_.world; ++r) memcpy(output + r * shard, inputs_[r], shard * sizeof(T));
  }

 private:
  void publish(const void* input, size_t bytes) {
    me_.barrier();  // The peers have read the last one.
    memcpy(inputs_[me_.rank], input, bytes);
    me_.barrier();
  }

  template <class T>
  void sum(const T* input, size_t numel, size_t first, T* output, size_t count) {
    publish(input, numel * sizeof(T));
    for (size_t i = 0; i < count; ++i) {
      float total = 0;
      for (const void* theirs : inputs_) total += float(static_cast<const T*>(theirs)[first + i]);
      output[i] = T(total);
    }
  }

  Rank me_;
  std::vector<void*> inputs_;
};
