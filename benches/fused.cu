// The fused norm beside an all-reduce and a separate norm kernel, and the compressed all-reduce.
#include <cuda_fp8.h>

#include <cmath>
#include <cub/block/block_reduce.cuh>
#include <string>

#include "bare_host.h"
#include "baselines.h"
#include "measure.h"

using bf16 = __nv_bfloat16;
constexpr int kCols = 5120, kPacks = kCols / 8, kMostRows = 512;
constexpr float kEps = 1e-6f;

struct Normed {
  explicit Normed(const Rank& me)
      : q(static_cast<uint2*>(me.allocate(kMostRows * kCols))),
        scale(static_cast<float*>(me.allocate(kMostRows * 4))),
        residual(static_cast<Vector<bf16>*>(me.allocate(kMostRows * kCols * 2))) {}
  uint2* q;
  float* scale;
  Vector<bf16>* residual;
};

// A block to a row, which stays in registers, and one reduction for both the norm and the scale.
__global__ void __launch_bounds__(kPacks)
    separate_norm(const Vector<bf16>* sum, const Vector<bf16>* residual, const Vector<bf16>* weight,
                  Normed out) {
  using Reduce = cub::BlockReduce<float2, kPacks>;
  __shared__ Reduce::TempStorage room;
  __shared__ float2 total;
  const int i = blockIdx.x * kPacks + threadIdx.x;
  const Vector<bf16> y = sum[i], r = residual[i], w = weight[threadIdx.x];
  Vector<bf16> v;
  float weighted[8];
  float2 own{};
  for (int k = 0; k < 8; ++k) {
    const float value = float(y.element[k]) + float(r.element[k]);
    v.element[k] = bf16(value), weighted[k] = value * (1 + float(w.element[k]));
    own = {own.x + value * value, fmaxf(own.y, fabsf(weighted[k]))};
  }
  out.residual[i] = v;
  own = Reduce(room).Reduce(own,
                            [](float2 a, float2 b) { return float2{a.x + b.x, fmaxf(a.y, b.y)}; });
  if (threadIdx.x == 0) total = own;
  __syncthreads();
  const float factor = rsqrtf(total.x / kCols + kEps);
  const float scale = fmaxf(float(bf16(total.y * factor)) / 448, 1.0f / (448 * 512)),
              inverse = 1 / scale;
  if (threadIdx.x == 0) out.scale[blockIdx.x] = scale;
  const auto four = [&](const float* x) {
    const auto one = [&](int k) { return float(bf16(x[k] * factor)) * inverse; };
    return __nv_fp8x4_e4m3(float4{one(0), one(1), one(2), one(3)}).__x;
  };
  out.q[i] = {four(weighted), four(weighted + 4)};
}

template <class T>
std::vector<T> download(const void* data, size_t count) {
  std::vector<T> values(count);
  CUDA(cudaMemcpy(values.data(), data, count * sizeof(T), cudaMemcpyDeviceToHost));
  return values;
}

// The two add their squares in different orders, so now and then one rounds the other way.
void check_alike(const Normed& ours, const Normed& theirs, size_t rows) {
  const size_t n = rows * kCols;
  const auto q = download<uint8_t>(ours.q, n), other_q = download<uint8_t>(theirs.q, n);
  const auto scale = download<float>(ours.scale, rows),
             other_scale = download<float>(theirs.scale, rows);
  bool is_right = download<uint16_t>(ours.residual, n) == download<uint16_t>(theirs.residual, n);
  size_t differences = 0;
  for (size_t i = 0; i < n; ++i) {
    differences += q[i] != other_q[i];
    is_right &=
        abs(q[i] - other_q[i]) <= 1 && fabsf(scale[i / kCols] / other_scale[i / kCols] - 1) < 0.01f;
  }
  if (!is_right || differences > n / 100) fail("the fused norm", "WRONG RESULT");
}

bf16* filled(const Rank& me, int seed) {
  bf16* data = static_cast<bf16*>(me.allocate(kMaxBytes));
  fill<<<64, 256, 0, me.stream>>>(data, kMaxBytes / 2, seed);
  return data;
}

