// The state of a wave, and of the block and the launch to which it belongs.
#pragma once

#include <array>
#include <bit>
#include <functional>
#include <stdexcept>

#include "memory.h"

namespace interpreter {

// Whatever ends the interpretation. launch.cpp adds the kernel and the instruction.
using Stop = std::runtime_error;

// A value for each lane, of any width.
using Lanes = std::array<u64, 64>;

// How an instruction reads or writes an operand. One bit stands for a lane's bit of a mask.
struct Type {
  int bits;
  bool is_float = false, is_signed = false;
};

struct Card {
  // The allocation that holds an access.
  const Range& range_of(u64 address, u32 size);

  const Dispatch& dispatch;
  int lanes;
  bool has_system_stores;
  // The allocations that the launch has touched so far.
  std::vector<Range> ranges;
  L2Cache l2{};
};

struct Block {
  // A barrier opens when every wave that has not ended has arrived.
  void open_barrier_if_due() {
    if (arrived == 0 || arrived < running) return;
    arrived = 0;
    ++barriers;
  }

  // The shared memory, which AMD calls LDS.
  std::vector<u8> lds;
  L1Cache l1{};
  int running = 0, arrived = 0, barriers = 0;
};

struct Wave {
  enum State { Running, Sleeping, AtBarrier, Ended };

  // Registers hold junk at first.
  Wave(Card& card, Block& block, int vector_registers);

  // An operand that all lanes share.
  u64 read(const Operand& operand, Type type) const;
  void write(const Operand& operand, Type type, u64 value);
  void read(const Operand& operand, Type type, Lanes& values);
  // Only the lanes in `active` change.
  void write(const Operand& operand, Type type, const Lanes& values, u64 active);

  u64 mask(int index) const { return read(scalar_register(index), {lanes}); }
  u64 exec() const { return mask(kExec); }
  // The lanes of one vector register.
  u32* row(int index);

  Card& card;
  Block& block;
  const int lanes;
  Port port;
  State state = Running;
  // While an instruction executes, this is the address of the next.
  u64 pc = 0;
  // The value of `Block::barriers` when the wave last arrived.
  int barrier = 0;
  std::array<u32, kScalarRegisters> scalars;
  std::vector<u32> vectors;
};

template <class Visit>
void each_lane(u64 mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(std::countr_zero(mask));
}

// What an instruction does. A decoder gives an empty one for an instruction that is not its own.
using Action = std::function<void(Wave&)>;
Action decode_control(Syntax& syntax);
Action decode_access(Syntax& syntax);
Action decode_scalar(Syntax& syntax);
// Several instructions may be issued together. All of them read before any writes.
Action decode_vector(std::vector<Syntax>& issued);

}  // namespace interpreter
