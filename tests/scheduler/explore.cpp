// Runs random sequences of calls under random schedules, some with a fault, and checks them.
//
//   explore KERNELS.so FIRST_SEED COUNT SPEC...
//
// A SPEC holds the fields of a `Spec`, separated by spaces.
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "fused_calls.h"

namespace r4d::machine {

enum Failure { kNone, kDeath, kStall, kAbort, kMismatch, kOverlap, kFailures };
const char* const kFailureNames[] = {"healthy", "death", "stall", "abort", "mismatch", "overlap"};

constexpr u64 kDeadlineTicks = kIdleTicks + 6, kStallTicks = 2 * kDeadlineTicks;
constexpr u8 kReused = 0x3c;

class Schedule {
 public:
  Schedule(const std::map<std::string, Body>& kernels, const std::vector<Spec>& specs)
      : kernels_(kernels),
        world_(one_of({1u, 2u, 2u, 2u, 2u, 2u, 3u, 3u, 3u, 3u, 4u, 4u, 5u, 7u, kMostRanks})) {
    first_call_ = one_of({0u, 1u << HEADER_CALL_BITS, 1u << 31}) - below(4);
    const auto any_spec = [&](bool is_in_host_memory) {
      const Spec* spec = &specs[below(specs.size())];
      for (int tries = 0; tries < 99 && spec->is_in_host_memory != is_in_host_memory; ++tries)
        spec = &specs[below(specs.size())];
      return spec;
    };
    uses_host_memory =
        one_in(4) ? any_spec(true)->is_in_host_memory : any_spec(false)->is_in_host_memory;
    const bool no_host_waited = one_in(2);
    for (u32 rank = 0; rank < world_; ++rank) {
      inboxes_[rank] = {u64(allocate(rank, control_bytes(world_))),
                        u64(allocate(rank, scratch_bytes()))};
      if (uses_host_memory) place_in_host_memory(rank);
      statuses_[rank] = reinterpret_cast<StatusWords*>(allocate(rank, sizeof(StatusWords)));
      statuses_[rank]->timeout_ns = kDeadlineTicks * kTickNs;
      local_states_[rank] = u64(allocate(rank, sizeof(LocalState)));
      // As long as the bare entries' `seq`.
      counters_[rank] = reinterpret_cast<Counters*>(allocate(rank, 512 * sizeof(u32)));
      std::fill_n(counters_[rank]->calls, MAX_BLOCKS, first_call_);
      counters_[rank]->no_host_waited = no_host_waited;
    }
    planned_ = world_ == 1 || one_in(2) ? kNone : Failure(1 + below(kFailures - 1));
    const auto any_call = [&] {
      return random_call(*any_spec(uses_host_memory && !one_in(5)), world_, kernels);
    };
    // The host protocols come back to a segment only after several launches.
    const bool is_long = uses_host_memory && world_ < 4 && one_in(2);
    calls_.resize((world_ > 4 ? 3 : 3 + below(4)) + is_long * (HOST_SEGMENT_COPIES + 1));
    for (Call& call : calls_) call = sign(any_call());

    victim_ = below(world_), when_ = below(calls_.size() - 1 - (planned_ == kOverlap));
    // A sampler's tiles and a spare block may wait for nobody. Enough of them, ending before their
    // first block has begun, would hide an overlap.
    for (u32 number = when_; planned_ == kOverlap && number <= when_ + 1; ++number) {
      Part& part = calls_[number][victim_];
      if (part.is_sampler) part.launch.channels = part.blocks = 1;
      part.has_spare_block = false;
    }
    if (planned_ == kMismatch) {
      Call other = sign(any_call());
      // The same kernel on the same sizes is the hardest to tell from the call that the peers make.
      if (one_in(2)) other = sign(calls_[when_]);
      calls_[when_][victim_] = other[victim_];
    }
  }

