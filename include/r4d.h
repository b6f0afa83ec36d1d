// r4d: fast, bit-exact collectives inside one machine. SPDX-License-Identifier: Apache-2.0
//
// Generated from src/ffi by `make generated`; edit that instead.
//
// - Functions return a status, and values through their last arguments. After a failure,
//   r4d_last_error() names the cause. None prints, aborts or exits.
// - Any thread may call any function at any time, unless its comment says otherwise.
// - A pointer is valid for its type and length, or null, which is refused unless stated. r4d keeps
//   none after it returns, except that a kernel uses its arrays until it has run.
// - A struct opens with its size, since later releases may add fields at its end. Set it when you
//   make one, and zero the fields that you do not set. A struct from an older header works. One from
//   a newer header that sets a field which this library lacks gives R4D_UNSUPPORTED.
// - A stream is a cudaStream_t, CUstream or hipStream_t of the rank's device, or null for the
//   default one. The CPU platform ignores it. r4d leaves the thread's current device as it found it.
// - Loading the library touches no driver, so the application may still fork.

#ifndef R4D_H
#define R4D_H

#include <stdint.h>

// Initialisers for an r4d_keyword.
#define R4D_NUMBER(key, number) {sizeof(r4d_keyword), (key), 0, (number)}
#define R4D_TEXT(key, text) {sizeof(r4d_keyword), (key), (text), 0}

// No release's IPC handle is longer than this.
#define R4D_AR_HANDLE_MAX_BYTES 256

// The ABI that this header describes. A library serves every ABI up to its own.
#define R4D_ABI_VERSION 3

// Flags take this many `int32_t` for each peer, and `seq` this many in all.
#define R4D_AR_MAX_BLOCKS 512

// Values in a group of the compressed all-reduce.
#define R4D_AR_WHT6_GROUP 64

// Bits in a code of the compressed all-reduce.
#define R4D_AR_WHT6_BITS 6

// An op is one of these. Since ABI 3.
#define R4D_OP_ALLREDUCE 0

#define R4D_OP_REDUCE_SCATTER 1

#define R4D_OP_ALL_GATHER 2

#define R4D_OP_BROADCAST 3

#define R4D_OP_ALLREDUCE_RMSNORM 4

#define R4D_OP_SAMPLE_TOP32 5

#define R4D_OP_BARRIER 6

#define R4D_OP_ALL_GATHERV 7

#define R4D_OP_REDUCE_SCATTERV 8

// `inp` and `out` are apart, and each has `numel` elements in an equal shard for each rank. Shard s of
// rank r's `out` becomes shard r of rank s's `inp`.
#define R4D_OP_ALL_TO_ALL 9

// An element type is one of these. The bare entries take the first three.
#define R4D_DTYPE_BF16 0

#define R4D_DTYPE_FP16 1

#define R4D_DTYPE_FP32 2

#define R4D_DTYPE_FP64 3

#define R4D_DTYPE_I8 4

#define R4D_DTYPE_U8 5

#define R4D_DTYPE_I32 6

#define R4D_DTYPE_U32 7

#define R4D_DTYPE_I64 8

#define R4D_DTYPE_U64 9

// A reduction is one of these.
#define R4D_REDUCE_SUM 0

#define R4D_REDUCE_PROD 1

#define R4D_REDUCE_MIN 2

#define R4D_REDUCE_MAX 3

#define R4D_REDUCE_AVG 4

// An all-reduce's compression is one of these. Since ABI 3.
#define R4D_COMPRESS_NONE 0

#define R4D_COMPRESS_WHT6 1

// Memory from `r4d_comm_alloc`.
typedef struct r4d_buffer r4d_buffer;

// One rank of a group of 1 to 16 on one machine. All ranks make the same calls in the same order.
typedef struct r4d_comm r4d_comm;

// What every function returns. Later releases may add values: treat an unknown one as a failure.
typedef int32_t r4d_status;

// One collective of any op. Zero the fields that the op does not use. Since ABI 3.
typedef struct r4d_call {
  // `sizeof(r4d_call)`.
  uint64_t struct_size;
  // An `R4D_OP_` number.
  int64_t op;
  // Forces a kernel, by a name from `r4d_all_kernels`. With null, r4d chooses.
  const char *kernel;
  const void *inp;
  // A broadcast's one array goes here.
  void *out;
  // The elements in this rank's input.
  uint64_t numel;
  // An `R4D_DTYPE_` number.
  int64_t dtype;
  // An `R4D_REDUCE_` number.
  int64_t reduce;
  // The rank from which a broadcast sends.
  int64_t root;
  // The op's own struct: an `r4d_broadcast_options` or null, an `r4d_shards`, an `r4d_rmsnorm`, or an
  // `r4d_sampling`. The last three replace `inp`, `out` and `numel`, and the last two also `dtype`.
  const void *arguments;
  void *stream;
  // `R4D_COMPRESS_WHT6` makes an all-reduce lossy: a sum of bf16 or fp16 then travels in 6 bits for
  // each value. All ranks still get the same bits.
  int64_t compress;
  // For an all-gather or a reduce-scatter along a later dimension than the first: the product of the
  // dimensions before that one. Above 1 the arrays must be apart, and the call runs the kernels of
  // `R4D_OP_ALL_GATHERV` or `R4D_OP_REDUCE_SCATTERV`.
  uint64_t outer;
} r4d_call;

