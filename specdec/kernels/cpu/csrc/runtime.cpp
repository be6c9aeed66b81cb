#include "runtime.h"

#include <chrono>

#if defined(__linux__)
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace specdec {
namespace {

using Clock = std::chrono::steady_clock;

// A wait spins across the gap between two kernels. Then it sleeps, and leaves the core to other processes.
constexpr auto kSpinTime = std::chrono::microseconds(250);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Ready>
bool spin_until(Ready ready) {
  if (ready()) return true;
  const auto deadline = Clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      relax();
      if (ready()) return true;
    }
  } while (Clock::now() < deadline);
  return false;
}

bool is_empty(uint64_t range) { return uint32_t(range) >= range >> 32; }

// Takes the first or the last task of a range; -1 if it is empty.
int take(std::atomic<uint64_t>& range, bool first) {
  for (uint64_t seen = range.load(); !is_empty(seen);)
    if (range.compare_exchange_weak(seen, first ? seen + 1 : seen - (1ull << 32))) return first ? uint32_t(seen) : (seen >> 32) - 1;
  return -1;
}

#if defined(__linux__)
int current_processor() { return sched_getcpu(); }

// A refusal costs only speed.
void confine(pthread_t thread, const Core& processors) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int processor : processors) CPU_SET(processor, &set);
  pthread_setaffinity_np(thread, sizeof(set), &set);
}
#else
int current_processor() { return -1; }
void confine(pthread_t, const Core&) {}
#endif

}  // namespace

bool prefer_node([[maybe_unused]] uintptr_t begin, [[maybe_unused]] uintptr_t end, [[maybe_unused]] int node) {
#if defined(__linux__)
  constexpr long kPreferred = 1, kBits = 8 * sizeof(long);  // a node that is full then gives way to the others
  const uintptr_t page = sysconf(_SC_PAGESIZE), first = begin / page * page;
  std::vector<unsigned long> nodes(node / kBits + 1);
  nodes.back() = 1ul << node % kBits;
  return syscall(SYS_mbind, first, end - first, kPreferred, nodes.data(), nodes.size() * kBits + 1, 0l) == 0;
#else
  return false;
#endif
}

void* Scratch::reserve_bytes(size_t size) {
  const size_t count = size / sizeof(Line) + 1;
  if (count > lines_.size()) lines_ = std::vector<Line>(count + count / 4);
  return lines_.data();
}

void Arrivals::reserve(size_t results) {
  if (results > counters_.size()) counters_ = std::vector<Counter>(results);
}

bool Arrivals::is_last(int result, int parts) {
  std::atomic<int>& arrived = counters_[result].arrived;
  if (++arrived < parts) return false;
  arrived.store(0, std::memory_order_relaxed);
  return true;
}

template <class Ready>
void Signal::sleep(Ready ready) {
  std::unique_lock lock(mutex_);
  ++sleepers_;
  if (!ready()) wake_.wait(lock);
  --sleepers_;
}

void Signal::notify() {
  std::atomic_thread_fence(std::memory_order_seq_cst);  // either the sleeper sees the news, or this sees the sleeper
  if (sleepers_ == 0) return;
  { std::lock_guard until_asleep(mutex_); }
  wake_.notify_all();
}

Runtime::Runtime(int num_threads, std::vector<Core> cores)
    : num_threads_(num_threads), cores_(std::move(cores)), lanes_(new Lane[num_threads]) {
  for (size_t lane = 0; lane < cores_.size(); ++lane)
    for (size_t processor : cores_[lane]) {
      lane_of_processor_.resize(std::max(lane_of_processor_.size(), processor + 1), -1);
      lane_of_processor_[processor] = lane;
      all_cores_.push_back(processor);
    }
  for (int lane = cores_.empty(); lane < num_threads; ++lane) {
    helpers_.emplace_back([this, lane] { help(lane); });
    if (!cores_.empty()) confine(helpers_.back().native_handle(), cores_[lane]);
  }
}

Runtime::~Runtime() {
  stopping_ = true;
  started_.notify();
  moved_.notify();
  for (std::thread& helper : helpers_) helper.join();
}

void Runtime::run(int count, const void* closure, Call call) {
  if (recording) return record(count, closure, call);
  if (count == 1) return call(closure, 0, scratch_);
  const int home = find_home();
  for (uint64_t index = 0; index < uint64_t(num_threads_); ++index) {
    const uint64_t begin = count * index / num_threads_, end = count * (index + 1) / num_threads_;
    if (begin == end) continue;
    Lane& lane = lanes_[index];
    lane.closure = closure, lane.call = call;
    lane.range.store(end << 32 | begin, std::memory_order_release);
  }
  started_.notify();
  // The caller alone visits every lane, so no task waits for a helper to wake.
  for (int offset = 0; offset < num_threads_; ++offset) count -= drain(lanes_[(home + offset) % num_threads_], offset == 0, scratch_);
  left_to_helpers_ += count;
  await_helpers();
}

void Runtime::record(int count, const void* closure, Call call) {
  recording->counts.push_back(count);
  auto before = Clock::now();
  for (int index = 0; index < count; ++index) {
    call(closure, index, scratch_);
    const auto after = Clock::now();
    recording->seconds.push_back(std::chrono::duration<float>(after - before).count());
    before = after;
  }
}

int Runtime::find_home() {
  const size_t processor = cores_.empty() ? -1 : current_processor();
  if (processor < lane_of_processor_.size() && lane_of_processor_[processor] >= 0 && lane_of_processor_[processor] != home_) {
    home_ = lane_of_processor_[processor];
    moved_.notify();
  }
  return home_;
}

void Runtime::await_helpers() {
  const auto are_done = [this] {
    uint32_t done = 0;
    for (int lane = 0; lane < num_threads_; ++lane) done += lanes_[lane].done;
    return done == left_to_helpers_;
  };
  if (spin_until(are_done)) return;
  // Another process may have taken a late helper's core. Let it move to one that falls idle, until its task is done.
  for (size_t lane = 0; lane < cores_.size(); ++lane)
    if (lanes_[lane].is_busy) {
      confine(helpers_[lane].native_handle(), all_cores_);
      lanes_[lane].is_loose = true;
    }
  while (!are_done()) finished_.sleep(are_done);
}

// `run` cannot return while a taken task is uncounted, so the lane's call is always that task's.
int Runtime::drain(Lane& lane, bool from_front, Scratch& scratch) {
  int done = 0;
  for (int index; (index = take(lane.range, from_front)) >= 0; ++done) lane.call(lane.closure, index, scratch);
  return done;
}

void Runtime::help(int index) {
  Lane& lane = lanes_[index];
  Scratch scratch;
  const auto is_wanted = [&] { return home_ != index || stopping_; };
  const auto has_news = [&] { return !is_empty(lane.range) || home_ == index || stopping_; };
  for (uint32_t done = 0; !stopping_;) {
    if (!spin_until(has_news)) {
      started_.sleep(has_news);  // and then spins again, even if its tasks were stolen meanwhile
    } else if (!is_wanted()) {
      moved_.sleep(is_wanted);
    } else {
      lane.is_busy.store(true, std::memory_order_relaxed);
      done += drain(lane, true, scratch);
      for (int offset = 1; offset < num_threads_; offset *= 2) done += drain(lanes_[(index + offset) % num_threads_], false, scratch);
      lane.is_busy.store(false, std::memory_order_relaxed);
      const bool was_loose = lane.is_loose && lane.is_loose.exchange(false);
      lane.done.store(done, std::memory_order_release);
      finished_.notify();
      if (was_loose) confine(pthread_self(), cores_[index]);
    }
  }
}

}  // namespace specdec
