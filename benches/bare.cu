// The bare entries beside flag-push and the floor, and their launch beside the driver's own.
#include <cuda.h>
#include <dlfcn.h>

#include <chrono>

#include "bare_host.h"
#include "baselines.h"
#include "measure.h"

constexpr size_t kSizes[] = {1 << 10, 16 << 10, 128 << 10, 512 << 10, 1 << 20, 8 << 20};

// What hosts pass as nblocks, with 1024 threads.
int hinted_blocks(size_t bytes) { return std::clamp<int>(bytes / (16 * 1024), 4, 48); }

template <class T, int kWorld>
void time_sizes(const Rank& me, const BareBuffers& host, const char* name, int dtype) {
  constexpr int kMostBlocks = 128;
  const std::vector<void*> inboxes = me.share(2 * kWorld * kMaxBytes),
                           flags = me.share(kMostBlocks * kWorld * 32);
  Baseline<T, kWorld> job{};
  job.rank = me.rank;
  job.output = static_cast<Vector<T>*>(me.allocate(kMaxBytes));
  job.rounds = static_cast<unsigned*>(me.allocate(kMostBlocks * 4));
  for (int rank = 0; rank < kWorld; ++rank) {
    T* input = static_cast<T*>(me.allocate(kMaxBytes));
    fill<<<64, 256, 0, me.stream>>>(input, kMaxBytes / sizeof(T), rank);
    job.inputs[rank] = reinterpret_cast<Vector<T>*>(input);
    job.inboxes[rank] = static_cast<Vector<T>*>(inboxes[rank]);
    job.flags[rank] = static_cast<unsigned*>(flags[rank]);
  }

  for (size_t bytes : kSizes) {
    const size_t numel = bytes / sizeof(T);
    job.vectors = bytes / 16;
    const auto timed = [&](const char* what, auto call) {
      const double microseconds = time_in_graph(me, job.output, bytes, call);
      check<T>(me, what, job.output, numel);
      return microseconds;
    };
    // A baseline gets the better of two grids: the hosts' hint, and one fitted to the size.
    const int hint = hinted_blocks(bytes),
              fitted = std::min((job.vectors + 511) / 512, kMostBlocks / kWorld);
    const auto best = [&](const char* what, auto kernel) {
      return std::min(timed(what, [&] { kernel<<<hint, 1024, 0, me.stream>>>(job); }),
                      timed(what, [&] { kernel<<<fitted, 512, 0, me.stream>>>(job); }));
    };
    const double ours =
        timed("r4d", [&] { host.all_reduce(job.inputs[me.rank], job.output, numel, dtype, hint); });
    const double push = best("flag-push", flag_push<T, kWorld>),
                 floor = best("floor", local_sum<T, kWorld>);
    if (me.rank == 0) {
      printf("%5s %9zu %9.2f %9.2f %9.2f %13.2f\n", name, bytes >> 10, ours, push, floor,
             push / ours);
    }
  }
}

__global__ void nothing(void*) {}

// Microseconds that the calling thread spends in each of a run of calls.
template <class Call>
double time_on_host(const Rank& me, Call call) {
  constexpr int kCalls = 200;
  std::vector<double> times;
  for (int sample = 0; sample < 31; ++sample) {
    me.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kCalls; ++i) call();
    const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    times.push_back(took.count() / kCalls);
    CUDA(cudaStreamSynchronize(me.stream));
  }
  return median(times);
}

void time_launch(const Rank& me, const BareBuffers& host) {
  constexpr size_t kNumel = 256;
  float* in = static_cast<float*>(me.allocate(kNumel * 4));
  void* out = me.allocate(kNumel * 4);
  fill<<<1, 256, 0, me.stream>>>(in, kNumel, me.rank);
  const double ours =
      time_on_host(me, [&] { host.all_reduce(in, out, kNumel, R4D_DTYPE_FP32, 4); });
  check<float>(me, "r4d", out, kNumel);

  const auto launch = reinterpret_cast<decltype(&cuLaunchKernel)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernel"));
  cudaFunction_t function;
  CUDA(cudaGetFuncBySymbol(&function, reinterpret_cast<void*>(nothing)));
  void* arguments[] = {&out};
  const double drivers = time_on_host(me, [&] {
    if (launch(function, 1, 1, 1, 64, 1, 1, 0, me.stream, arguments, nullptr))
      fail("cuLaunchKernel", "failed");
  });
  if (me.rank == 0) {
    printf("host time of a launch: r4d %.2f, cuLaunchKernel of an empty kernel %.2f (%+.2f)\n",
           ours, drivers, ours - drivers);
  }
}

template <int kWorld>
void run(const Rank& me) {
  const BareBuffers host(me);
  if (me.rank == 0) {
    puts("bare all-reduce, microseconds a call in graph replay, all results checked");
    puts("dtype       KiB       r4d flag-push     floor flag-push/r4d");
  }
  time_sizes<__nv_bfloat16, kWorld>(me, host, "bf16", R4D_DTYPE_BF16);
  time_sizes<float, kWorld>(me, host, "fp32", R4D_DTYPE_FP32);
  time_launch(me, host);
  R4D(r4d_ar_check(host.flags[me.rank]));
}

int main(int argc, char** argv) {
  for (int world : worlds(argc, argv, {2, 3}, 3)) run_ranks(world, world == 2 ? run<2> : run<3>);
}