// How far a broadcast has come. A resumed one counts what it skipped as completed.
typedef struct r4d_progress {
  uint64_t struct_size;
  uint64_t completed_elements;
  uint64_t total_elements;
  uint64_t completed_chunks;
  uint64_t total_chunks;
} r4d_progress;

// Zero or null in any field means its default.
typedef struct r4d_broadcast_options {
  // `sizeof(r4d_broadcast_options)`.
  uint64_t struct_size;
  // A chunk holds as many whole elements as fit in this; by default, in the group's `max_bytes`.
  uint64_t max_chunk_bytes;
  // Resumes at this chunk boundary.
  uint64_t start_element;
  // The size of an element, if it is not that of `dtype`.
  uint64_t element_bytes;
  // Called before the first chunk, and after each has reached every rank. With it the broadcast
  // blocks, and cannot be captured. A result other than 0 stops every rank with an error. The
  // communicator survives that, and a mismatch, only if all ranks have a callback.
  int32_t (*progress)(void *user, const struct r4d_progress *progress);
  void *user;
} r4d_broadcast_options;

// For each row, with `y` the exact sum of the ranks' `inp`, rounded to `dtype`:
//
// - `v = y + residual`, in fp32, and `residual_out = v`, rounded
// - `n = v * weight / sqrt(mean(v * v) + eps)`, rounded
// - with neither `scale_out` nor `scale`, `out = n`
// - with `scale_out`, the scale is `max(max(abs(n)) / 448, 1 / (448 * 512))`, over the row or over
//   each group of `group_size` values
// - with either, `out` is `n * (1 / scale)` as fp8 e4m3fn, clamped to +-448
//
// Arrays are contiguous. An output of `dtype` may be `inp` or `residual` itself.
typedef struct r4d_rmsnorm {
  // `sizeof(r4d_rmsnorm)`.
  uint64_t struct_size;
  uint64_t rows;
  // A multiple of 8, up to 16384.
  uint64_t cols;
  // bf16 or fp16.
  int64_t dtype;
  const void *inp;
  // May be null. All ranks hold the same values in it, and in `weight`.
  const void *residual;
  // `cols` elements.
  const void *weight;
  double eps;
  // 1 uses `1 + weight` in place of `weight`.
  int64_t unit_offset;
  void *out;
  // May be null.
  void *residual_out;
  // One for each row, or with `group_size` one for each group, row by row. May be null.
  float *scale_out;
  // A static scale: one value on the device, alike on all ranks. Null with `scale_out`. Since ABI 3.
  const float *scale;
  // 0, or 128 if that divides `cols`. Since ABI 3.
  uint64_t group_size;
  // 1 if `weight` is fp32, and not of `dtype`. Since ABI 3.
  int64_t fp32_weight;
} r4d_rmsnorm;

// A bias on bf16 logits, from each row's previous token t. It is row `slot_of_token[t]` of `cache`,
// or if that number is negative, for each token v the fp32 dot product of `w1[t]` and `w2[v]`,
// rounded to bf16. Strides count elements, and the three matrices are bf16.
typedef struct r4d_markov {
  // `sizeof(r4d_markov)`.
  uint64_t struct_size;
  // A token for each row, on the device, alike on all ranks. It may be the call's own `token`.
  const void *previous;
  int64_t previous_stride;
  // i32 or i64, like `slot_dtype`.
  int64_t previous_dtype;
  // The whole vocabulary's size.
  uint64_t vocab_size;
  // `vocab_size` elements.
  const void *slot_of_token;
  int64_t slot_dtype;
  // `slots` rows of `shard_size`.
  const void *cache;
  int64_t cache_stride;
  uint64_t slots;
  // `vocab_size` contiguous rows of `rank`.
  const void *w1;
  // `shard_size` contiguous rows of `rank`.
  const void *w2;
  uint64_t rank;
} r4d_markov;

// Draws a token for each row from its 32 largest logits over all ranks, with the same results on
// every rank. The ranks differ only in their shards, which must not overlap.
typedef struct r4d_sampling {
  // `sizeof(r4d_sampling)`.
  uint64_t struct_size;
  uint64_t rows;
  // This rank has the logits of the `shard_size` tokens from `vocab_offset` on.
  uint64_t shard_size;
  uint64_t vocab_offset;
  const void *logits;
  // Elements from one row to the next.
  int64_t logits_stride;
  // bf16, fp16 or fp32.
  int64_t dtype;
  // For each row: seed, round and position.
  const int64_t *keys;
  // For each row, 0 to take the best token. Null samples every row.
  const uint8_t *sample;
  // Above zero, unless there are `temperatures`.
  double temperature;
  // Added to each position.
  int64_t step;
  // May be null.
  const struct r4d_markov *markov;
  // One for each row.
  int32_t *token;
  // 32 for each row, ascending; -1 where there is no candidate.
  int32_t *ids;
  // 32 for each row: the probabilities that were drawn from, or zeros for a greedy row.
  float *q;
  // For each row: 0; or 1 if it has NaN, +Inf, nothing above -Inf, a previous token or slot that
  // does not exist, or is to be sampled at a temperature that is not finite and above zero; or 2
  // if the exchange failed. Its token is then 0.
  int32_t *error;
  // Null, or one for each row, on the device, in place of `temperature`. Since ABI 3.
  const float *temperatures;
} r4d_sampling;