  // Gives the failure that came about.
  Failure explore() {
    for (u32 rank = 0; rank < world_; ++rank) spawn(rank, [this, rank] { run_rank(rank); });
    // However many calls are queued behind a fault, only one waits for the deadline.
    run(kIdleTicks + kDeadlineTicks + 4 + (planned_ == kStall ? kStallTicks : 0));
    for (u32 rank = 0; rank < world_; ++rank) {
      if (failure_ != kDeath || rank != victim_) check_fault(rank);
      if (failure_ == kNone) check_workspace(rank);
    }
    return failure_;
  }

 private:
  static u32 control_bytes(u32 senders) {
    return sizeof(Control) + senders * 2 * (kLamportBytes + kLamportBytes / BYTES_PER_ESCAPE);
  }
  // As in src/launch/group.rs.
  u32 send_buffer_bytes() const {
    if (!uses_host_memory) return 0;
    return HOST_SCRATCH_COPIES * world_ * kScratchBytes + sizeof(HostSignals) +
           HOST_SEGMENT_COPIES * segments(world_) * sizeof(HostSegment);
  }
  u32 scratch_bytes() const { return world_ * 2 * kScratchBytes + send_buffer_bytes(); }
  Control* control(u32 rank) const { return reinterpret_cast<Control*>(inboxes_[rank].control); }

  Call sign(Call call) const {
    // Equal signatures often follow one another, so that only the call number tells them apart.
    const u64 signature = (planned_ == kMismatch ? random() | 2 : 1) << HEADER_CALL_BITS;
    for (Part& part : call) {
      Launch& launch = part.launch;
      launch.options |= uses_host_memory * (FENCES_ROUNDS | FENCES_ZERO_COPY);
      launch.signature = signature, launch.world = world_;
      launch.counters = u64(counters_[launch.rank]), launch.status = u64(statuses_[launch.rank]);
      launch.lamport_kib = kLamportBytes >> 10, launch.scratch_bytes = kScratchBytes;
      launch.control = inboxes_[launch.rank].control;
      launch.scratch = inboxes_[launch.rank].scratch;
      launch.local_state = local_states_[launch.rank];
      // They follow the op's own arguments. Lamport kernels do not read them.
      const bool begins_tail = launch.channels && launch.tile_packs && !part.has_arguments;
      static_assert(sizeof(SamplerArguments) >= sizeof(ShardArguments));
      launch.peer_scratch_at =
          offsetof(Launch, tail) + (begins_tail ? 0 : sizeof(SamplerArguments));
      launch.outboxes_at = offsetof(Launch, outboxes);
      static_assert(kMostRanks <= NEAR_OUTBOXES + 1);
      for (u32 index = 0; index + 1 < world_; ++index) {
        const u32 peer = index + (index >= launch.rank), there = launch.rank - (peer < launch.rank);
        launch.outboxes[index] = {u64(control(peer) + 1) + there * 2 * LAMPORT_LINE_BYTES,
                                  u64(&control(peer)->headers[0][there])};
        const PeerScratch entry{inboxes_[peer].scratch + there * 2 * kScratchBytes,
                                part.registered};
        memcpy(reinterpret_cast<u8*>(&launch) + launch.peer_scratch_at + index * sizeof entry,
               &entry, sizeof entry);
      }
    }
    return call;
  }

  void run_rank(u32 rank) {
    for (u32 number = 0; number < calls_.size(); ++number) {
      if (number == when_) inject_failure(rank);
      // It comes too late to be sure that the peers notice.
      if (number + 1 == calls_.size() && rank == victim_) after(0, nullptr);
      in_last_call_ |= (number + 1 == calls_.size()) << rank;
      perform(number, rank);
      while (rank == victim_ && is_overlapping_) stall(1, false);
      if (!statuses_[rank]->fault) continue;
      watch_stores([this, rank](auto to) { check_silence(rank, to); });
      // The application may now close, and reuse the buffer that r4d had adopted.
      memset(reinterpret_cast<u8*>(inboxes_[rank].scratch), kReused, world_ * 2 * kScratchBytes);
    }
    drain(rank);
    // A rank that only finished first is no fault.
    if (planned_ == kNone) tell_departure(rank, true);
  }

  // As the peers' monitor threads do it.
  void tell_departure(u32 rank, bool has_closed) {
    for (u32 peer = 0; peer < world_; ++peer) {
      if (peer == rank) continue;
      statuses_[peer]->closed |= has_closed << rank;
      statuses_[peer]->events |= 1 << rank;
    }
  }

