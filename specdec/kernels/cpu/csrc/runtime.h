// Threads and scratch memory, shared by the kernels of every instruction set.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace specdec {

// Cache-line aligned memory that only grows. Its contents do not survive `reserve`.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    return static_cast<T*>(reserve_bytes(count * sizeof(T)));
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  void* reserve_bytes(size_t size);
  std::vector<Line> lines_;
};

// A wait that spins across the gap between two kernels, then sleeps, so that an idle worker
// leaves the cores to the other processes on the machine.
class alignas(64) Signal {
 public:
  template <class Ready>
  void wait(Ready ready);
  void notify();

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// The caller and `num_threads - 1` helpers. One caller at a time.
class Runtime {
 public:
  explicit Runtime(int num_threads);
  ~Runtime();

  // Calls `task(index, scratch)` for each index below `count`. Each thread walks a range of its
  // own, which keeps its reads sequential, then steals from the others' ends: a thread that the
  // system has put aside holds up only the task in its hands.
  template <class Task>
  void parallel_for(int count, const Task& task) {
    run(count, &task, [](const void* closure, int index, Scratch& scratch) {
      (*static_cast<const Task*>(closure))(index, scratch);
    });
  }

  // For what one stage of a kernel hands to the next.
  Scratch shared, plan, between;

 private:
  using Call = void (*)(const void*, int, Scratch&);
  struct alignas(64) Lane {
    std::atomic<uint64_t> range{0};  // the next task in the low half, the end in the high half
    Scratch scratch;
  };

  void run(int count, const void* closure, Call call);
  void drain(int thread);
  void help(int thread);

  const int num_threads_;
  std::unique_ptr<Lane[]> lanes_;
  std::vector<std::thread> helpers_;
  alignas(64) std::atomic<uint32_t> generation_{0};
  std::atomic<bool> stopping_{false};
  const void* closure_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  Signal started_, finished_;
};

}  // namespace specdec
