// Each primitive in a kernel of its own, so that tests/codegen/test_hip_code.py can read what it
// becomes.
#include "platform/platform.h"

using namespace r4d;

#define PROBE(name, ...)                                                 \
  R4D_FN void name##_body(const Launch& launch) {                        \
    auto* const in = reinterpret_cast<Pack*>(launch.input) + thread();   \
    auto* const out = reinterpret_cast<Pack*>(launch.output) + thread(); \
    [[maybe_unused]] auto* const flag = reinterpret_cast<u64*>(in);      \
    [[maybe_unused]] auto* const word = reinterpret_cast<u64*>(out);     \
    __VA_ARGS__;                                                         \
  }                                                                      \
  R4D_ENTRY(name, name##_body)

R4D_FN float number(u64 bits) { return bit_cast<float>(u32(bits)); }

PROBE(poll_and_send_pack, store_relaxed(out, load_relaxed(in)))
PROBE(poll_and_send_word, store_relaxed(word, load_relaxed(flag)))
PROBE(poll_and_send_note, store_relaxed((u8*)word, load_relaxed((u8*)flag)))
PROBE(release, store_payload(out, Pack{}), fence_and_store(flag, 1))
PROBE(acquire, const u64 step = poll_flag(flag); acquire_polled();
      if (step) store_local(in, load_payload(out)))
PROBE(multiply_add, store_local((float*)word, number(launch.bytes) * number(launch.stride) + 3))
PROBE(multiply_narrow,
      store_local((u32*)word, narrow_fp16({number(launch.bytes) * number(launch.stride), 0})))
PROBE(divide, store_local((float*)word, number(launch.bytes) / number(launch.stride)))
PROBE(root, store_local((float*)word, square_root(number(launch.bytes))))
