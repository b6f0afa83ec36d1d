// A double of the HIP runtime, built against HIP's own headers. It runs r4d's CPU kernels in place
// of the code objects, and refuses what would go wrong on a card.
//
// DOUBLE_CARDS lists the cards' targets, and DOUBLE_QUIRKS their oddities. Tests also call the
// `double_` functions at the end.
#include <elf.h>
#include <fcntl.h>
#include <hsa/hsa_ext_amd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "abi.h"
#include "machine.h"

extern "C" const void* r4d_cpu_find(const char* symbol);
extern "C" void r4d_cpu_run(const void* entry, const r4d::Launch* launch);

struct ihipModule_t {
  int device;
  std::string_view image;
};
struct ihipModuleSymbol_t {
  int device;
  const void* entry;
};

namespace {

constexpr int kClockKhz = 25'000;

thread_local int current = 0;
// As in ROCm 7, it stays until it is read.
thread_local hipError_t last_error = hipSuccess;

struct Exported {
  int process, file;
  size_t bytes;
  unsigned flags;
};

hipError_t injected(const char* name) {
  const std::lock_guard lock(machine.mutex);
  ++machine.counts[name];
  const auto failure = machine.failures.find(name);
  const bool is_due = failure != machine.failures.end() && failure->second.after-- == 0;
  return is_due ? failure->second.code : hipSuccess;
}

#define REQUIRE(condition, code) \
  if (!(condition)) return last_error = (code)
#define ENTER() \
  if (const hipError_t code = injected(__func__)) return last_error = code
#define LOCK() const std::lock_guard lock(machine.mutex)

bool is_card(int device) { return device >= 0 && device < int(cards().size()); }

// Null for a stream that does not exist.
std::shared_ptr<ihipStream_t> resolve(hipStream_t stream) {
  LOCK();
  if (!stream && !machine.default_streams.count(current))
    machine.default_streams[current] = machine.new_stream(current);
  const auto found = machine.streams.find(stream ? stream : machine.default_streams[current]);
  return found == machine.streams.end() ? nullptr : found->second;
}

void wait_for_device(int device) {
  const auto streams = [] {
    LOCK();
    return machine.streams;
  }();
  for (const auto& [_, stream] : streams) {
    if (stream->device == device) stream->wait();
  }
}

void map(void** start, size_t bytes, Origin origin, int file, unsigned flags) {
  *start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  LOCK();
  char* first = static_cast<char*>(*start);
  machine.memory[first] = {first, bytes, origin, current, file, flags, ++machine.allocations};
}

hipError_t allocate(void** start, size_t bytes, Origin origin, unsigned flags) {
  REQUIRE(bytes < size_t{1} << 33, hipErrorOutOfMemory);
  const int file = memfd_create("hip", MFD_CLOEXEC);
  REQUIRE(ftruncate(file, bytes) == 0, hipErrorOutOfMemory);
  map(start, bytes, origin, file, flags);
  // New memory is not zeroed.
  memset(*start, 0xcd, std::min(bytes, size_t{1} << 20));
  return hipSuccess;
}

hipError_t release(void* start, Origin origin) {
  wait_for_device(current);
  LOCK();
  const Allocation* held = machine.holding(start);
  REQUIRE(held && held->start == start && held->origin == origin, hipErrorInvalidValue);
  munmap(start, held->bytes);
  close(held->file);
  machine.memory.erase(static_cast<char*>(start));
  return hipSuccess;
}

bool spans(const void* address, size_t bytes) {
  LOCK();
  const Allocation* held = machine.holding(address);
  return held && static_cast<const char*>(address) + bytes <= held->start + held->bytes;
}

// Whether a kernel on the current device and a peer could both work on `address` while they run.
bool is_shareable(uint64_t address) {
  LOCK();
  const Allocation* held = machine.holding(reinterpret_cast<void*>(address));
  if (!held) return false;
  if (held->origin == Origin::Pinned) return held->flags & hipHostMallocCoherent;
  return held->flags != hipDeviceMallocDefault &&
         (held->device == current || machine.peers.count({current, held->device}));
}

hipError_t copy(void* to, const void* from, size_t bytes, bool to_device, hipStream_t stream) {
  const auto queue = resolve(stream);
  REQUIRE(queue && spans(to_device ? to : from, bytes), hipErrorInvalidValue);
  queue->enqueue([=] { memcpy(to, from, bytes); });
  queue->wait();
  return hipSuccess;
}

}  // namespace

