// Three CPU ranks, as threads, use every struct and every family of functions in release 0.1.0.
#define _DEFAULT_SOURCE
#include <pthread.h>
#include <r4d.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPECT(claim)                                                           \
  do {                                                                          \
    if (!(claim)) {                                                             \
      fprintf(stderr, "line %d: %s: %s\n", __LINE__, #claim, r4d_last_error()); \
      _Exit(1);                                                                 \
    }                                                                           \
  } while (0)
#define OK(call) EXPECT((call) == R4D_OK)
// A zeroed struct that ends at an unreadable page, so that a library which takes it for a longer
// one crashes.
#define NEW(type) ((type*)at_end_of_page(sizeof(type)))

enum { kWorld = 3, kSharded = 1001, kLength = kWorld * kSharded, kCols = 8, kShard = 40 };

static float inputs[kWorld][kLength], sums[kLength];
static char rendezvous[64];
static pthread_barrier_t barrier;

static void* at_end_of_page(uint64_t size) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
  return memcpy(pages + page - size, &size, sizeof size);
}

static float* poisoned(float* out, size_t count) { return memset(out, 0xff, count * sizeof *out); }

static int same(const float* a, const float* b, size_t count) {
  return memcmp(a, b, count * sizeof *a) == 0;
}

static uint16_t bf16(float exact) {
  uint32_t bits;
  memcpy(&bits, &exact, sizeof bits);
  return (uint16_t)(bits >> 16);
}

static int32_t note_progress(void* completed, const r4d_progress* progress) {
  EXPECT(progress->struct_size >= sizeof *progress && progress->total_elements == kLength);
  *(uint64_t*)completed = progress->completed_elements;
  return 0;
}

static void collectives(r4d_comm* comm, int rank) {
  typedef r4d_status (*Reduction)(r4d_comm*, const void*, void*, uint64_t, int64_t, int64_t, void*);
  typedef r4d_status (*Gather)(r4d_comm*, const void*, void*, uint64_t, int64_t, void*);
  const Reduction all_reduces[] = {r4d_comm_all_reduce, r4d_allreduce_lamport, r4d_allreduce_flag,
                                   r4d_allreduce_twoshot, r4d_allreduce_twoshot_lamport};
  const Reduction scatters[] = {r4d_comm_reduce_scatter, r4d_reduce_scatter_lamport,
                                r4d_reduce_scatter_direct};
  const Gather gathers[] = {r4d_comm_all_gather, r4d_all_gather_lamport, r4d_all_gather_direct,
                            r4d_all_gather_lamport_multimem};
  float out[kLength];
  const float *mine = inputs[rank], *my_sums = sums + rank * kSharded;
  for (size_t i = 0; i < sizeof all_reduces / sizeof *all_reduces; ++i) {
    OK(all_reduces[i](comm, mine, poisoned(out, kLength), kLength, 2, R4D_REDUCE_SUM, NULL));
    EXPECT(same(out, sums, kLength));
  }
  for (size_t i = 0; i < sizeof scatters / sizeof *scatters; ++i) {
    OK(scatters[i](comm, mine, poisoned(out, kLength), kLength, 2, R4D_REDUCE_SUM, NULL));
    EXPECT(same(out, my_sums, kSharded));
  }
  for (size_t i = 0; i < sizeof gathers / sizeof *gathers; ++i) {
    OK(gathers[i](comm, my_sums, poisoned(out, kLength), kSharded, R4D_DTYPE_FP32, NULL));
    EXPECT(same(out, sums, kLength));
  }
  EXPECT(r4d_allreduce_multimem(comm, mine, out, kLength, 2, 0, NULL) == R4D_UNSUPPORTED);
  EXPECT(r4d_reduce_scatter_multimem(comm, mine, out, kLength, 2, 0, NULL) == R4D_UNSUPPORTED);
  EXPECT(r4d_comm_all_reduce(comm, NULL, out, kLength, 2, 0, NULL) == R4D_INVALID_ARGUMENT);

  uint64_t completed = 0;
  r4d_broadcast_options* options = NEW(r4d_broadcast_options);
  options->max_chunk_bytes = 4096;
  options->progress = note_progress;
  options->user = &completed;
  OK(r4d_comm_broadcast(comm, memcpy(out, mine, sizeof out), kLength, 2, 1, options, NULL));
  EXPECT(same(out, inputs[1], kLength) && completed == kLength);
  OK(r4d_broadcast_chunked(comm, memcpy(out, mine, sizeof out), kLength, 2, 2, NULL, NULL));
  EXPECT(same(out, inputs[2], kLength));
  OK(r4d_comm_barrier(comm, NULL));
}

