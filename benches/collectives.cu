// The communicator's collectives beside plain NCCL. With --rows, each row forced in turn instead.
#include <chrono>
#include <optional>
#include <string>

#include "measure.h"
#include "nccl.h"

// Of the larger array, as in nccl-tests.
constexpr size_t kSizes[] = {1 << 10, 16 << 10, 128 << 10, 512 << 10, 1 << 20, 2 << 20, 8 << 20};
constexpr size_t kMostBytes = 8 << 20;

struct Arrays {
  void *in, *out;
};

using Reducing = decltype(r4d_comm_all_reduce);
using Gathering = decltype(r4d_comm_all_gather);

template <class T>
struct Bench {
  const Rank& me;
  r4d_comm* comm;
  const Nccl* nccl;
  Arrays ordinary, shared;
  const char* type_name;
  int r4d_type, nccl_type;

  // Times `call(arrays)`, and checks that it left `expected(out)`.
  template <class Expect, class Call>
  double time(const char* what, const Arrays& arrays, size_t out_bytes, Expect expected,
              Call call) const {
    const double microseconds = time_in_graph(me, arrays.out, out_bytes, [&] { call(arrays); });
    check<T>(me, what, expected(static_cast<const T*>(arrays.out)));
    return microseconds;
  }

  // `ours(function, arrays)` calls r4d's function of that name, and `theirs(arrays)` calls NCCL.
  template <class Expect, class Ours, class Theirs>
  void line(const char* op, const char* function, size_t size, size_t in_count, size_t out_bytes,
            Expect expected, Ours ours, Theirs theirs) const {
    const auto both = [&](const std::string& name) {
      void* symbol = dlsym(RTLD_DEFAULT, ("r4d_" + name).c_str());
      const auto call = [&](const Arrays& arrays) { R4D(ours(symbol, arrays)); };
      const double plain = time(name.c_str(), ordinary, out_bytes, expected, call);
      return std::pair(plain, time(name.c_str(), shared, out_bytes, expected, call));
    };
    const r4d_keyword query[] = {R4D_NUMBER("numel", int64_t(in_count)),
                                 R4D_NUMBER("dtype", r4d_type)};
    const r4d_verdict* const* rows;
    uint64_t count;
    R4D(r4d_comm_explain(comm, op, query, 2, &rows, &count));
    const bool prints = me.rank == 0;
    if (prints) printf("%-14s %s %5zu", op, type_name, size >> 10);
    if (nccl) {
      const auto [plain, registered] = both(function);
      const double other = time("NCCL", ordinary, out_bytes, expected, theirs);
      const char* kernel = rows[0]->ok ? rows[0]->name + strlen(op) + 1 : "(declined)";
      if (prints)
        printf(" %8.2f %10.2f %8.2f %8.2f  %s", plain, registered, other, other / plain, kernel);
    } else {
      for (uint64_t i = 0; i < count && rows[i]->ok; ++i) {
        const auto [plain, registered] = both(rows[i]->name);
        if (prints) printf("  %s %.2f/%.2f", rows[i]->name + strlen(op) + 1, plain, registered);
      }
    }
    if (prints) puts("");
  }