  void inject_failure(u32 rank) {
    // While the peers are away, neither of two launches can end before the other has begun.
    if (planned_ == kOverlap && rank != victim_) stall(kIdleTicks + 2, false);
    if (planned_ == kNone || rank != victim_) return;
    if (planned_ == kMismatch || planned_ == kOverlap) {
      failure_ = planned_;
      is_overlapping_ = planned_ == kOverlap;
      if (is_overlapping_) spawn(rank, [this] { overlap(); });
      return;
    }
    after(below(1 << below(11)), [this] {
      failure_ = planned_;
      // Bare ranks have no sockets, and so do not hear of a death.
      if (failure_ == kDeath && (is_death_told_ = one_in(2))) tell_departure(victim_, false);
      if (failure_ == kDeath) die();
      if (failure_ == kStall) {
        if (one_in(2)) return stall(kStallTicks, true);
        // It comes back just as one peer has given up, while the others still wait for it.
        StatusWords* impatient = statuses_[(victim_ + 1 + below(world_ - 1)) % world_];
        impatient->timeout_ns -= 3 * kTickNs;
        return stall(kStallTicks, true, &impatient->fault);
      }
      // As Communicator::abort does it, but for the sticky error, which the kernels must then set.
      statuses_[victim_]->abort = 1;
      for (u32 peer = 0; peer < world_; ++peer) {
        const Fault fault{FAULT_ABORTED, 0, 0, u8(peer == victim_ ? 0 : victim_ + 1), 0};
        control(peer)->abort_flag = bit_cast<u64>(fault);
      }
      const bool has_arrived = one_in(2);
      reinterpret_cast<LocalState*>(local_states_[victim_])->has_aborted = has_arrived;
      // Without that word, a host kernel sends before it reads the abort flag. A peer that has read
      // its own flag already then ends its call with the right result.
      if (uses_host_memory && !has_arrived) may_miss_abort_ = in_last_call_;
    });
  }

  void overlap() {
    const Part& part = calls_[when_ + 1][victim_];
    launch(kernels_.at(part.symbol), part.launch, part.blocks, part.threads);
    is_overlapping_ = false;
  }

  // The arrays hold their data only while the launch lasts, so a peer that is early or late errs.
  void perform(u32 number, u32 rank) {
    const Part& part = calls_[number][rank];
    for (const Array& array : part.arrays)
      std::copy(array.before.begin(), array.before.end(), array.at);
    launch(kernels_.at(part.symbol), part.launch, part.blocks + part.has_spare_block, part.threads);

    const bool failed = statuses_[rank]->fault;
    const auto complain = [&](const char* what) {
      fail(std::string(what) + " in call " + std::to_string(number) + " (" + part.symbol +
           ") of rank " + std::to_string(rank) + " of " + std::to_string(world_) + ", " +
           kFailureNames[failure_]);
    };
    if (failure_ == kMismatch && number >= when_ && !failed) complain("no error");
    // The second of two launches sends before it knows, into what a slow peer may still be reading.
    const bool may_be_overrun = failure_ == kOverlap && number + 1 >= when_;
    for (const Array& array : part.arrays) {
      const bool is_void = may_be_overrun || (failed && array.is_registered);
      for (size_t i = 0; i < array.after.size() && !is_void; ++i) {
        if (array.at[i] != array.after[i] &&
            !(failed && array.at[i] == u8(array.poison >> i % 4 * 8)))
          complain(failed ? "a result that is neither right nor poison" : "a wrong result");
      }
      memset(array.at, kReused, array.after.size());
    }
  }

  // After a failed launch, a late peer may still be in any earlier one. So the rank's later
  // launches must leave alone all that a peer reads, but for its abort flag. Few schedules would
  // show the harm.
  void check_silence(u32 rank, const u8* to) const {
    for (u32 owner = 0; owner < world_; ++owner) {
      const bool is_in_control = u64(to) - inboxes_[owner].control < control_bytes(world_);
      if (u64(to) - inboxes_[owner].scratch < scratch_bytes() ||
          (is_in_control && owner != rank && u64(to) != u64(&control(owner)->abort_flag)))
        fail("a store to rank " + std::to_string(owner) + "'s workspace after a failed launch");
    }
  }