hipError_t hipInit(unsigned flags) {
  ENTER();
  REQUIRE(flags == 0, hipErrorInvalidValue);
  REQUIRE(is_card(0), hipErrorNoDevice);
  return hipSuccess;
}
hipError_t hipRuntimeGetVersion(int* version) {
  ENTER();
  *version = has_quirk("release-8") ? 80000000 : HIP_VERSION;
  return hipSuccess;
}
const char* hipGetErrorString(hipError_t code) {
  return code == hipErrorOutOfMemory ? "out of memory" : "the double refuses";
}
hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipGetDeviceCount(int* count) {
  ENTER();
  *count = cards().size();
  return hipSuccess;
}
hipError_t hipGetDevice(int* device) {
  ENTER();
  *device = current;
  return hipSuccess;
}
hipError_t hipSetDevice(int device) {
  ENTER();
  REQUIRE(is_card(device), hipErrorInvalidDevice);
  current = device;
  return hipSuccess;
}
hipError_t hipGetDeviceProperties(hipDeviceProp_t* about, int device) {
  ENTER();
  REQUIRE(is_card(device), hipErrorInvalidDevice);
  *about = {};
  strcpy(about->name, "Double");
  strcpy(about->gcnArchName, cards()[device].c_str());
  about->integrated = cards()[device] == "gfx1036";
  // The CPU runs blocks in order, and so needs all ranks to launch as many.
  about->multiProcessorCount = cards()[device].rfind("gfx9", 0) == 0 ? 64 : 32;
  about->pciBusID = 3 + device;
  return hipSuccess;
}
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t which, int device) {
  ENTER();
  REQUIRE(is_card(device), hipErrorInvalidDevice);
  const bool asks_clock = which == hipDeviceAttributeWallClockRate;
  REQUIRE(asks_clock || which == hipDeviceAttributeFineGrainSupport, hipErrorInvalidValue);
  *value = asks_clock ? kClockKhz * !has_quirk("no-clock") : !has_quirk("no-fine-grain");
  return hipSuccess;
}
hipError_t hipDeviceSynchronize() {
  ENTER();
  wait_for_device(current);
  return hipSuccess;
}
hipError_t hipDeviceCanAccessPeer(int* possible, int device, int peer) {
  ENTER();
  REQUIRE(is_card(device) && is_card(peer), hipErrorInvalidDevice);
  *possible = device != peer && !has_quirk("no-peers");
  return hipSuccess;
}
hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  ENTER();
  LOCK();
  REQUIRE(flags == 0 && is_card(peer) && peer != current, hipErrorInvalidDevice);
  REQUIRE(machine.peers.emplace(current, peer).second, hipErrorPeerAccessAlreadyEnabled);
  return hipSuccess;
}
hipError_t hipExtGetLinkTypeAndHopCount(int device, int peer, uint32_t* kind, uint32_t* hops) {
  ENTER();
  REQUIRE(device != peer, hipErrorInvalidValue);
  *kind = has_quirk("xgmi") ? HSA_AMD_LINK_INFO_TYPE_XGMI : HSA_AMD_LINK_INFO_TYPE_PCIE;
  *hops = 1;
  return hipSuccess;
}