// Zero or null in any field after `world_size` means its default. All ranks give the same values,
// except for `rank`, the GPU and `timeout_ms`.
typedef struct r4d_config {
  // `sizeof(r4d_config)`.
  uint64_t struct_size;
  int64_t rank;
  int64_t world_size;
  // "cpu", "cuda:N", or by default "cuda": the thread's current GPU. As in PyTorch, "cuda" also
  // means AMD's GPUs where the application uses those; "hip" and "hip:N" always do.
  const char *device;
  // Sizes the workspace, by default for 8 MiB. Longer messages run in pieces.
  uint64_t max_bytes;
  // The deadline of every wait; by default `R4D_TIMEOUT_MS`, or ten minutes. A language binding
  // that cannot convert one of its user's settings passes `UINT64_MAX`, so that all ranks fail at once.
  uint64_t timeout_ms;
  // 1 also allows sums in the switch's own order.
  int64_t inexact;
  // Changes to the cost model, or crossovers, such as "link=pcie; allreduce@4: lamport <64K, twoshot";
  // by default `R4D_TUNING`.
  const char *tuning;
  // "p2p"; "host", for pinned host memory; or "auto", which takes P2P unless two ranks lack peer
  // access or fail the link probe. By default `R4D_TRANSPORT`, or "auto". Since ABI 3.
  const char *transport;
} r4d_config;

// The application's all-gather: it puts every rank's `bytes` at `mine` into `all`, in rank order, and
// returns `R4D_OK`. r4d calls it once, and cannot put a deadline on it.
typedef r4d_status (*r4d_exchange)(void *user, const void *mine, uint64_t bytes, void *all);

// Facts about a communicator. Set `struct_size`, and r4d fills in the rest.
typedef struct r4d_info {
  uint64_t struct_size;
  int64_t rank;
  int64_t world_size;
  // The GPU's ordinal, or -1 on the CPU.
  int64_t device;
  uint64_t workspace_bytes;
  // The link that the cost model assumes: "shared", "nvlink", "pcie" or "cpu"; or "host", if the ranks
  // talk through host memory. It is static.
  const char *link;
  // 1 if the multimem kernels passed their self-test.
  int64_t multimem;
} r4d_info;

// One key-value pair of a query. `R4D_NUMBER` and `R4D_TEXT` make them.
typedef struct r4d_keyword {
  // `sizeof(r4d_keyword)`.
  uint64_t struct_size;
  const char *key;
  // The value, or null if it is `number`.
  const char *text;
  int64_t number;
} r4d_keyword;

// Whether one kernel serves a query.
typedef struct r4d_verdict {
  uint64_t struct_size;
  const char *name;
  // 1 or 0.
  int64_t ok;
  // The first constraint that failed; empty if none did.
  const char *reason;
} r4d_verdict;

// Asks whether to stop waiting: 0 means no.
typedef int32_t (*r4d_interrupt_check)(void);

// How far a communicator's launches have come. A call makes one or more, and on the CPU none are
// counted. Set `struct_size`, and r4d fills in the rest.
typedef struct r4d_work {
  uint64_t struct_size;
  // Those outside a graph capture. They finish in order.
  uint64_t enqueued;
  // How many of those are known to have finished.
  uint64_t finished;
  // Those that went into graphs.
  uint64_t captured;
} r4d_work;

// One entry of the kernel table.
typedef struct r4d_kernel {
  uint64_t struct_size;
  const char *name;
  const char *family;
  const char *op;
  const char *computes;
  const char *shape;
  // Separated by commas.
  const char *dtypes;
  // Separated by semicolons.
  const char *constraints;
} r4d_kernel;

// One distinct question to `r4d_select`, with its latest answer.
typedef struct r4d_selection {
  uint64_t struct_size;
  const char *op;
  // Those that this release knows.
  const struct r4d_keyword *const *keywords;
  uint64_t keyword_count;
  // Null if no kernel served.
  const char *kernel;
  // Why none did; empty otherwise.
  const char *reason;
  // How often it was asked.
  uint64_t count;
} r4d_selection;

// The arrays of `R4D_OP_ALL_GATHERV` and `R4D_OP_REDUCE_SCATTERV`. Since ABI 3.
//
// Rank r's shard of an array has `sizes[r]` rows, which may be none. A gather's `out` and a
// scatter's `inp` have all the shards, in rank order. In place, the other array is this rank's shard
// of that one. Ranks that differ in `sizes` or `row_numel` get `R4D_MISMATCH`.
typedef struct r4d_shards {
  // `sizeof(r4d_shards)`.
  uint64_t struct_size;
  // On the host, like the lists below. They add up to less than 2^32.
  const uint64_t *sizes;
  // The rank count.
  uint64_t size_count;
  // The length of the next three lists: 1 for a scatter, and up to 64 for a gather, which takes one
  // launch for every 4. Gather arrays of different dtypes as `R4D_DTYPE_U8`.
  uint64_t array_count;
  const void *const *inp;
  void *const *out;
  // The elements in a row of each array.
  const uint64_t *row_numel;
} r4d_shards;

// Done, or for a GPU kernel, enqueued.
#define R4D_OK 0

// r4d cannot serve this. Nothing was launched: fall back to NCCL or RCCL.
#define R4D_UNSUPPORTED 1

// The call is wrong. Nothing was launched.
#define R4D_INVALID_ARGUMENT 2