static void shared_memory(r4d_comm* comm, int rank) {
  void* shared;
  r4d_buffer* buffer;
  float out[kLength];
  OK(r4d_comm_alloc(comm, sizeof out, &shared, &buffer));
  OK(r4d_comm_register(comm, out, sizeof out));
  memcpy(shared, inputs[rank], sizeof out);
  OK(r4d_allreduce_twoshot(comm, shared, poisoned(out, kLength), kLength, 2, 0, NULL));
  EXPECT(same(out, sums, kLength));
  OK(r4d_comm_unregister(comm, out));
  OK(r4d_comm_unregister(comm, shared));
  OK(r4d_buffer_free(buffer));
}

// Each column sums to +4 or -4 with its residual, so the norm gives the weight with that sign.
static void fused_norm(r4d_comm* comm) {
  uint16_t x[kCols], residual[kCols], weight[kCols], out[kCols], new_residual[kCols];
  for (int i = 0; i < kCols; ++i) {
    x[i] = residual[i] = bf16(i % 3 ? 1.0f : -1.0f);
    weight[i] = bf16((float)(i + 1));
    out[i] = new_residual[i] = 0xffff;
  }
  r4d_rmsnorm* call = NEW(r4d_rmsnorm);
  *call = (r4d_rmsnorm){sizeof *call, 1, kCols, R4D_DTYPE_BF16, x,   residual, weight,
                        1e-9,         0, out,   new_residual,   NULL};
  OK(r4d_comm_allreduce_rmsnorm(comm, call, NULL));
  OK(r4d_allreduce_rmsnorm_lamport(comm, call, NULL));
  for (int i = 0; i < kCols; ++i) {
    const float sign = i % 3 ? 1.0f : -1.0f;
    EXPECT(out[i] == bf16(sign * (float)(i + 1)) && new_residual[i] == bf16(sign * 4));
  }
}

// Token 50 has the best logit, and the bias lifts token 95 over it.
static void sampler(r4d_comm* comm, int rank) {
  uint16_t logits[kShard] = {0}, bias[kShard] = {0}, w1[kWorld * kShard] = {0}, w2[kShard] = {0};
  if (rank == 1) logits[10] = bf16(2);
  if (rank == 2) bias[15] = bf16(4);
  const int32_t previous = 7, slots[kWorld * kShard] = {0};
  const int64_t keys[3] = {1, 2, 3};
  const uint8_t greedy = 0;
  int32_t token = -1, error = -1, ids[32];
  float q[32];
  r4d_markov* markov = NEW(r4d_markov);
  *markov = (r4d_markov){sizeof *markov,
                         &previous,
                         1,
                         R4D_DTYPE_I32,
                         kWorld * kShard,
                         slots,
                         R4D_DTYPE_I32,
                         bias,
                         kShard,
                         1,
                         w1,
                         w2,
                         1};
  r4d_sampling* call = NEW(r4d_sampling);
  *call = (r4d_sampling){sizeof *call,
                         1,
                         kShard,
                         (uint64_t)rank * kShard,
                         logits,
                         kShard,
                         R4D_DTYPE_BF16,
                         keys,
                         &greedy,
                         1.0,
                         0,
                         NULL,
                         &token,
                         ids,
                         q,
                         &error};
  OK(r4d_comm_sample_top32(comm, call, NULL));
  EXPECT(token == 50 && error == 0);
  call->markov = markov;
  OK(r4d_sample_top32_lamport(comm, call, NULL));
  EXPECT(token == 95 && error == 0);
}

static void bare_api(int rank) {
  static unsigned char handles[kWorld][2][R4D_AR_HANDLE_MAX_BYTES];
  static uint64_t lengths[kWorld][2];
  const int64_t slot = 1 << 16, sizes[2] = {2 * 2 * slot, 2 * R4D_AR_MAX_BLOCKS * 4};
  const int lo = rank == 0 ? 1 : 0, hi = rank == 2 ? 1 : 2;
  void *mine[2], *of_lo[2], *of_hi[2];
  int32_t seq[R4D_AR_MAX_BLOCKS] = {0};
  float out[kLength];
  for (int i = 0; i < 2; ++i) {
    lengths[rank][i] = R4D_AR_HANDLE_MAX_BYTES;
    OK(r4d_ar_ipc_alloc(sizes[i], 1, &mine[i], handles[rank][i], &lengths[rank][i]));
  }
  pthread_barrier_wait(&barrier);
  for (int i = 0; i < 2; ++i) {
    OK(r4d_ar_ipc_open(handles[lo][i], lengths[lo][i], &of_lo[i]));
    OK(r4d_ar_ipc_open(handles[hi][i], lengths[hi][i], &of_hi[i]));
  }
  OK(r4d_ar_oneshot_3rank_exact(mine[0], of_lo[0], of_hi[0], mine[1], of_lo[1], of_hi[1], seq,
                                slot / 16, rank, inputs[rank], poisoned(out, kLength), kLength,
                                R4D_DTYPE_FP32, NULL, 16, 1024, 3, 0));
  OK(r4d_ar_check(mine[1]));
  EXPECT(same(out, sums, kLength));
  pthread_barrier_wait(&barrier);
  for (int i = 0; i < 2; ++i) {
    OK(r4d_ar_ipc_close(of_lo[i]));
    OK(r4d_ar_ipc_close(of_hi[i]));
  }
  pthread_barrier_wait(&barrier);
  for (int i = 0; i < 2; ++i) OK(r4d_ar_ipc_free(mine[i]));
}

