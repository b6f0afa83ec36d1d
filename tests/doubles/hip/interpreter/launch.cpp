// Starts the waves of a launch as a card does, and runs them in random order.
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <memory>
#include <numeric>

#include "kernel.h"

namespace interpreter {
namespace {

// Bits of `Descriptor::properties`. Those of the scratch buffer and the arguments ask for
// registers.
constexpr u16 kScratchBuffer = 1 << 0, kArguments = 1 << 3, kFlatScratch = 1 << 5,
              kWave32 = 1 << 10;

// The start of the arguments that the runtime adds, in version 5 of the code object.
struct HiddenArguments {
  u32 blocks[3];
  u16 threads[3];
};

std::minstd_rand& random_numbers() {
  thread_local std::minstd_rand numbers(std::hash<std::string>{}(getenv("DOUBLE_SEED") ?: ""));
  return numbers;
}

class Launch {
 public:
  Launch(const Dispatch& dispatch, Kernel& kernel)
      : dispatch_(dispatch),
        kernel_(kernel),
        target_(dispatch.target),
        card_{.dispatch = dispatch,
              .lanes = kernel.descriptor().properties & kWave32 ? 32 : 64,
              .has_system_stores = !target_.starts_with("gfx11") && target_ != "gfx90a",
              .ranges = {kernel.range()}} {
    const Descriptor& descriptor = kernel.descriptor();
    if (descriptor.properties & ~(kScratchBuffer | kArguments | kFlatScratch | kWave32) ||
        descriptor.preloaded_arguments)
      throw Stop("the descriptor asks for registers that the interpreter does not set");
    lay_out_arguments();
  }

  void run() {
    for (u32 idle_turns = 0; started_ < dispatch_.blocks || !waves_.empty();) {
      while (started_ < dispatch_.blocks && blocks_.size() < dispatch_.resident_blocks)
        start_block(started_++);
      idle_turns = take_turns() ? 0 : idle_turns + 1;
      if (idle_turns) let_other_ranks_run(idle_turns);
      retire();
    }
    write_back(card_.l2);
  }

 private:
  void lay_out_arguments() {
    const HiddenArguments hidden{{dispatch_.blocks, 1, 1}, {u16(dispatch_.threads), 1, 1}};
    const size_t declared = kernel_.descriptor().argument_bytes;
    arguments_.resize(std::max(declared, dispatch_.argument_bytes + sizeof hidden));
    memcpy(arguments_.data(), dispatch_.arguments, dispatch_.argument_bytes);
    memcpy(&arguments_[dispatch_.argument_bytes], &hidden, sizeof hidden);
    const u64 start = reinterpret_cast<u64>(arguments_.data());
    card_.ranges.push_back({start, start + declared, false});
  }

  void start_block(u32 number) {
    const Descriptor& descriptor = kernel_.descriptor();
    const int vector_registers = 8 * (descriptor.rsrc1 % 64 + 1);
    const int user_registers = descriptor.rsrc2 >> 1 & 31;
    Block& block = blocks_.emplace_back(Block{.lds = std::vector<u8>(descriptor.lds_bytes, 0xbd)});
    for (u32 first = 0; first < dispatch_.threads; first += card_.lanes) {
      Wave& wave = *waves_.emplace_back(std::make_unique<Wave>(card_, block, vector_registers));
      const u32 threads = std::min<u32>(card_.lanes, dispatch_.threads - first);
      wave.write(scalar_register(kExec), {wave.lanes}, ~u64{0} >> (64 - threads));
      wave.write(scalar_register(descriptor.properties & kScratchBuffer ? 4 : 0), {64},
                 reinterpret_cast<u64>(arguments_.data()));
      wave.scalars[target_.starts_with("gfx12") ? kTrapTemporaries + 9 : user_registers] = number;
      std::iota(wave.row(0), wave.row(0) + threads, first);
      wave.pc = kernel_.entry();
      ++block.running;
    }
  }

  // Gives each wave a turn of random length. The result is false if all of them only waited.
  bool take_turns() {
    auto& random = random_numbers();
    std::ranges::shuffle(waves_, random);
    bool has_progressed = false;
    for (const auto& wave : waves_) {
      wave->port.land_some_stores(random);
      const bool is_held = wave->state == Wave::AtBarrier && wave->barrier == wave->block.barriers;
      if (is_held || wave->state == Wave::Ended) continue;
      // A wave that has slept is in a wait, and gets the time for a whole poll.
      const u32 steps = wave->state == Wave::Sleeping ? 1024 : 2 << random() % 10;
      wave->state = Wave::Running;
      for (u32 k = 0; k < steps && wave->state == Wave::Running; ++k) step(*wave);
      has_progressed |= wave->state != Wave::Sleeping;
    }
    return has_progressed;
  }

  void let_other_ranks_run(u32 idle_turns) const {
    // A wait takes its slow path only after many polls, so those must come quickly.
    constexpr u32 kQuickTurns = 160;
    const auto has_late_stores = [](const auto& wave) { return wave->port.has_late_stores(); };
    if (std::ranges::any_of(waves_, has_late_stores)) {
      // The peers get time to act on those that have landed.
      usleep(50);
    } else if (idle_turns < kQuickTurns) {
      sched_yield();
    } else {
      usleep(200);
    }
  }

  void step(Wave& wave) {
    Instruction& instruction = kernel_.at(wave.pc);
    try {
      if (!instruction.action) instruction.action = decode(instruction.text);
      if (!instruction.action)
        throw Stop("unknown instruction; see tests/doubles/hip/interpreter/interpreter.h");
      wave.pc += instruction.size;
      instruction.action(wave);
    } catch (const Stop& stop) {
      throw Stop("`" + instruction.text + "`: " + stop.what());
    }
  }

  // Once a block has ended, its remaining stores land and another block can start.
  void retire() {
    std::erase_if(waves_, [](const auto& wave) {
      if (wave->block.running == 0) wave->port.wait_for_stores();
      return wave->block.running == 0;
    });
    blocks_.remove_if([](const Block& block) { return block.running == 0; });
  }

  const Dispatch& dispatch_;
  Kernel& kernel_;
  const std::string target_;
  Card card_;
  std::vector<u8> arguments_;
  std::list<Block> blocks_;
  std::vector<std::unique_ptr<Wave>> waves_;
  u32 started_ = 0;
};

}  // namespace

void interpreter_run(const Dispatch& dispatch) {
  // Each stream has a thread, and decodes for itself.
  thread_local std::map<std::pair<const void*, std::string>, Kernel> kernels;
  try {
    Kernel& kernel = kernels.try_emplace({dispatch.image, dispatch.symbol}, dispatch).first->second;
    Launch(dispatch, kernel).run();
  } catch (const Stop& stop) {
    fprintf(stderr, "interpreter: %s on %s: %s\n", dispatch.symbol, dispatch.target, stop.what());
    _exit(EXIT_FAILURE);
  }
}

}  // namespace interpreter