// A wait for a peer reached its deadline.
#define R4D_TIMEOUT 3

// A peer failed, left or gave up.
#define R4D_PEER_FAILED 4

// The ranks disagree on a call or a setting.
#define R4D_MISMATCH 5

// This rank's application asked to stop.
#define R4D_ABORTED 6

// Device or host memory ran out.
#define R4D_OUT_OF_MEMORY 7

// The driver or the operating system refused.
#define R4D_SYSTEM_ERROR 8

// A bug in r4d.
#define R4D_INTERNAL_ERROR 9

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Allocates `size` zeroed bytes on the current device, for `r4d_ar_ipc_free` to free.
//
// On entry `*handle_bytes` is the room at `handle`, for which `R4D_AR_HANDLE_MAX_BYTES` is enough.
// On return it is the length of the opaque handle there, which peers open. `finegrained` is
// ignored: the memory is always coherent while kernels run. The first call on a device loads the
// kernels and runs their self-test, whose result travels in the handle.
r4d_status r4d_ar_ipc_alloc(int64_t size,
                            int64_t finegrained,
                            void **pointer,
                            void *handle,
                            uint64_t *handle_bytes);

// Maps a peer's buffer on the current device, for `r4d_ar_ipc_close` to unmap. It also works inside
// the exporting process. It fails on both sides if their releases differ, or if either failed its
// self-test.
r4d_status r4d_ar_ipc_open(const void *handle, uint64_t handle_bytes, void **pointer);

// Unmaps a buffer from `r4d_ar_ipc_open`, once the device is idle. Null does nothing.
r4d_status r4d_ar_ipc_close(void *pointer);

// Frees a buffer from `r4d_ar_ipc_alloc`, once the device is idle. Peers in other processes close
// it first. Null does nothing.
r4d_status r4d_ar_ipc_free(void *pointer);

// Zeroes `size` bytes within a buffer, once the device is idle, and waits for that. Zeroing the
// whole of one's own flags also clears their sticky error: a group starts afresh when every rank
// has finished its calls, then zeroed its flags and its `seq`, and then passed a barrier with the others.
r4d_status r4d_ar_ipc_memzero(void *pointer,
                              int64_t size);

// Lets kernels on the current device reach the memory of `device`. Repeating it is harmless.
r4d_status r4d_ar_ipc_enable_peer(int64_t device);

// Sets the deadline of every wait in the bare entries, in place of `R4D_TIMEOUT_MS` or 600 s. It
// also reaches kernels that are running or captured.
r4d_status r4d_ar_set_timeout_ms(int64_t milliseconds);

// That deadline.
r4d_status r4d_ar_get_timeout_ms(int64_t *milliseconds);

// The sticky error of the calls made with `my_flags`, graph replays included. It does not
// synchronise, so it knows only of kernels that have run.
r4d_status r4d_ar_check(const void *my_flags);

// `out = x0 + x1`, added in fp32 and rounded once, with the same bits on both ranks.
//
// Both ranks call together, with the same `slot16`, `numel` and `dtype`. With W ranks and messages
// of up to `max_bytes`, a rank owns:
//
// - scratch: `(W - 1) * 2 * max_bytes` bytes from `r4d_ar_ipc_alloc`, opened by its peers
// - flags: exactly `(W - 1) * R4D_AR_MAX_BLOCKS * 4` bytes, allocated and opened in the same way
// - `seq`: `R4D_AR_MAX_BLOCKS` zeroed `int32_t` on its device, not shared
//
// `slot16` is `max_bytes / 16`; a longer message gives `R4D_UNSUPPORTED`. `inp` and `out` are the
// same array or apart, and aligned to their elements. The last four arguments are hints, which this
// release ignores. The call only enqueues a kernel on `stream`, so it can be captured in a graph.
// The application orders the calls on one set of buffers.
//
// A wait that fails fills `out` with NaN and sets a sticky error, which later calls and
// `r4d_ar_check` return. On the CPU platform the call is synchronous, and itself returns it.
r4d_status r4d_ar_oneshot_2rank_exact(void *peer_scratch,
                                      void *my_scratch,
                                      void *peer_flags,
                                      void *my_flags,
                                      void *seq,
                                      int64_t slot16,
                                      const void *inp,
                                      void *out,
                                      int64_t numel,
                                      int64_t dtype,
                                      void *stream,
                                      int64_t nblocks,
                                      int64_t nthreads,
                                      int64_t drain,
                                      int64_t acq);

// `out = (x0 + x1) + x2`, and otherwise like `r4d_ar_oneshot_2rank_exact`. `lo` and `hi` are the
// two other ranks, in ascending order.
r4d_status r4d_ar_oneshot_3rank_exact(void *my_scratch,
                                      void *lo_scratch,
                                      void *hi_scratch,
                                      void *my_flags,
                                      void *lo_flags,
                                      void *hi_flags,
                                      void *seq,
                                      int64_t slot16,
                                      int64_t rank,
                                      const void *inp,
                                      void *out,
                                      int64_t numel,
                                      int64_t dtype,
                                      void *stream,
                                      int64_t nblocks,
                                      int64_t nthreads,
                                      int64_t drain,
                                      int64_t acq);

