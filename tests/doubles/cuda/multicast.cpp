// Multicast objects, and the switch behind the multimem instructions.
#include <sys/mman.h>

#include "driver.h"
#include "switch.h"

namespace {

// What a running kernel's multicast address leads to.
struct Route {
  uint64_t start;
  const Object* object;
  std::vector<std::pair<int, char*>> copies;
  long accesses = 0;
};
thread_local Route* route;

bool is_member(const Object& object, int gpu) { return object.team >> gpu & 1; }

}  // namespace

size_t multicast_unit() { return has_quirk("coarse-multicast") ? 32 << 20 : kPageBytes; }

void with_multicast(uint64_t address, const Work& kernel) {
  Route found;
  {
    LOCK();
    found.start = uint64_t(machine.holding(reinterpret_cast<void*>(address))->start);
    found.object = object_at(address);
  }
  const Object& object = *found.object;
  for (int gpu = 0; gpu < int(r4d::MAX_RANKS); ++gpu) {
    if (!is_member(object, gpu)) continue;
    // A process that has died has no files, and its memory is no longer bound.
    const int file = open_file_of(object.bound[gpu].process, object.bound[gpu].file);
    void* copy = mmap(nullptr, object.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    found.copies.emplace_back(gpu, file < 0 ? nullptr : static_cast<char*>(copy));
    close(file);
  }
  if (has_quirk("switch-loses-a-gpu")) found.copies.pop_back();
  route = &found;
  kernel();
  for (const auto& [_, copy] : found.copies) {
    if (copy) munmap(copy, object.bytes);
  }
  LOCK();
  machine.counts["multimem"] += found.accesses;
}

int copies_behind(uint64_t address, char** copies) {
  int count = 0;
  const uint64_t offset = address - route->start;
  for (const auto& [gpu, copy] : route->copies) {
    const auto& bound = route->object->bound[gpu];
    if (copy && bound.process && offset < bound.bytes) {
      copies[count++] = copy + offset;
    } else {
      has_faulted = true;
    }
  }
  ++route->accesses;
  return count;
}

extern "C" {

CUresult cuMulticastGetGranularity(size_t* unit, const CUmulticastObjectProp*,
                                   CUmulticastGranularity_flags which) {
  ENTER();
  *unit = which == CU_MULTICAST_GRANULARITY_MINIMUM ? multicast_unit() : 512 << 20;
  return CUDA_SUCCESS;
}
CUresult cuMulticastCreate(CUmemGenericAllocationHandle* handle,
                           const CUmulticastObjectProp* wanted) {
  ENTER();
  REQUIRE(wanted->size % multicast_unit() == 0 && wanted->numDevices > 1, INVALID_VALUE);
  REQUIRE(wanted->handleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, INVALID_VALUE);
  *handle = Handle::create(Object::kMulticast, wanted->size);
  Handle::of(*handle).object->team_size = wanted->numDevices;
  return CUDA_SUCCESS;
}
CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle handle, CUdevice device) {
  ENTER();
  const uint32_t bit = 1 << gpu_of(device);
  REQUIRE(!(Handle::of(handle).object->team.fetch_or(bit) & bit), INVALID_VALUE);
  return CUDA_SUCCESS;
}
CUresult cuMulticastBindMem(CUmemGenericAllocationHandle handle, size_t offset,
                            CUmemGenericAllocationHandle memory, size_t memory_offset, size_t bytes,
                            unsigned long long flags) {
  ENTER();
  Object &object = *Handle::of(handle).object, &bound = *Handle::of(memory).object;
  // The driver would block.
  REQUIRE(__builtin_popcount(object.team) == object.team_size, ILLEGAL_STATE);
  REQUIRE(is_member(object, bound.gpu) && !offset && !memory_offset && !flags, INVALID_VALUE);
  REQUIRE(bytes % multicast_unit() == 0 && bytes <= std::min(object.bytes, bound.bytes),
          INVALID_VALUE);
  auto& binding = object.bound[bound.gpu];
  binding.file = dup(Handle::of(memory).file), binding.bytes = bytes, binding.process = getpid();
  LOCK();
  ++machine.handles;
  return CUDA_SUCCESS;
}
CUresult cuMulticastUnbind(CUmemGenericAllocationHandle handle, CUdevice device, size_t offset,
                           size_t bytes) {
  auto& binding = Handle::of(handle).object->bound[gpu_of(device)];
  REQUIRE(binding.process && !offset && bytes == binding.bytes, INVALID_VALUE);
  binding.process = 0;
  close(binding.file);
  LOCK();
  --machine.handles;
  return CUDA_SUCCESS;
}

}  // extern "C"