// `all_reduce(inp, out, numel)` and `fused(call)` use one of the two doors.
template <class AllReduce, class Fused>
void time_norms(const Rank& me, const char* door, AllReduce all_reduce, Fused fused) {
  const bf16 *input = filled(me, me.rank), *residual = filled(me, 14), *weight = filled(me, 15);
  void* sum = me.allocate(kMaxBytes);
  const Normed ours(me), theirs(me);
  if (me.rank == 0)
    printf("%s all-reduce + RMSNorm to fp8, rows of %d\n rows    fused separate    ratio\n", door,
           kCols);
  for (size_t rows : {1, 4, 8, 16, 32, 128}) {
    const r4d_rmsnorm call{sizeof call, rows, kCols, R4D_DTYPE_BF16, input,         residual,
                           weight,      kEps, 1,     ours.q,         ours.residual, ours.scale};
    const double one = time_in_graph(me, ours.q, rows * kCols, [&] { fused(call); });
    const double two = time_in_graph(me, theirs.q, rows * kCols, [&] {
      all_reduce(input, sum, rows * kCols);
      const auto packs = [](const void* data) { return static_cast<const Vector<bf16>*>(data); };
      separate_norm<<<rows, kPacks, 0, me.stream>>>(packs(sum), packs(residual), packs(weight),
                                                    theirs);
    });
    check_alike(ours, theirs, rows);
    if (me.rank == 0) printf("%5zu %8.2f %8.2f %8.2f\n", rows, one, two, two / one);
  }
}

void time_wht6(const Rank& me, const BareBuffers& host) {
  const int own = me.rank;
  const bf16* input = filled(me, own);
  void *exact = me.allocate(kMaxBytes), *lossy = me.allocate(kMaxBytes);
  if (own == 0)
    puts("compressed all-reduce of bf16\n  KiB     wht6    exact  GB/s of input  relative error");
  for (size_t bytes : {128 << 10, 1 << 20, 8 << 20}) {
    const size_t n = bytes / 2;
    const double ours = time_in_graph(me, lossy, bytes, [&] { host.compressed(input, lossy, n); });
    const double plain = time_in_graph(
        me, exact, bytes, [&] { host.all_reduce(input, exact, n, R4D_DTYPE_BF16, 48); });
    check<bf16>(me, "r4d", exact, n);
    const auto got = download<bf16>(lossy, n), expected = download<bf16>(exact, n);
    double errors = 0, squares = 0;
    for (size_t i = 0; i < n; ++i) {
      errors += pow(float(got[i]) - float(expected[i]), 2), squares += pow(float(expected[i]), 2);
    }
    const double error = sqrt(errors / squares);
    if (!(error < 0.03)) fail("wht6", "WRONG RESULT");
    if (own == 0)
      printf("%5zu %8.2f %8.2f %14.0f %15.4f\n", bytes >> 10, ours, plain, bytes / ours / 1e3,
             error);
  }
}

void run(const Rank& me) {
  if (me.rank == 0) puts("microseconds a call in graph replay, all results checked");
  if (me.world == 2) {
    const BareBuffers host(me);
    const int own = me.rank, peer = 1 - own;
    time_norms(
        me, "bare",
        [&](const void* in, void* out, size_t n) {
          host.all_reduce(in, out, n, R4D_DTYPE_BF16, 16);
        },
        [&](const r4d_rmsnorm& c) {
          R4D(r4d_ar_oneshot_2rank_exact_nq(
              host.scratch[peer], host.scratch[own], host.flags[peer], host.flags[own], host.seq,
              kMaxBytes / 16, c.inp, c.residual, c.weight, c.out, c.scale_out, c.residual_out,
              c.rows, c.cols, c.eps, me.stream, 3, 0));
        });
    time_wht6(me, host);
    R4D(r4d_ar_check(host.flags[own]));
    return;
  }
  const r4d_config config{sizeof config, me.rank, me.world, nullptr, 0, 5000};
  r4d_comm* comm;
  R4D(r4d_comm_create(&config, ("r4d fused " + std::to_string(getppid())).c_str(), &comm));
  time_norms(
      me, "communicator's",
      [&](const void* in, void* out, size_t n) {
        R4D(r4d_comm_all_reduce(comm, in, out, n, R4D_DTYPE_BF16, R4D_REDUCE_SUM, me.stream));
      },
      [&](const r4d_rmsnorm& call) { R4D(r4d_comm_allreduce_rmsnorm(comm, &call, me.stream)); });
  R4D(r4d_comm_check(comm));
  R4D(r4d_comm_close(comm));
}

int main(int argc, char** argv) {
  for (int world : worlds(argc, argv, {2, 3, 4}, 14)) run_ranks(world, run);
}