// A lossy sum of bf16 or fp16 that sends 50 bytes for each 128, with the same bits on both ranks and a
// relative error of about 0.025. Otherwise it is like `r4d_ar_oneshot_2rank_exact`, and may be mixed
// with that on one set of buffers.
//
// `numel` is a multiple of `R4D_AR_WHT6_GROUP`, and `slot_bytes` is `max_bytes`. A group that holds
// NaN or Inf comes out as NaN. This release needs neither `loc_pack` nor `scale_offset`.
r4d_status r4d_ar_oneshot_2rank_wht6(void *peer_scratch,
                                     void *my_scratch,
                                     void *peer_flags,
                                     void *my_flags,
                                     void *seq,
                                     void *loc_pack,
                                     int64_t slot_bytes,
                                     int64_t scale_offset,
                                     const void *inp,
                                     void *out,
                                     int64_t numel,
                                     int64_t dtype,
                                     void *stream,
                                     int64_t nblocks,
                                     int64_t nthreads,
                                     int64_t drain,
                                     int64_t acq);

// `r4d_rmsnorm` in bf16, with `1 + weight` and fp8 output, for up to 512 rows that fit a slot. It takes
// the buffers of `r4d_ar_oneshot_2rank_exact`, under the same rules. No array may be null.
r4d_status r4d_ar_oneshot_2rank_exact_nq(void *peer_scratch,
                                         void *my_scratch,
                                         void *peer_flags,
                                         void *my_flags,
                                         void *seq,
                                         int64_t slot16,
                                         const void *inp,
                                         const void *residual,
                                         const void *weight,
                                         void *q_out,
                                         void *scale_out,
                                         void *residual_out,
                                         int64_t rows,
                                         int64_t cols,
                                         double eps,
                                         void *stream,
                                         int64_t drain,
                                         int64_t acq);

// Enqueues a collective of any op, under the rules of `r4d_comm_all_reduce` and of that op's own
// function. An op from a later release gives `R4D_UNSUPPORTED`. Since ABI 3.
r4d_status r4d_comm_enqueue(struct r4d_comm *comm, const struct r4d_call *call);

// Answers "r4d or the fallback?" for a call. `*kernel` becomes the static name of the kernel that
// would serve it, or null where r4d cannot run it or where NCCL or RCCL should be faster. The status
// is `R4D_OK` in both cases, and `r4d_comm_explain` gives the reasons.
//
// The answer depends only on the op, the shape or the sizes, the dtype, the reduction and the
// compression, and is the same on all ranks that give the same. The arrays and `call->kernel` are
// ignored. So is the stream, except after `r4d_comm_begin_capture`, when it matters whether the stream
// is being captured. This function allocates nothing, makes no other driver call, and is meant to be
// called before every collective. Since ABI 3.
r4d_status r4d_comm_route(struct r4d_comm *comm,
                          const struct r4d_call *call,
                          const char **kernel);

// `out` becomes the reduction of every rank's `numel` elements at `inp`, with the same bits on all.
//
// This holds for every collective: all ranks call together, with the same `numel`, `dtype` (an
// `R4D_DTYPE_` number) and `reduce` (an `R4D_REDUCE_` number). The arrays are aligned to their
// elements, and in place or apart. On a GPU the call only enqueues on `stream`, so it can be captured
// in a graph, and a failure shows at `r4d_comm_check` or the next call. A rank whose call was refused
// must repeat it or abort.
//
// A communicator's calls run in the order in which they were made, whatever their streams, and so do
// those of one capture. The application orders a graph's replays with the communicator's other work.
r4d_status r4d_comm_all_reduce(struct r4d_comm *comm,
                               const void *inp,
                               void *out,
                               uint64_t numel,
                               int64_t dtype,
                               int64_t reduce,
                               void *stream);

// Rank r's `out` becomes shard r of the reduction. `numel` counts all of `inp`, and is a multiple of
// the rank count. In place, `out` is this rank's shard of `inp`.
r4d_status r4d_comm_reduce_scatter(struct r4d_comm *comm,
                                   const void *inp,
                                   void *out,
                                   uint64_t numel,
                                   int64_t dtype,
                                   int64_t reduce,
                                   void *stream);

// `out` becomes every rank's `numel` elements, unchanged and in rank order. In place, `inp` is this
// rank's shard of `out`.
r4d_status r4d_comm_all_gather(struct r4d_comm *comm,
                               const void *inp,
                               void *out,
                               uint64_t numel,
                               int64_t dtype,
                               void *stream);

// The root's `numel` elements at `data` replace every other rank's. `options` may be null. The ranks
// first agree on the root, dtype, length, budget and start, and all get `R4D_MISMATCH` if they differ.
r4d_status r4d_comm_broadcast(struct r4d_comm *comm,
                              void *data,
                              uint64_t numel,
                              int64_t dtype,
                              int64_t root,
                              const struct r4d_broadcast_options *options,
                              void *stream);

// Later work on `stream` waits until every rank has reached its barrier. On the CPU, the caller does.
r4d_status r4d_comm_barrier(struct r4d_comm *comm,
                            void *stream);

// All-reduce, residual and RMSNorm in one launch, with the same bits on all ranks. The rules of
// `r4d_comm_all_reduce` apply.
r4d_status r4d_comm_allreduce_rmsnorm(struct r4d_comm *comm,
                                      const struct r4d_rmsnorm *call,
                                      void *stream);

// The top-32 sampler, in one launch for up to 128 rows. The rules of `r4d_comm_all_reduce` apply.
r4d_status r4d_comm_sample_top32(struct r4d_comm *comm,
                                 const struct r4d_sampling *call,
                                 void *stream);

