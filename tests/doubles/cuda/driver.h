// A double of the CUDA driver and NVML, built against CUDA's own header. It runs r4d's CPU kernels
// in place of the cubins, and refuses what cuda.h says that the driver refuses.
//
// DOUBLE_CARDS lists each GPU's compute capability, and DOUBLE_DRIVER is the driver's version. By
// default the GPUs are on NVSwitch. As in the driver, CUDA_VISIBLE_DEVICES hides the others.
#pragma once

#include <cuda.h>
#include <unistd.h>

#include <cstring>

#include "../machine.h"

#define REQUIRE(condition, code) \
  if (!(condition)) return CUDA_ERROR_##code
#define ENTER() \
  if (const int code = machine.enter(__func__)) return CUresult(code)
#define ENTER_IN_CONTEXT() \
  ENTER();                 \
  REQUIRE(current() >= 0, INVALID_CONTEXT)

// The granularity of device memory.
constexpr size_t kPageBytes = 2 << 20;

// Devices are numbered as the process sees them, and GPUs as the machine does.
int gpu_of(int device);
// -1 for a GPU that is hidden.
int device_of(int gpu);
// The device of the thread's context, or -1.
int current();
int capability(int device);
int driver_version();

// What a VMM handle refers to: device memory, or a multicast object. This struct lies in the last
// page of the object's file, so all processes share it.
struct Object {
  static constexpr int kMulticast = -1;
  int gpu, creator;
  size_t bytes;
  // A multicast object's number of GPUs, a bit for each that was added, and what each has bound.
  int team_size;
  std::atomic<uint32_t> team;
  struct {
    std::atomic<int> process;
    int file;
    size_t bytes;
  } bound[r4d::MAX_RANKS];
};

struct Handle {
  // It takes over the file.
  explicit Handle(int file);
  ~Handle();
  static CUmemGenericAllocationHandle create(int gpu, size_t bytes);
  static Handle& of(CUmemGenericAllocationHandle raw) { return *reinterpret_cast<Handle*>(raw); }

  int file;
  Object* object;
};

size_t multicast_unit();
// The object that is mapped at `address`, or null.
const Object* object_at(uint64_t address);
// Whether a kernel or a copy of the current context may touch these bytes.
bool is_in_reach(uint64_t address, size_t bytes = 1);

// A fault in a kernel ends the context, and every later wait reports it.
inline std::atomic<bool> has_faulted;
// Runs `kernel` with its multimem instructions going to the object at `address`.
void with_multicast(uint64_t address, const Work& kernel);