  void run() const {
    const int world = me.world;
    for (const Arrays& arrays : {ordinary, shared}) {
      fill<<<64, 256, 0, me.stream>>>(static_cast<T*>(arrays.in), kMostBytes / sizeof(T), me.rank);
    }
    // Shards are whole multiples of 16 bytes.
    const auto shard_of = [&](size_t size) { return size / (16 * world) * 16 / sizeof(T); };
    const auto reducing = [&](size_t count) {
      return [&, count](void* function, const Arrays& a) {
        return reinterpret_cast<Reducing*>(function)(comm, a.in, a.out, count, r4d_type,
                                                     R4D_REDUCE_SUM, me.stream);
      };
    };
    for (size_t size : kSizes) {
      const size_t n = size / sizeof(T);
      line(
          "allreduce", "comm_all_reduce", size, n, size,
          [&](const T* out) { return std::vector<Expected>{{out, n, 0, 0, world}}; }, reducing(n),
          [&](const Arrays& a) { nccl->all_reduce(a.in, a.out, n, nccl_type); });
    }
    for (size_t size : kSizes) {
      const size_t n = shard_of(size);
      line(
          "reduce_scatter", "comm_reduce_scatter", size, n * world, n * sizeof(T),
          [&](const T* out) { return std::vector<Expected>{{out, n, me.rank * n, 0, world}}; },
          reducing(n * world),
          [&](const Arrays& a) { nccl->reduce_scatter(a.in, a.out, n, nccl_type); });
    }
    if (r4d_type != R4D_DTYPE_BF16) return;  // The rest only move bytes.
    for (size_t size : kSizes) {
      const size_t n = shard_of(size);
      const auto expected = [&](const T* out) {
        std::vector<Expected> shards;
        for (int rank = 0; rank < world; ++rank)
          shards.push_back({out + rank * n, n, 0, rank, rank + 1});
        return shards;
      };
      line(
          "all_gather", "comm_all_gather", size, n, n * world * sizeof(T), expected,
          [&](void* function, const Arrays& a) {
            return reinterpret_cast<Gathering*>(function)(comm, a.in, a.out, n, r4d_type,
                                                          me.stream);
          },
          [&](const Arrays& a) { nccl->all_gather(a.in, a.out, n, nccl_type); });
    }
    if (!nccl) return;
    for (size_t size : kSizes) {
      const size_t n = size / sizeof(T);
      const auto data = [&](const Arrays& a) { return me.rank == 0 ? a.in : a.out; };
      line(
          "broadcast", "comm_broadcast", size, n, size,
          [&](const T* out) { return std::vector<Expected>{{out, me.rank == 0 ? 0 : n, 0, 0, 1}}; },
          [&](void*, const Arrays& a) {
            return r4d_comm_broadcast(comm, data(a), n, r4d_type, 0, nullptr, me.stream);
          },
          [&](const Arrays& a) { nccl->broadcast(data(a), n, nccl_type); });
    }
  }
};

void run(const Rank& me, bool by_row) {
  const std::string name = "r4d bench " + std::to_string(getppid());
  const r4d_config config{sizeof config, me.rank, me.world, nullptr, 0, 5000};
  const Arrays ordinary{me.allocate(kMostBytes), me.allocate(kMostBytes)};
  r4d_comm* comm;
  me.barrier();
  const auto start = std::chrono::steady_clock::now();
  R4D(r4d_comm_create(&config, name.c_str(), &comm));
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  r4d_info info{sizeof info};
  R4D(r4d_comm_info(comm, &info));
  Arrays shared;
  r4d_buffer* buffer;
  R4D(r4d_comm_alloc(comm, kMostBytes, &shared.in, &buffer));
  R4D(r4d_comm_alloc(comm, kMostBytes, &shared.out, &buffer));

  std::optional<Nccl> nccl;
  if (!by_row) nccl.emplace(me);
  if (me.rank == 0) {
    printf("created in %.0f ms: link %s, workspace %.1f MiB\n", took.count(), info.link,
           info.workspace_bytes / 1048576.0);
    puts("microseconds a call in graph replay, all results checked");
    if (by_row) {
      puts(
          "op            dtype   KiB  each row, the cheapest by the model first: "
          "ordinary/registered");
    } else {
      printf("op            dtype   KiB      r4d registered     NCCL NCCL/r4d  kernel (NCCL %d)\n",
             nccl->version());
    }
  }
  const Nccl* other = by_row ? nullptr : &*nccl;
  Bench<__nv_bfloat16>{me, comm, other, ordinary, shared, "bf16", R4D_DTYPE_BF16, Nccl::kBf16}
      .run();
  if (!by_row)
    Bench<float>{me, comm, other, ordinary, shared, "fp32", R4D_DTYPE_FP32, Nccl::kFp32}.run();
  R4D(r4d_comm_check(comm));
  R4D(r4d_comm_close(comm));
}

int main(int argc, char** argv) {
  const bool by_row = argc > 1 && strcmp(argv[1], "--rows") == 0;
  for (int world : worlds(argc - by_row, argv + by_row, {2, 3, 4}, kMostRanks)) {
    run_ranks(world, [&](const Rank& me) { run(me, by_row); });
  }
}
