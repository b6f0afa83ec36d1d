// One instruction, as llvm-objdump prints it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace interpreter {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;

// The numbers of the scalar registers that have names.
constexpr int kFlatScratchBase = 102, kVcc = 106, kTrapTemporaries = 108, kNull = 124, kExec = 126,
              kScc = 128;
constexpr int kScalarRegisters = 129;

struct Operand {
  // An `Integer` is one of the small constants, which widen with their sign. A `Literal` has 32
  // bits.
  enum Kind { Off, Scalar, Vector, Integer, Literal, Real, LaneNumber } kind = Off;
  // The first register, and how many there are.
  int index = 0, count = 1;
  i64 integer = 0;
  double real = 0;
  // A `width` other than 0 selects that many bits of a register.
  int shift = 0, width = 0;
  bool is_negated = false, is_absolute = false, extends_sign = false;
  // Whether a write to some bits of a register leaves the others, or clears them.
  bool keeps_rest = true;
};

inline Operand scalar_register(int index) { return {.kind = Operand::Scalar, .index = index}; }

struct Syntax {
  explicit Syntax(const std::string& text);

  // Removes a modifier and gives its value. An instruction with a modifier left over is unknown.
  std::optional<std::string> take(const std::string& modifier);
  i64 take_number(const std::string& modifier);
  // A list such as [0,1], with its first entry in the lowest bit.
  u32 take_bits(const std::string& modifier, u32 otherwise = 0);
  // Replaces a part of the name, and says whether the name had it.
  bool rename(const std::string& from, const std::string& to = "");

  // The instruction sets spell one instruction in several ways. This is the same for all.
  std::string name;
  std::vector<Operand> operands;
  std::map<std::string, std::string> modifiers;
};

}  // namespace interpreter