static void* run_rank(void* number) {
  const int rank = *(int*)number;
  r4d_config* config = NEW(r4d_config);
  *config = (r4d_config){sizeof *config, rank, kWorld, "cpu", 1 << 20, 20000, 0, "link=cpu"};
  r4d_comm* comm;
  OK(r4d_comm_create(config, rendezvous, &comm));

  uint64_t workspace;
  r4d_info* info = NEW(r4d_info);
  OK(r4d_workspace_bytes(config, &workspace));
  OK(r4d_comm_info(comm, info));
  EXPECT(info->rank == rank && info->world_size == kWorld && info->device == -1);
  EXPECT(info->workspace_bytes == workspace && strcmp(info->link, "cpu") == 0);
  r4d_keyword* keyword = NEW(r4d_keyword);
  *keyword = (r4d_keyword)R4D_NUMBER("numel", 64);
  const char* kernel;
  OK(r4d_comm_select(comm, "allreduce", keyword, 1, &kernel));
  EXPECT(strncmp(kernel, "allreduce_", 10) == 0);

  collectives(comm, rank);
  shared_memory(comm, rank);
  fused_norm(comm);
  sampler(comm, rank);
  bare_api(rank);
  OK(r4d_comm_check(comm));
  pthread_barrier_wait(&barrier);
  OK(r4d_comm_abort(comm));
  OK(r4d_comm_close(comm));
  EXPECT(r4d_comm_check(comm) == R4D_INVALID_ARGUMENT);
  return NULL;
}

static void queries(void) {
  int64_t number;
  OK(r4d_abi_version(&number));
  EXPECT(number >= R4D_ABI_VERSION);
  OK(r4d_parse_dtype(" Half", &number));
  EXPECT(number == R4D_DTYPE_FP16);
  OK(r4d_parse_reduce("MAX", &number));
  EXPECT(number == R4D_REDUCE_MAX);
  OK(r4d_constant("AR_MAX_BLOCKS", &number));
  EXPECT(number == R4D_AR_MAX_BLOCKS);

  const r4d_keyword query[] = {R4D_NUMBER("world_size", 2), R4D_TEXT("dtype", "bf16")};
  const char* kernel;
  OK(r4d_select("allreduce", query, 2, &kernel));
  EXPECT(strcmp(kernel, "ar_oneshot_2rank_exact") == 0);

  uint64_t count, found = 0;
  const r4d_verdict* const* verdicts;
  OK(r4d_explain("allreduce", query, 2, &verdicts, &count));
  for (uint64_t i = 0; i < count; ++i)
    found += verdicts[i]->ok && !strcmp(verdicts[i]->name, kernel);
  const r4d_kernel* const* kernels;
  OK(r4d_kernels(&kernels, &count));
  for (uint64_t i = 0; i < count; ++i) {
    found += !strcmp(kernels[i]->name, kernel) && !strcmp(kernels[i]->op, "allreduce");
  }
  const r4d_selection* const* selections;
  OK(r4d_selections(&selections, &count));
  found += count == 1 && selections[0]->count == 1 && !strcmp(selections[0]->kernel, kernel);
  EXPECT(found == 3);
}

int main(void) {
  snprintf(rendezvous, sizeof rendezvous, "released C %d", (int)getpid());
  for (int i = 0; i < kLength; ++i) {
    for (int rank = 0; rank < kWorld; ++rank) inputs[rank][i] = (float)(drand48() - 0.5);
    sums[i] = inputs[0][i] + inputs[1][i] + inputs[2][i];
  }
  queries();

  int ranks[kWorld] = {0, 1, 2};
  pthread_t threads[kWorld];
  pthread_barrier_init(&barrier, NULL, kWorld);
  for (int i = 0; i < kWorld; ++i) pthread_create(&threads[i], NULL, run_rank, &ranks[i]);
  for (int i = 0; i < kWorld; ++i) pthread_join(threads[i], NULL);
  puts("all right");
}