  void check_fault(u32 rank) const {
    const Fault fault = bit_cast<Fault>(statuses_[rank]->fault);
    const bool timed_out = fault.kind == FAULT_TIMEOUT || fault.kind == FAULT_LEFT_BEHIND;
    const bool missed_abort = !fault.kind && (may_miss_abort_ >> rank & 1);
    // Kernels that compare arguments may see the effects of an overlap before it is reported.
    const bool is_right[kFailures] = {!fault.kind,
                                      is_death_told_ ? fault.kind == FAULT_DEPARTED : timed_out,
                                      timed_out || !fault.kind,
                                      fault.kind == FAULT_ABORTED || missed_abort,
                                      fault.kind == FAULT_MISMATCH,
                                      fault.kind == FAULT_OVERLAP || fault.kind == FAULT_MISMATCH};
    if (!is_right[failure_]) {
      fail("rank " + std::to_string(rank) + " ends with fault " + std::to_string(fault.kind) +
           ", " + kFailureNames[failure_]);
    }
  }

  void check_workspace(u32 rank) const {
    const auto holds = [](const void* start, size_t size, u8 value) {
      const u8* first = static_cast<const u8*>(start);
      return size == 0 || (*first == value && memcmp(first, first + 1, size - 1) == 0);
    };
    if (!holds(control(rank)->flags, control_bytes(world_) - offsetof(Control, flags), 0) ||
        counters_[rank]->unfinished)
      fail("a flag, a Lamport buffer or a counter is not left empty");
    for (const auto& channels : control(rank)->handshakes) {
      for (const auto& peers : channels) {
        for (const Handshake& words : peers) {
          if (words.header | words.input | words.output) fail("a flag of a pull is not left empty");
        }
      }
    }
    if (std::count(counters_[rank]->calls, counters_[rank]->calls + MAX_BLOCKS,
                   u32(first_call_ + calls_.size())) != MAX_BLOCKS)
      fail("the copies of the call number differ");
    for (const Call& call : calls_) {
      for (const Array& array : call[rank].arrays) {
        if (!holds(array.at, array.after.size(), kReused)) fail("a write after the kernel's end");
      }
    }
  }

  const std::map<std::string, Body>& kernels_;
  const u32 world_;
  u32 first_call_;
  struct {
    u64 control, scratch;
  } inboxes_[kMostRanks];
  StatusWords* statuses_[kMostRanks];
  Counters* counters_[kMostRanks];
  u64 local_states_[kMostRanks];
  std::vector<Call> calls_;
  Failure planned_ = kNone, failure_ = kNone;
  u32 victim_, when_;
  // A bit for each rank.
  u32 in_last_call_ = 0, may_miss_abort_ = 0;
  bool is_overlapping_ = false, is_death_told_ = false;
};

}  // namespace r4d::machine

int main(int argc, char** argv) {
  using namespace r4d::machine;
  if (argc < 5) return fputs("usage: explore KERNELS.so FIRST_SEED COUNT SPEC...\n", stderr), 2;
  const auto& kernels = load(argv[1]);
  std::vector<Spec> specs(argc - 4);
  for (int k = 4; k < argc; ++k) {
    Spec& spec = specs[k - 4];
    std::istringstream(argv[k]) >> spec.name >> spec.op >> spec.input >> spec.output >>
        spec.protocol >> spec.shots >> spec.zero_copy >> spec.world_mask >> spec.is_for_floats >>
        spec.is_in_host_memory >> spec.is_compressed;
  }
  int counts[kFailures] = {};
  for (r4d::u64 seed = atoll(argv[2]), end = seed + atoll(argv[3]); seed < end; ++seed) {
    begin(seed);
    ++counts[Schedule(kernels, specs).explore()];
  }
  for (int kind = 0; kind < kFailures; ++kind) printf("%s %d\n", kFailureNames[kind], counts[kind]);
}
