// The streams, events and graphs of the doubles' machine.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

using Work = std::function<void()>;

struct Graph {
  std::vector<Work> work;
};

// Work runs in order on a thread of the stream's own, so a launch returns at once.
class Stream {
 public:
  explicit Stream(int device) : device(device), worker_([this] { serve(); }) {}
  ~Stream() {
    capture = nullptr;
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
  const uint64_t id = ++streams_so_far_;
  Graph* capture = nullptr;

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

  static inline std::atomic<uint64_t> streams_so_far_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Work> queue_;
  size_t done_ = 0;
  std::thread worker_;
};

// Each recording has a flag of its own, so that a wait is for the recording that preceded it.
class Event {
 public:
  explicit Event(int device) : device(device) {}

  void record(Stream& stream) {
    if (stream.capture) return;
    const auto reached = std::make_shared<std::promise<void>>();
    reached_ = reached->get_future();
    stream.enqueue([=] { reached->set_value(); });
  }
  bool is_done() const {
    return !reached_.valid() ||
           reached_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  void make_wait(Stream& stream) const {
    if (reached_.valid()) stream.enqueue([reached = reached_] { reached.wait(); });
  }

  const int device;

 private:
  std::shared_future<void> reached_;
};
