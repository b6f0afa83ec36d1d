// Drives r4d::CustomAllreduce as vLLM does, falls back where it declines, and checks every result.
//
//   c++ -std=c++17 -O2 main.cpp $(pkg-config --cflags --libs r4d) -pthread     the CPU form
//   nvcc -std=c++17 -O2 -x cu main.cpp $(pkg-config --cflags --libs r4d) -ldl  the GPU form
//   ./a.out [ranks]
#include <optional>
#include <r4d_vllm.hpp>

#ifdef __CUDACC__
#include "gpu.h"
#else
#include "cpu.h"
#endif
#include "reference.h"

namespace {

using r4d::Op;

// Elements for each rank: a few, a decode step, and a prefill.
constexpr size_t kShards[] = {1001, 40000, 400000};

// Where vLLM hands r4d the input, and by which member.
enum class Way {
  kStaged,    // copied to the registered buffer, as in eager mode
  kDirect,    // where it lies, as in a graph
  kLamport,   // the mnnvl_lamport_ members
  kMultimem,  // mnnvl_multimem_reduce_scatter
};

class Host {
 public:
  explicit Host(const Rank& me)
      : me_(me),
        most_bytes_(me.world * kShards[2] * sizeof(float)),
        device_(me),
        fallback_(me, device_, most_bytes_),
        input_(device_.allocate(most_bytes_)),
        output_(device_.allocate(most_bytes_ + sizeof(float))),
        epochs_(static_cast<uint32_t*>(device_.allocate(32 * sizeof(uint32_t)))),
        symmetric_(static_cast<r4d::Signal*>(device_.allocate(r4d::meta_size() + most_bytes_))),
        // Stands in for a multicast mapping, which needs NVSwitch. Any access to it faults.
        multicast_(
            reinterpret_cast<r4d::Signal*>(map_pages(r4d::meta_size() + most_bytes_, PROT_NONE))),
        staging_(device_.share(most_bytes_)),
        lamport_(device_.share(3 * most_bytes_)) {
    std::vector<r4d::Signal*> signals;
    for (void* signal : device_.share(r4d::meta_size())) {
      signals.push_back(static_cast<r4d::Signal*>(signal));
    }
    r4d::Options options;
    options.device = Device::kName;
    // Posits a slow link and a fast fallback, so that both routes run on any machine.
    options.tuning = "link=pcie, fallback_gbps=1000";
    try {
      custom_.emplace(signals.data(), nullptr, 0, me.rank, me.world, true, options);
    } catch (const r4d::Error& error) {
      if (error.status() != R4D_UNSUPPORTED) throw;
      if (me.rank == 0) printf("running without r4d: %s\n", error.what());
      return;
    }
    custom_->register_buffer(staging_.data(), most_bytes_);
    custom_->register_buffer(lamport_.data());
  }

  template <class T>
  void exercise(const char* type) {
    const int by_r4d = by_r4d_, by_fallback = by_fallback_;
    for (const size_t shard : kShards) {
      for (const Op op : {Op::kAllReduce, Op::kReduceScatter, Op::kAllGather}) {
        eagerly<T>(op, Way::kStaged, shard);
        in_a_graph<T>(op, Way::kDirect, shard);
      }
    }
    for (const Op op : {Op::kReduceScatter, Op::kAllGather}) {
      eagerly<T>(op, Way::kLamport, kShards[0]);
      in_a_graph<T>(op, Way::kLamport, kShards[0]);
    }
    eagerly<T>(Op::kReduceScatter, Way::kMultimem, kShards[1]);
    in_a_graph<T>(Op::kReduceScatter, Way::kMultimem, kShards[1]);
    me_.barrier();
    if (me_.rank != 0) return;
    printf("%s, %d ranks on %s: %d right by r4d, %d right by %s\n", type, me_.world, Device::kName,
           by_r4d_ - by_r4d, by_fallback_ - by_fallback, Fallback::kName);
  }

 private:
  size_t input_numel(Op op, size_t shard) const {
    return op == Op::kAllGather ? shard : me_.world * shard;
  }

  template <class T>
  bool uses_r4d(Op op, size_t shard) const {
    return custom_ && custom_->supports<T>(op, input_numel(op, shard));
  }