// Creates a communicator, for `r4d_comm_close` to close. All ranks call together, with the same
// `rendezvous`: any text, which holds for this user on this machine.
//
// The ranks agree on their settings, choose a transport and probe it, and run each kernel's self-test.
// Either all succeed, or all get the same error by the deadline.
r4d_status r4d_comm_create(const struct r4d_config *config,
                           const char *rendezvous,
                           struct r4d_comm **comm);

// Like `r4d_comm_create`, but the ranks find each other through the application's all-gather. Ranks on
// different machines all get `R4D_UNSUPPORTED`.
r4d_status r4d_comm_create_by_exchange(const struct r4d_config *config,
                                       r4d_exchange exchange,
                                       void *user,
                                       struct r4d_comm **comm);

// Like `r4d_comm_create`, but the ranks connect through buffers that the application has mapped, which then
// serve as the workspace until the communicator is closed. After a fault, that means closed on all ranks.
//
// `buffers` lists every rank's, at this rank's addresses. Each has `bytes`, at least what
// `r4d_workspace_bytes` gives, is aligned to 16, and is zeroed before any rank calls. `multicast` is
// their multicast address, or null. Buffers that overlap give `R4D_UNSUPPORTED`.
r4d_status r4d_comm_create_on_buffers(const struct r4d_config *config,
                                      void *const *buffers,
                                      uint64_t bytes,
                                      void *multicast,
                                      struct r4d_comm **comm);

// The size of each rank's workspace under `config`. Touches no driver.
r4d_status r4d_workspace_bytes(const struct r4d_config *config, uint64_t *bytes);

// Fills in `info`.
r4d_status r4d_comm_info(struct r4d_comm *comm, struct r4d_info *info);

// `r4d_select` for this group, with the same answer on all ranks. `world_size` and `exact` default
// to the group's. It declines where the fallback should be faster, but a direct call still runs.
r4d_status r4d_comm_select(struct r4d_comm *comm,
                           const char *op,
                           const struct r4d_keyword *keywords,
                           uint64_t keyword_count,
                           const char **name);

// `r4d_explain` for this group.
r4d_status r4d_comm_explain(struct r4d_comm *comm,
                            const char *op,
                            const struct r4d_keyword *keywords,
                            uint64_t keyword_count,
                            const struct r4d_verdict *const **rows,
                            uint64_t *count);

// Allocates zeroed memory on which collectives skip the staging copy. All ranks call together.
// `*pointer` is valid until `r4d_buffer_free(*buffer)`, even after the communicator has closed.
r4d_status r4d_comm_alloc(struct r4d_comm *comm,
                          uint64_t bytes,
                          void **pointer,
                          struct r4d_buffer **buffer);

// Gives up a buffer; null does nothing. Ranks need not call together. Its memory is released once it
// has also been unregistered, or its communicator closed, and the work that the device had by then
// has finished. Like `cudaFree`, this call must not be made while a graph is being captured.
r4d_status r4d_buffer_free(struct r4d_buffer *buffer);

// Lets the peers reach an array of the application's, which must stay valid until it is unregistered or the
// communicator closed. All ranks call together. Collectives within such arrays skip the staging
// copy. Memory that cannot be shared, such as torch's expandable segments, is accepted, and keeps it.
// So does GPU memory that has taken the address of a registered array which was freed too soon.
r4d_status r4d_comm_register(struct r4d_comm *comm,
                             void *pointer,
                             uint64_t bytes);

// Like `r4d_comm_register`, for arrays that the application has mapped already: `pointers` lists every
// rank's, at this rank's addresses.
r4d_status r4d_comm_register_mapped(struct r4d_comm *comm,
                                    void *const *pointers,
                                    uint64_t bytes);

// Ends the sharing of the array or buffer that starts at `pointer`, once this rank's collectives
// have finished. All ranks call together, on what they shared together. Graphs that use the array must
// not be replayed afterwards.
r4d_status r4d_comm_unregister(struct r4d_comm *comm,
                               void *pointer);

// Opens a capture scope: `r4d_comm_end_capture` will register the arrays of the calls that are
// captured in graphs until then. Eager calls are not affected. All ranks call both functions together,
// while none of them is capturing a stream or launching the communicator's kernels. Scopes do not nest.
//
// `sample` points into any array from the allocator that the graphs' arrays will come from. Null
// stands for `cudaMalloc` or `hipMalloc`. If every rank's sample can be shared, captured calls take the
// kernel that is best for registered arrays. Where one rank replays such a graph, all must: a peer's
// eager call could give `R4D_MISMATCH`. If any sample cannot be shared, as host memory never can,
// captured calls take the same kernels as eager ones. Since ABI 3.
r4d_status r4d_comm_begin_capture(struct r4d_comm *comm,
                                  const void *sample);

// Closes the capture scope, whatever the status. The peers map each allocation that holds an array of
// the scope's graphs, whose replays then skip the staging copy. Memory that cannot be shared keeps it.
//
// Once such an allocation has been freed, its graphs must not be replayed, and its memory stays in
// use until the peers unmap it: when a scope next begins or ends, or when they close. Both functions
// first wait for this rank's collectives, and for the whole device if they unmap memory. Since ABI 3.
r4d_status r4d_comm_end_capture(struct r4d_comm *comm);

