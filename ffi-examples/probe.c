// Loads r4d at run time, as an application that can do without it would, and asks what it can
// serve.
//
//   cc -std=c99 -Iinclude ffi-examples/probe.c -ldl -o probe && ./probe build/r4d.so
#include <dlfcn.h>
#include <r4d.h>
#include <stdio.h>
#include <string.h>

// ISO C has no cast from dlsym's result to a function pointer, so copy it.
static int find(void* library, const char* name, void* function) {
  void* symbol = dlsym(library, name);
  if (!symbol) fprintf(stderr, "%s\n", dlerror());
  memcpy(function, &symbol, sizeof symbol);
  return symbol != NULL;
}

int main(int argc, char** argv) {
  r4d_status (*abi_version)(int64_t*);
  r4d_status (*version)(const char**);
  r4d_status (*choose)(const char*, const r4d_keyword*, uint64_t, const char**);
  const char* (*last_error)(void);

  void* library = dlopen(argc > 1 ? argv[1] : "r4d.so", RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    fprintf(stderr, "%s\n", dlerror());
    return 1;
  }
  if (!find(library, "r4d_abi_version", &abi_version) || !find(library, "r4d_version", &version) ||
      !find(library, "r4d_select", &choose) || !find(library, "r4d_last_error", &last_error)) {
    return 1;
  }

  int64_t abi = 0;
  const char* release = NULL;
  if (abi_version(&abi) != R4D_OK || abi < R4D_ABI_VERSION || version(&release) != R4D_OK) {
    fprintf(stderr, "this r4d is older than the header\n");
    return 1;
  }
  printf("r4d %s, ABI %d\n", release, (int)abi);

  for (int world = 2; world <= 4; ++world) {
    const r4d_keyword query[] = {R4D_NUMBER("world_size", world), R4D_TEXT("dtype", "bf16"),
                                 R4D_NUMBER("numel", 8192)};
    const char* kernel = NULL;
    const r4d_status status = choose("allreduce", query, sizeof query / sizeof *query, &kernel);
    if (status == R4D_OK) {
      printf("%d ranks: %s\n", world, kernel);
    } else if (status == R4D_UNSUPPORTED) {
      printf("%d ranks: fall back (%s)\n", world, last_error());
    } else {
      fprintf(stderr, "%s\n", last_error());
      return 1;
    }
  }
  return 0;
}