  // The dispatch that an engine has. All ranks take the same branch, since supports() agrees.
  template <class T>
  void enqueue(Op op, Way way, size_t shard) {
    T* input = static_cast<T*>(input_);
    T* output = static_cast<T*>(output_);
    const size_t numel = input_numel(op, shard), bytes = numel * sizeof(T);
    if (!uses_r4d<T>(op, shard)) {
      if (op == Op::kAllReduce) fallback_.all_reduce(input, output, numel);
      if (op == Op::kReduceScatter) fallback_.reduce_scatter(input, output, shard);
      if (op == Op::kAllGather) fallback_.all_gather(input, output, shard);
      return;
    }
    const auto stream = device_.stream;
    switch (way) {
      case Way::kStaged:
        input = static_cast<T*>(staging_[me_.rank]);
        device_.copy(input, input_, bytes);
        [[fallthrough]];
      case Way::kDirect:
        if (op == Op::kAllReduce) custom_->allreduce<T>(stream, input, output, numel);
        if (op == Op::kReduceScatter) custom_->reduce_scatter<T>(stream, input, output, numel);
        if (op == Op::kAllGather) custom_->allgather(stream, input, output, bytes);
        break;
      case Way::kLamport:
        if (op == Op::kAllGather) {
          custom_->mnnvl_lamport_allgather<T>(stream, input, output, lamport_[me_.rank], multicast_,
                                              epochs_, bytes, most_bytes_);
        } else {
          custom_->mnnvl_lamport_reduce_scatter<T>(stream, input, output, lamport_[me_.rank],
                                                   epochs_, numel, most_bytes_);
        }
        break;
      case Way::kMultimem:
        device_.copy(symmetric_ + 1, input, bytes);
        custom_->mnnvl_multimem_reduce_scatter<T>(stream, reinterpret_cast<T*>(multicast_ + 1),
                                                  output, symmetric_, multicast_, numel, 8);
        break;
    }
  }

  template <class T>
  void eagerly(Op op, Way way, size_t shard) {
    verify<T>(op, shard, [&] { enqueue<T>(op, way, shard); });
  }

  template <class T>
  void in_a_graph(Op op, Way way, size_t shard) {
    const auto replay = device_.capture([&] { enqueue<T>(op, way, shard); });
    if (custom_) {
      const auto meta = custom_->get_graph_buffer_ipc_meta();
      const auto handles = me_.exchange(meta.first);
      custom_->register_graph_buffers(handles, me_.exchange(meta.second));
    }
    verify<T>(op, shard, replay);
    verify<T>(op, shard, replay);
  }

  // Runs `collective` on new data. The output, and one element beyond it, start as NaN.
  template <class T>
  void verify(Op op, size_t shard, const std::function<void()>& collective) {
    const uint64_t round = by_r4d_ + by_fallback_;
    const size_t numel = op == Op::kReduceScatter ? shard : me_.world * shard;
    std::vector<T> input(input_numel(op, shard)), output(numel + 1);
    for (size_t i = 0; i < input.size(); ++i) input[i] = input_value<T>(round, me_.rank, i);
    device_.copy(input_, input.data(), input.size() * sizeof(T));
    device_.fill(output_, 0xff, output.size() * sizeof(T));
    collective();
    device_.wait();
    device_.copy(output.data(), output_, output.size() * sizeof(T));
    device_.wait();
    if (custom_) custom_->check();

    const bool exact = uses_r4d<T>(op, shard);
    const size_t first = op == Op::kReduceScatter ? me_.rank * shard : 0;
    const std::string where =
        "rank " + std::to_string(me_.rank) + ", round " + std::to_string(round);
    for (size_t i = 0; i < numel; ++i) {
      const bool right = op == Op::kAllGather
                             ? same_bits(output[i], input_value<T>(round, i / shard, i % shard))
                             : is_the_sum(output[i], round, me_.world, first + i, exact);
      if (right) continue;
      fail(where, "element " + std::to_string(i) + " of " + std::to_string(numel) + " from " +
                      (exact ? "r4d" : Fallback::kName) + " is wrong");
    }
    if (!std::isnan(float(output[numel]))) fail(where, "a write went past the output");
    ++(exact ? by_r4d_ : by_fallback_);
  }

  Rank me_;
  size_t most_bytes_;
  Device device_;
  Fallback fallback_;
  void *input_, *output_;
  uint32_t* epochs_;
  r4d::Signal *symmetric_, *multicast_;
  std::vector<void*> staging_, lamport_;
  int by_r4d_ = 0, by_fallback_ = 0;
  // After the device, so that it closes before the buffers that it runs on are freed.
  std::optional<r4d::CustomAllreduce> custom_;
};

}  // namespace

int main(int argc, char** argv) {
  const int world = argc > 1 ? atoi(argv[1]) : 2;
  if (argc > 2 || world < 2 || world > 8) fail("usage", "vllm_host [ranks, from 2 to 8]");
  const bool succeeded = run_ranks(world, [](const Rank& me) {
    Host host(me);
    host.exercise<float>("fp32");
    host.exercise<Bf16>("bf16");
#ifdef __CUDACC__
    host.exercise<half>("fp16");
#endif
  });
  return succeeded ? 0 : 1;
}
