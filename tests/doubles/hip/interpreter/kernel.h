// A kernel of a code object: its descriptor, and its instructions by address.
#pragma once

#include "wave.h"

namespace interpreter {

// The record from which a card starts a kernel, as LLVM's AMDGPU guide lays it out.
struct Descriptor {
  u32 lds_bytes, scratch_bytes, argument_bytes, reserved;
  i64 entry_offset;
  u32 more_reserved[5];
  u32 rsrc3, rsrc1, rsrc2;
  u16 properties, preloaded_arguments;
  u32 last_reserved;
};
static_assert(sizeof(Descriptor) == 64);

struct Instruction {
  std::string text;
  u32 size = 0;
  // Empty until the instruction first executes.
  Action action;
};

class Kernel {
 public:
  explicit Kernel(const Dispatch& dispatch);

  const Descriptor& descriptor() const { return *descriptor_; }
  u64 entry() const { return reinterpret_cast<u64>(descriptor_) + descriptor_->entry_offset; }
  // The loaded code object, whose constants the kernel may read.
  Range range() const;
  Instruction& at(u64 address);

 private:
  void load_segments(const u8* image);
  void find_descriptor(const u8* image, const std::string& symbol);
  void read_listing(const std::string& path);

  std::vector<u8> loaded_;
  const Descriptor* descriptor_ = nullptr;
  // By offset in `loaded_`.
  std::unordered_map<u64, Instruction> instructions_;
};

// The result is empty for an unknown instruction.
Action decode(const std::string& text);

}  // namespace interpreter
