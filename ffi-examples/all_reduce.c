// Sums an array over three processes, on the CPU platform.
#include <r4d.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WORLD_SIZE = 3, COUNT = 4 };

static int failed(int rank, r4d_status status) {
  if (status == R4D_OK) return 0;
  fprintf(stderr, "rank %d: status %d: %s\n", rank, (int)status, r4d_last_error());
  return 1;
}

static int sum(r4d_comm* comm, int rank) {
  float x[COUNT], y[COUNT];
  for (int i = 0; i < COUNT; ++i) x[i] = (float)(10 * rank + i);

  void* stream = NULL;
  r4d_status status =
      r4d_comm_all_reduce(comm, x, y, COUNT, R4D_DTYPE_FP32, R4D_REDUCE_SUM, stream);
  // On a GPU, the call has only been enqueued. This waits, and returns the kernel's failure.
  if (status == R4D_OK) status = r4d_comm_synchronize(comm);
  if (failed(rank, status)) return 1;

  printf("rank %d: %g %g %g %g\n", rank, y[0], y[1], y[2], y[3]);
  return 0;
}

static int run_rank(int rank, const char* rendezvous) {
  // The fields that are left out are zero, which selects their defaults.
  const r4d_config config = {
      .struct_size = sizeof config,
      .rank = rank,
      .world_size = WORLD_SIZE,
      .device = "cpu",
      .timeout_ms = 60000,
  };
  r4d_comm* comm = NULL;
  if (failed(rank, r4d_comm_create(&config, rendezvous, &comm))) return 1;

  int result = sum(comm, rank);
  // After a failure, tell the peers, which may be waiting for this rank.
  if (result != 0) r4d_comm_abort(comm);
  result |= failed(rank, r4d_comm_close(comm));
  return result;
}

int main(void) {
  // The ranks find each other by this name, so no other running job may use it.
  char rendezvous[64];
  snprintf(rendezvous, sizeof rendezvous, "all-reduce-%ld", (long)getpid());

  int result = 0;
  for (int rank = 0; rank < WORLD_SIZE; ++rank) {
    const pid_t child = fork();
    if (child == 0) return run_rank(rank, rendezvous);
    if (child < 0) {
      perror("fork");
      result = 1;
    }
  }
  for (int status; wait(&status) > 0;) result |= status != 0;
  return result;
}