// Makes SIGINT end every wait that is under way in this process, those of GPU kernels too, with
// `R4D_ABORTED`. A collective that is ended so fails its group. r4d puts a handler in front of the one
// that the application has installed, and does nothing if there is none. Installing another handler
// ends this. Since ABI 3.
r4d_status r4d_interrupt_on_sigint(void);

// From now on, while the calling thread waits inside r4d, it calls `check` about every 20 ms. If that
// says to stop, the call fails, as a rule with `R4D_ABORTED`. An interpreter can run its signal handlers there.
// Null removes the check. Since ABI 3.
r4d_status r4d_set_interrupt_check(r4d_interrupt_check check);

// The loaded library's `R4D_ABI_VERSION`. Touches no driver.
r4d_status r4d_abi_version(int64_t *version);

// The release, such as "0.1.0". The string is static.
r4d_status r4d_version(const char **version);

// The file from which this library was loaded. The string lasts while it is loaded.
r4d_status r4d_library_path(const char **path);

// The value of "AR_MAX_BLOCKS", "AR_WHT6_GROUP" or "AR_WHT6_BITS", for applications without this header.
r4d_status r4d_constant(const char *name,
                        int64_t *value);

// A text that is equal for processes which can share a communicator, so that an application can group its
// ranks by machine. Touches no driver. It lasts until this thread next calls this function or
// `r4d_survey`.
r4d_status r4d_machine_id(const char **id);

// For bug reports, a JSON object with a member for each platform: what was compiled in, the driver,
// the devices and their links. It starts the driver but creates no context. The text lasts like that
// of `r4d_machine_id`.
r4d_status r4d_survey(const char **json);

// Closes a communicator; null does nothing. It waits for the calls that other threads have under
// way, and for the communicator's own kernels, in launched graphs too. Those may be waiting for a
// peer: call `r4d_comm_abort`, before or meanwhile, if the peers may never come.
//
// Whatever the status, the communicator is then closed, and r4d no longer touches its buffers or
// arrays. The status is the sticky error, if no call has returned that yet and this rank has not
// aborted. Graphs that hold its kernels must not be replayed afterwards.
//
// In a forked child it only gives up the handle. Other uses of a closed or inherited handle give
// `R4D_INVALID_ARGUMENT`.
r4d_status r4d_comm_close(struct r4d_comm *comm);

// The sticky error, if a kernel that has run has failed. It does not synchronise. After such an
// error outputs are poisoned and every collective fails; close the communicator, and make another.
r4d_status r4d_comm_check(struct r4d_comm *comm);

// Waits for the communicator's kernels, on any stream and in launched graphs, and then gives what
// `r4d_comm_check` does. Since ABI 3.
r4d_status r4d_comm_synchronize(struct r4d_comm *comm);

// Fills in `work`, without waiting. With it a language binding can keep a call's arrays alive until
// `finished` has reached the `enqueued` that followed the call. Since ABI 3.
r4d_status r4d_comm_poll(struct r4d_comm *comm, struct r4d_work *work);

// Ends this rank's waits with `R4D_ABORTED`, and its peers' with `R4D_PEER_FAILED`, for good. It also
// works while another thread is in `r4d_comm_close`.
r4d_status r4d_comm_abort(struct r4d_comm *comm);

// `r4d_comm_all_reduce` by the Lamport one-shot. All ranks force the same kernel. Where there is no
// multicast, a multimem kernel runs a loop over the peers.
r4d_status r4d_allreduce_lamport(struct r4d_comm *comm,
                                 const void *inp,
                                 void *out,
                                 uint64_t numel,
                                 int64_t dtype,
                                 int64_t reduce,
                                 void *stream);

// `r4d_comm_all_reduce` by the flag one-shot.
r4d_status r4d_allreduce_flag(struct r4d_comm *comm,
                              const void *inp,
                              void *out,
                              uint64_t numel,
                              int64_t dtype,
                              int64_t reduce,
                              void *stream);

// `r4d_comm_all_reduce` by the two-shot.
r4d_status r4d_allreduce_twoshot(struct r4d_comm *comm,
                                 const void *inp,
                                 void *out,
                                 uint64_t numel,
                                 int64_t dtype,
                                 int64_t reduce,
                                 void *stream);

// `r4d_comm_all_reduce` by the Lamport two-shot. Since ABI 2.
r4d_status r4d_allreduce_twoshot_lamport(struct r4d_comm *comm,
                                         const void *inp,
                                         void *out,
                                         uint64_t numel,
                                         int64_t dtype,
                                         int64_t reduce,
                                         void *stream);

// `r4d_comm_all_reduce` in the switch: only sums of bf16, fp16 and fp32, in an `inexact` group.
r4d_status r4d_allreduce_multimem(struct r4d_comm *comm,
                                  const void *inp,
                                  void *out,
                                  uint64_t numel,
                                  int64_t dtype,
                                  int64_t reduce,
                                  void *stream);

// `r4d_comm_reduce_scatter` by the Lamport protocol.
r4d_status r4d_reduce_scatter_lamport(struct r4d_comm *comm,
                                      const void *inp,
                                      void *out,
                                      uint64_t numel,
                                      int64_t dtype,
                                      int64_t reduce,
                                      void *stream);

