// The machine behind the double of the HIP runtime: its cards, memory, streams and faults.
#pragma once

#include <hip/hip_runtime_api.h>

#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

using Work = std::function<void()>;

struct ihipGraph {
  std::vector<Work> work;
};

// Each recording has a flag of its own, so that a wait is for the recording that preceded it.
struct ihipEvent_t {
  int device;
  std::shared_future<void> reached;
};

// Work runs in order on a thread of the stream's own, so a launch returns at once.
struct ihipStream_t {
  explicit ihipStream_t(int device) : device(device), worker_([this] { serve(); }) {}
  ~ihipStream_t() {
    enqueue(nullptr);
    worker_.join();
  }

  void enqueue(Work work) {
    if (capture) return capture->work.push_back(work);
    const std::lock_guard lock(mutex_);
    queue_.push_back(work);
    changed_.notify_all();
  }
  void wait() {
    std::unique_lock lock(mutex_);
    const size_t due = done_ + queue_.size();
    changed_.wait(lock, [&] { return done_ >= due; });
  }

  const int device;
  ihipGraph* capture = nullptr;

 private:
  void serve() {
    for (std::unique_lock lock(mutex_);; queue_.pop_front(), ++done_, changed_.notify_all()) {
      changed_.wait(lock, [&] { return !queue_.empty(); });
      const Work work = queue_.front();
      if (!work) break;
      lock.unlock();
      work();
      lock.lock();
    }
    ++done_;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Work> queue_;
  size_t done_ = 0;
  std::thread worker_;
};

enum class Origin { Device, Pinned, Imported };

struct Allocation {
  char* start;
  size_t bytes;
  Origin origin;
  int device, file;
  unsigned flags;
  uint32_t id;
};

struct Failure {
  int after;
  hipError_t code;
};

inline std::vector<std::string> words_in(const char* variable, const char* otherwise) {
  std::istringstream text(getenv(variable) ? getenv(variable) : otherwise);
  std::vector<std::string> words;
  for (std::string word; text >> word;) words.push_back(word);
  return words;
}

inline std::vector<std::string> cards() { return words_in("DOUBLE_CARDS", "gfx1201 gfx1201"); }

inline bool has_quirk(const std::string& quirk) {
  const auto quirks = words_in("DOUBLE_QUIRKS", "");
  return std::set(quirks.begin(), quirks.end()).count(quirk);
}

struct Machine {
  std::recursive_mutex mutex;
  std::map<const char*, Allocation> memory;
  std::map<hipStream_t, std::shared_ptr<ihipStream_t>> streams;
  std::map<int, hipStream_t> default_streams;
  std::set<hipEvent_t> events;
  uint32_t allocations = 0;
  std::set<std::pair<int, int>> peers;
  std::map<std::string, Failure> failures;
  std::map<std::string, long> counts;

  const Allocation* holding(const void* address) {
    const char* byte = static_cast<const char*>(address);
    auto next = memory.upper_bound(byte);
    if (next == memory.begin()) return nullptr;
    const Allocation& before = (--next)->second;
    return byte < before.start + before.bytes ? &before : nullptr;
  }

  hipStream_t new_stream(int device) {
    const auto stream = std::make_shared<ihipStream_t>(device);
    return streams.emplace(stream.get(), stream).first->first;
  }
};

// Never destroyed, since its streams may be running when the process ends.
inline Machine& machine = *new Machine;