hipError_t hipMalloc(void** start, size_t bytes) {
  return allocate(start, bytes, Origin::Device, hipDeviceMallocDefault);
}
hipError_t hipExtMallocWithFlags(void** start, size_t bytes, unsigned flags) {
  ENTER();
  REQUIRE(!has_quirk("full"), hipErrorOutOfMemory);
  return allocate(start, bytes, Origin::Device, flags);
}
hipError_t hipHostMalloc(void** start, size_t bytes, unsigned flags) {
  ENTER();
  return allocate(start, bytes, Origin::Pinned, flags);
}
hipError_t hipFree(void* start) { return release(start, Origin::Device); }
hipError_t hipHostFree(void* start) { return release(start, Origin::Pinned); }
hipError_t hipIpcCloseMemHandle(void* start) { return release(start, Origin::Imported); }

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* start) {
  ENTER();
  LOCK();
  const Allocation* held = machine.holding(start);
  REQUIRE(held && held->start == start && held->origin == Origin::Device, hipErrorInvalidValue);
  const Exported exported{getpid(), held->file, held->bytes, held->flags};
  memcpy(handle, &exported, sizeof exported);
  return hipSuccess;
}
hipError_t hipIpcOpenMemHandle(void** start, hipIpcMemHandle_t handle, unsigned flags) {
  ENTER();
  Exported from;
  memcpy(&from, &handle, sizeof from);
  REQUIRE(flags == hipIpcMemLazyEnablePeerAccess, hipErrorInvalidValue);
  REQUIRE(from.process != getpid(), hipErrorInvalidContext);
  if (has_quirk("lost-writes")) return allocate(start, from.bytes, Origin::Imported, from.flags);
  const auto path = "/proc/" + std::to_string(from.process) + "/fd/" + std::to_string(from.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  REQUIRE(file >= 0, hipErrorInvalidDevicePointer);
  map(start, from.bytes, Origin::Imported, file, from.flags);
  return hipSuccess;
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* about, const void* address) {
  ENTER();
  LOCK();
  const Allocation* held = machine.holding(address);
  REQUIRE(held || !has_quirk("refuses-strangers"), hipErrorInvalidValue);
  *about = {};
  if (!held) return hipSuccess;
  about->type = held->origin == Origin::Pinned ? hipMemoryTypeHost : hipMemoryTypeDevice;
  about->device = held->device;
  about->allocationFlags = held->origin == Origin::Imported ? 0 : held->flags;
  return hipSuccess;
}
hipError_t hipPointerGetAttribute(void* value, hipPointer_attribute which, hipDeviceptr_t address) {
  ENTER();
  LOCK();
  const Allocation* held = machine.holding(address);
  REQUIRE(held && which == HIP_POINTER_ATTRIBUTE_BUFFER_ID, hipErrorInvalidValue);
  *static_cast<uint32_t*>(value) = held->id;
  return hipSuccess;
}
hipError_t hipMemGetAddressRange(hipDeviceptr_t* start, size_t* bytes, hipDeviceptr_t address) {
  ENTER();
  LOCK();
  const Allocation* held = machine.holding(address);
  REQUIRE(held, hipErrorNotFound);
  *start = held->start, *bytes = held->bytes;
  return hipSuccess;
}

hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
  ENTER();
  REQUIRE(resolve(stream) && spans(to, bytes), hipErrorInvalidValue);
  resolve(stream)->enqueue([=] { memset(to, value, bytes); });
  return hipSuccess;
}
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream) {
  ENTER();
  return copy(to, from, bytes, kind == hipMemcpyHostToDevice, stream);
}
hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char value, size_t bytes,
                            hipStream_t stream) {
  return hipMemsetAsync(to, value, bytes, stream);
}
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, const void* from, size_t bytes,
                              hipStream_t stream) {
  return copy(to, from, bytes, true, stream);
}
hipError_t hipMemcpyDtoHAsync(void* to, hipDeviceptr_t from, size_t bytes, hipStream_t stream) {
  return copy(to, from, bytes, false, stream);
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  ENTER();
  LOCK();
  REQUIRE(flags == hipStreamNonBlocking, hipErrorInvalidValue);
  *stream = machine.new_stream(current);
  return hipSuccess;
}
hipError_t hipStreamDestroy(hipStream_t stream) {
  const auto last = resolve(stream);
  LOCK();
  REQUIRE(machine.streams.erase(stream), hipErrorInvalidHandle);
  return hipSuccess;
}
hipError_t hipStreamSynchronize(hipStream_t stream) {
  ENTER();
  const auto queue = resolve(stream);
  REQUIRE(queue, hipErrorInvalidHandle);
  REQUIRE(!queue->capture, hipErrorStreamCaptureUnsupported);
  queue->wait();
  return hipSuccess;
}
hipError_t hipStreamGetCaptureInfo(hipStream_t stream, hipStreamCaptureStatus* status,
                                   unsigned long long* id) {
  ENTER();
  const auto queue = resolve(stream);
  REQUIRE(queue, hipErrorInvalidHandle);
  *status = queue->capture ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  *id = reinterpret_cast<uintptr_t>(queue->capture);
  return hipSuccess;
}
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode*) { return hipSuccess; }

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  ENTER();
  LOCK();
  REQUIRE(flags == hipEventDisableTiming, hipErrorInvalidValue);
  machine.events.insert(*event = new ihipEvent_t{current, {}});
  return hipSuccess;
}
hipError_t hipEventDestroy(hipEvent_t event) {
  LOCK();
  REQUIRE(machine.events.erase(event), hipErrorInvalidHandle);
  delete event;
  return hipSuccess;
}
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  ENTER();
  const auto queue = resolve(stream);
  REQUIRE(queue && queue->device == event->device, hipErrorInvalidHandle);
  if (queue->capture) return hipSuccess;
  const auto reached = std::make_shared<std::promise<void>>();
  event->reached = reached->get_future();
  queue->enqueue([=] { reached->set_value(); });
  return hipSuccess;
}
hipError_t hipEventQuery(hipEvent_t event) {
  ENTER();
  const auto& reached = event->reached;
  const bool is_done =
      !reached.valid() || reached.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return is_done ? hipSuccess : hipErrorNotReady;
}
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  ENTER();
  const auto queue = resolve(stream);
  REQUIRE(queue && flags == 0, hipErrorInvalidHandle);
  if (event->reached.valid()) queue->enqueue([reached = event->reached] { reached.wait(); });
  return hipSuccess;
}

hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void* argument) {
  resolve(stream)->enqueue([=] { function(argument); });
  return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode) {
  stream->capture = new ihipGraph;
  return hipSuccess;
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  *graph = std::exchange(stream->capture, nullptr);
  return hipSuccess;
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* runnable, hipGraph_t graph,
                                        unsigned long long) {
  *runnable = reinterpret_cast<hipGraphExec_t>(graph);
  return hipSuccess;
}
hipError_t hipGraphUpload(hipGraphExec_t, hipStream_t) { return hipSuccess; }
hipError_t hipGraphLaunch(hipGraphExec_t runnable, hipStream_t stream) {
  for (const Work& work : reinterpret_cast<hipGraph_t>(runnable)->work) stream->enqueue(work);
  return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  ENTER();
  const auto& header = *static_cast<const Elf64_Ehdr*>(image);
  REQUIRE(!memcmp(image, ELFMAG, SELFMAG) && header.e_machine == EM_AMDGPU, hipErrorInvalidImage);
  const std::string_view bytes(static_cast<const char*>(image), header.e_shoff);
  const std::string card = cards()[current], target = "amdhsa--" + card.substr(0, card.find(':'));
  REQUIRE(bytes.find(target) != bytes.npos, hipErrorNoBinaryForGpu);
  *module = new ihipModule_t{current, bytes};
  return hipSuccess;
}
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  ENTER();
  REQUIRE(module->image.find(name + std::string(".kd")) != module->image.npos, hipErrorNotFound);
  *function = new ihipModuleSymbol_t{module->device, r4d_cpu_find(name)};
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned blocks_y,
                                 unsigned blocks_z, unsigned threads, unsigned threads_y,
                                 unsigned threads_z, unsigned shared_bytes, hipStream_t stream,
                                 void** arguments, void** extra) {
  ENTER();
  const auto queue = resolve(stream);
  REQUIRE(queue && queue->device == current, hipErrorInvalidHandle);
  REQUIRE(function->device == current, hipErrorInvalidDevice);
  REQUIRE(blocks_y * blocks_z * threads_y * threads_z == 1 && !shared_bytes && !extra,
          hipErrorInvalidValue);
  REQUIRE(blocks && threads && threads % 32 == 0 && threads <= r4d::MAX_THREADS,
          hipErrorInvalidConfiguration);
  const auto launch = *static_cast<const r4d::Launch*>(arguments[0]);
  const double seconds_in_1024_ticks = *static_cast<const uint64_t*>(arguments[1]) * 1e-9;
  REQUIRE(std::abs(seconds_in_1024_ticks * kClockKhz * 1000 - 1024) < 1, hipErrorInvalidValue);

  std::vector<uint64_t> shared{launch.status, launch.control, launch.scratch};
  const char* bytes = reinterpret_cast<const char*>(&launch);
  for (uint32_t index = 0; index + 1 < launch.world; ++index) {
    const auto& outbox = reinterpret_cast<const r4d::Outbox*>(bytes + launch.outboxes_at)[index];
    shared.insert(shared.end(), {outbox.lamport_buffer, outbox.header});
    // Only flag kernels, which work in tiles and channels, get the peers' scratch.
    if (!launch.channels || !launch.tile_packs) continue;
    const auto& peer =
        reinterpret_cast<const r4d::PeerScratch*>(bytes + launch.peer_scratch_at)[index];
    shared.push_back(peer.scratch);
    if (peer.registered.input || peer.registered.output) {
      LOCK();
      ++machine.counts["registered"];
      shared.push_back(peer.registered.input ? launch.input : launch.output);
    }
  }
  for (const uint64_t address : shared) REQUIRE(is_shareable(address), hipErrorIllegalAddress);

  const bool errs = has_quirk("wrong-sums") && launch.output;
  queue->enqueue([=] {
    r4d_cpu_run(function->entry, &launch);
    if (errs) *reinterpret_cast<char*>(launch.output) ^= 1;
  });
  return hipSuccess;
}

// Makes `name` fail once, after that many more calls have worked.
extern "C" void double_fail(const char* name, int after, hipError_t code) {
  LOCK();
  machine.failures[name] = {after, code};
}

// How often `name` was called; for "registered", how often a launch gave a peer its arrays'
// addresses.
extern "C" long double_count(const char* name) {
  LOCK();
  return machine.counts[name];
}

// r4d keeps its pinned memory for reuse.
extern "C" long double_pinned() {
  LOCK();
  const auto is_pinned = [](const auto& entry) { return entry.second.origin == Origin::Pinned; };
  return std::count_if(machine.memory.begin(), machine.memory.end(), is_pinned);
}

// Device memory, mappings, streams and events that have yet to be released.
extern "C" long double_held() {
  LOCK();
  return machine.memory.size() - double_pinned() + machine.events.size() + machine.streams.size() -
         machine.default_streams.size();
}
