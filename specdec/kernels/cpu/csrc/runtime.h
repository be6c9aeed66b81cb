// Threads and scratch memory, shared by the kernels of every instruction set.
//
// How a kernel cuts its work into tasks may follow the number of threads. The order of its sums may not.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace specdec {

// A pointer that wants room for `count` elements.
template <class T>
struct Share {
  T*& pointer;
  size_t count;

  size_t bytes() const { return (count * sizeof(T) + 63) / 64 * 64; }
};
template <class T>
Share(T*&, size_t) -> Share<T>;

// Cache-line aligned memory that only grows. Its contents do not survive `reserve`.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    return static_cast<T*>(reserve_bytes(count * sizeof(T)));
  }

  template <class... T>
  void share_out(Share<T>... shares) {
    std::byte* next = reserve<std::byte>((shares.bytes() + ...));
    ((shares.pointer = reinterpret_cast<T*>(next), next += shares.bytes()), ...);
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  void* reserve_bytes(size_t size);
  std::vector<Line> lines_;
};

// Where several tasks make one result, the last to finish puts it together. That spares a barrier.
class Arrivals {
 public:
  void reserve(size_t results);
  bool is_last(int result, int parts);

 private:
  struct alignas(64) Counter {
    std::atomic<int> arrived{0};
  };
  std::vector<Counter> counters_;
};

class alignas(64) Signal {
 public:
  // Until the next `notify`, unless `ready()`.
  template <class Ready>
  void sleep(Ready ready);
  void notify();

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// The tasks that some number of threads would get, timed one by one on the caller.
struct Recording {
  int num_threads;
  std::vector<int> counts;     // of each `parallel_for`
  std::vector<float> seconds;  // of each task
};

using Core = std::vector<int>;  // its logical processors

// Asks that these pages lie on a NUMA node once they are written. False if the system refuses.
bool prefer_node(uintptr_t begin, uintptr_t end, int node);

// The caller and its helpers, `num_threads` in all. One caller at a time.
//
// Each thread has a lane of tasks. It walks that in order, which keeps its reads sequential, then steals from the ends
// of a few others: a thread that the system has put aside holds up only the task in its hands. A helper starts and
// reports through its lane's one cache line, so no line is fought over by all.
//
// With `cores`, each lane has a helper that is pinned to its own. The caller is never pinned: it stands in for the
// helper of the core that it finds itself on.
class Runtime {
 public:
  explicit Runtime(int num_threads, std::vector<Core> cores = {});
  ~Runtime();

  // Calls `task(index, scratch)` for each index below `count`.
  template <class Task>
  void parallel_for(int count, const Task& task) {
    run(count, &task, [](const void* closure, int index, Scratch& scratch) {
      (*static_cast<const Task*>(closure))(index, scratch);
    });
  }

  // Calls `visit(begin, end, scratch)` for runs that cover `count` items. Fewer than `least` are not worth a thread.
  template <class Visit>
  void for_each_run(int64_t count, int least, const Visit& visit) {
    const int runs = std::clamp<int64_t>(count / least, 1, enough_tasks());
    parallel_for(runs, [&](int run, Scratch& scratch) { visit(count * run / runs, count * (run + 1) / runs, scratch); });
  }

  int num_threads() const { return recording ? recording->num_threads : num_threads_; }
  // So many that the threads finish at about the same time.
  int enough_tasks() const { return num_threads() > 1 ? 4 * num_threads() : 1; }

  // For what one stage of a kernel hands to the next.
  Scratch shared, plan, between;
  Arrivals arrivals;
  std::unique_ptr<Recording> recording;

 private:
  using Call = void (*)(const void*, int, Scratch&);
  struct alignas(128) Lane {         // processors fetch lines in pairs
    std::atomic<uint64_t> range{0};  // the next task in the low half, the end in the high half
    const void* closure;
    Call call;
    std::atomic<uint32_t> done{0};  // by its helper, ever
    std::atomic<bool> is_busy{false}, is_loose{false};
  };

  void run(int count, const void* closure, Call call);
  void record(int count, const void* closure, Call call);
  int find_home();
  void await_helpers();
  void help(int lane);
  static int drain(Lane& lane, bool from_front, Scratch& scratch);

  const int num_threads_;
  const std::vector<Core> cores_;
  Core all_cores_;
  std::vector<int> lane_of_processor_;  // -1 for those of no lane
  std::unique_ptr<Lane[]> lanes_;
  std::vector<std::thread> helpers_;
  std::atomic<int> home_{0};  // the caller's lane
  std::atomic<bool> stopping_{false};
  alignas(128) uint32_t left_to_helpers_ = 0;  // tasks, ever
  Scratch scratch_;
  Signal started_, finished_, moved_;
};

}  // namespace specdec
