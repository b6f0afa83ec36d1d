// An interpreter of AMD machine code, which the HIP double can run in place of the CPU kernels.
//
// It reads each kernel's instructions from llvm-objdump's text, in DOUBLE_LISTINGS/TARGET/SYMBOL.
// DOUBLE_SEED seeds its random choices. When a kernel does something that it cannot follow, it
// prints the instruction and the reason, and ends the process.
//
//   syntax.cpp        takes a line of text apart
//   kernel.cpp        loads a code object and its listing
//   launch.cpp        starts the waves, and runs them in random order
//   scalar_ops.cpp    the scalar arithmetic, one line for each instruction
//   vector_ops.cpp    the vector arithmetic, likewise
//   arithmetic.cpp    gives those two their operands
//   control.cpp       branches, barriers and waits
//   accesses.cpp      loads, stores and atomics
//   memory.cpp        late stores and caches
#pragma once

#include <cstddef>
#include <cstdint>

namespace interpreter {

// An allocation, or all zeros for none. `is_shared` says that peers or the host may use it too.
struct Range {
  uint64_t start, end;
  bool is_shared;
};

struct Dispatch {
  const void* image;
  const char *target, *symbol;
  uint32_t blocks, threads;
  // How many blocks the card holds at once.
  uint32_t resident_blocks;
  uint32_t clock_khz;
  const void* arguments;
  size_t argument_bytes;
  Range (*range_of)(uint64_t address);
};

// Runs one launch to its end.
extern "C" void interpreter_run(const Dispatch& dispatch);
// Whether the interpreter could execute this line of a listing.
extern "C" bool interpreter_knows(const char* line);

}  // namespace interpreter