// `r4d_comm_reduce_scatter` by the flag protocol.
r4d_status r4d_reduce_scatter_direct(struct r4d_comm *comm,
                                     const void *inp,
                                     void *out,
                                     uint64_t numel,
                                     int64_t dtype,
                                     int64_t reduce,
                                     void *stream);

// `r4d_comm_reduce_scatter` in the switch, under the limits of `r4d_allreduce_multimem`.
r4d_status r4d_reduce_scatter_multimem(struct r4d_comm *comm,
                                       const void *inp,
                                       void *out,
                                       uint64_t numel,
                                       int64_t dtype,
                                       int64_t reduce,
                                       void *stream);

// `r4d_comm_all_gather` by the Lamport protocol, with peer writes.
r4d_status r4d_all_gather_lamport(struct r4d_comm *comm,
                                  const void *inp,
                                  void *out,
                                  uint64_t numel,
                                  int64_t dtype,
                                  void *stream);

// `r4d_comm_all_gather` by the Lamport protocol, with multicast stores.
r4d_status r4d_all_gather_lamport_multimem(struct r4d_comm *comm,
                                           const void *inp,
                                           void *out,
                                           uint64_t numel,
                                           int64_t dtype,
                                           void *stream);

// `r4d_comm_all_gather` by the flag protocol.
r4d_status r4d_all_gather_direct(struct r4d_comm *comm,
                                 const void *inp,
                                 void *out,
                                 uint64_t numel,
                                 int64_t dtype,
                                 void *stream);

// `r4d_comm_broadcast` by the flag protocol.
r4d_status r4d_broadcast_chunked(struct r4d_comm *comm,
                                 void *data,
                                 uint64_t numel,
                                 int64_t dtype,
                                 int64_t root,
                                 const struct r4d_broadcast_options *options,
                                 void *stream);

// `r4d_comm_allreduce_rmsnorm` by the Lamport one-shot.
r4d_status r4d_allreduce_rmsnorm_lamport(struct r4d_comm *comm,
                                         const struct r4d_rmsnorm *call,
                                         void *stream);

// `r4d_comm_sample_top32` by the Lamport protocol.
r4d_status r4d_sample_top32_lamport(struct r4d_comm *comm,
                                    const struct r4d_sampling *call,
                                    void *stream);

// The `R4D_DTYPE_` number for a name such as "bf16", "half" or "torch.float32", in any letter case.
r4d_status r4d_parse_dtype(const char *name, int64_t *dtype);

// The `R4D_REDUCE_` number for a name such as "sum" or "MAX".
r4d_status r4d_parse_reduce(const char *name, int64_t *reduce);

// Names the best kernel for `op` ("allreduce", "reduce_scatter", "all_gather", "broadcast",
// "allreduce_rmsnorm", "sample_top32", "barrier", "all_gatherv", "reduce_scatterv" or "all_to_all")
// under the keywords:
//
// - `world_size`: required
// - `dtype`: a name or an `R4D_DTYPE_` number; bf16 unless given
// - `numel`: the elements in a rank's input; some size unless given
// - `rows`, `cols`: the input's shape, for the norm and the sampler
// - `shard`: the elements in the longest of uneven shards, whose `numel` counts all. Since ABI 3
// - `reduce`: a name or an `R4D_REDUCE_` number; sum unless given
// - `exact`: 1 unless given
// - `comm`: 1 if the application will call an all-reduce answer with a communicator
// - `all_kernels`: 1 if the application will pass the answer in an `r4d_call`. Since ABI 3
// - `registered`: 1 if all ranks' arrays will be registered, as in a capture scope. Since ABI 3
// - `min_abi`: the ABI that introduced the newest keyword given, since unknown ones are ignored
//
// `*name` is a static string. Without `all_kernels`, `r4d_` and that name is a function of this
// library. The exceptions are the barrier and any op added after ABI 2, whose kernels run only through
// `r4d_comm_enqueue`. If no kernel serves, `*name` is null, the status is `R4D_UNSUPPORTED`, and
// `r4d_last_error` says why. This starts the GPU driver but creates no context; an application that
// forks asks afterwards.
r4d_status r4d_select(const char *op,
                      const struct r4d_keyword *keywords,
                      uint64_t keyword_count,
                      const char **name);

// For each kernel of `op`, whether it serves the query of `r4d_select`, and if not, why. The list
// belongs to r4d, and lasts until this thread next asks for verdicts.
r4d_status r4d_explain(const char *op,
                       const struct r4d_keyword *keywords,
                       uint64_t keyword_count,
                       const struct r4d_verdict *const **rows,
                       uint64_t *count);

// The kernels for which `r4d_` and the name is a function of this library. It touches no driver. The
// list belongs to r4d, and lasts until this thread next calls this function or `r4d_all_kernels`.
r4d_status r4d_kernels(const struct r4d_kernel *const **rows,
                       uint64_t *count);

// Like `r4d_kernels`, but it also lists the kernels that only an `r4d_call` can name. Since ABI 3.
r4d_status r4d_all_kernels(const struct r4d_kernel *const **rows, uint64_t *count);

// The latest 256 distinct questions to `r4d_select`, from all threads. The list belongs to r4d,
// and lasts until this thread next calls this function.
r4d_status r4d_selections(const struct r4d_selection *const **rows, uint64_t *count);

// Why this thread's latest failed call failed; empty if none has. It is never null, and lasts
// until this thread's next failure. This is the one function that returns no status.
const char *r4d_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* R4D_H */
