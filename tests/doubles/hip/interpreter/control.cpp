// Branches, calls, barriers, waits and cache control.
#include <chrono>
#include <set>

#include "wave.h"

namespace interpreter {
namespace {

// Hints, and waits for what completes at once here.
const std::set<std::string> kWithoutEffect = {
    "s_clause",
    "s_delay_alu",
    "s_nop",
    "s_set_inst_prefetch_distance",
    "s_wait_alu",
    "s_waitcnt_depctr",
    "s_wait_bvhcnt",
    "s_wait_dscnt",
    "s_wait_expcnt",
    "s_wait_kmcnt",
    "s_wait_loadcnt",
    "s_wait_loadcnt_dscnt",
    "s_wait_samplecnt",
    // Each of these comes with another invalidation, which stands for both.
    "buffer_gl0_inv",
    "buffer_invl2",
};

const std::map<std::string, bool (*)(Wave&)> kBranches = {
    {"s_branch", [](Wave&) { return true; }},
    {"s_cbranch_scc0", [](Wave& wave) { return wave.scalars[kScc] == 0; }},
    {"s_cbranch_scc1", [](Wave& wave) { return wave.scalars[kScc] != 0; }},
    {"s_cbranch_vccz", [](Wave& wave) { return wave.mask(kVcc) == 0; }},
    {"s_cbranch_vccnz", [](Wave& wave) { return wave.mask(kVcc) != 0; }},
    {"s_cbranch_execz", [](Wave& wave) { return wave.exec() == 0; }},
    {"s_cbranch_execnz", [](Wave& wave) { return wave.exec() != 0; }},
};

void nothing(Wave&) {}
void wait_for_stores(Wave& wave) { wave.port.wait_for_stores(); }
void start_write_back(Wave& wave) { wave.port.start_write_back(); }
void invalidate(Wave& wave) { wave.port.invalidate(); }

void arrive(Wave& wave) {
  wave.barrier = wave.block.barriers;
  ++wave.block.arrived;
  wave.block.open_barrier_if_due();
}
void wait_at_barrier(Wave& wave) { wave.state = Wave::AtBarrier; }

void end(Wave& wave) {
  wave.state = Wave::Ended;
  --wave.block.running;
  wave.block.open_barrier_if_due();
}

u64 ticks(const Wave& wave) {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return now / std::chrono::nanoseconds(1'000'000 / wave.card.dispatch.clock_khz);
}

// Only a wait for all of a wave's stores has an effect.
Action decode_wait(Syntax& syntax) {
  const auto& name = syntax.name;
  if (name == "s_wait_storecnt" || name == "s_wait_storecnt_dscnt" || name == "s_waitcnt_vscnt") {
    const int other_counter_bits = name.ends_with("dscnt") ? 8 : 0;
    return syntax.operands.back().integer >> other_counter_bits ? nothing : wait_for_stores;
  }
  if (name != "s_waitcnt") return {};
  const bool waits_for_all = syntax.take("vmcnt") == "0";
  syntax.take("lgkmcnt"), syntax.take("expcnt");
  // Only gfx9 counts its stores with its loads.
  return [=](Wave& wave) { waits_for_all&& wave.lanes == 64 ? wait_for_stores(wave) : void(); };
}

Action decode_cache_control(Syntax& syntax) {
  const auto& name = syntax.name;
  if (name == "buffer_gl1_inv" || name == "buffer_wbinvl1_vol") return invalidate;
  const bool invalidates = name == "global_inv" || name == "buffer_inv";
  if (!invalidates && name != "global_wb" && name != "buffer_wbl2") return {};
  const auto scope = syntax.take("scope");
  const bool sc0 = syntax.take("sc0").has_value(), sc1 = syntax.take("sc1").has_value();
  if (invalidates)
    return sc1 || scope == "SCOPE_DEV" || scope == "SCOPE_SYS" ? invalidate : nothing;
  return (sc0 && sc1) || scope == "SCOPE_SYS" ? start_write_back : nothing;
}

Action decode_jump(const Syntax& syntax) {
  if (syntax.operands.empty()) return {};
  const Operand first = syntax.operands.front(), last = syntax.operands.back();
  if (const auto branch = kBranches.find(syntax.name); branch != kBranches.end()) {
    return [is_taken = branch->second, distance = 4 * i16(first.integer)](Wave& wave) {
      if (is_taken(wave)) wave.pc += distance;
    };
  }
  if (syntax.name == "s_getpc_b64") return [=](Wave& wave) { wave.write(first, {64}, wave.pc); };
  if (syntax.name == "s_setpc_b64") return [=](Wave& wave) { wave.pc = wave.read(first, {64}); };
  if (syntax.name != "s_swappc_b64") return {};
  return [=](Wave& wave) {
    const u64 callee = wave.read(last, {64});
    wave.write(first, {64}, wave.pc);
    wave.pc = callee;
  };
}

}  // namespace

Action decode_control(Syntax& syntax) {
  const auto& name = syntax.name;
  const auto message = syntax.take("sendmsg");
  if (kWithoutEffect.contains(name) || message == "MSG_DEALLOC_VGPRS") {
    syntax.modifiers.clear();
    return nothing;
  }
  if (name == "s_memrealtime" || message == "MSG_RTN_GET_REALTIME")
    return [to = syntax.operands[0]](Wave& wave) { wave.write(to, {64}, ticks(wave)); };
  if (name == "s_sleep") return [](Wave& wave) { wave.state = Wave::Sleeping; };
  if (name == "s_endpgm") return end;
  if (name == "s_barrier_signal") return arrive;
  if (name == "s_barrier_wait") return wait_at_barrier;
  if (name == "s_barrier") return [](Wave& wave) { arrive(wave), wait_at_barrier(wave); };
  if (const Action action = decode_wait(syntax)) return action;
  if (const Action action = decode_cache_control(syntax)) return action;
  return decode_jump(syntax);
}

}  // namespace interpreter
