#include "runtime.h"

#include <chrono>

namespace specdec {
namespace {

constexpr auto kSpinTime = std::chrono::microseconds(250);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Takes the first or the last task of a range; -1 if it is empty.
int take(std::atomic<uint64_t>& range, bool first) {
  uint64_t seen = range.load();
  while (true) {
    const uint32_t next = seen, end = seen >> 32;
    if (next >= end) return -1;
    if (range.compare_exchange_weak(seen, first ? seen + 1 : seen - (1ull << 32))) return first ? next : end - 1;
  }
}

}  // namespace

void* Scratch::reserve_bytes(size_t size) {
  const size_t count = size / sizeof(Line) + 1;
  if (count > lines_.size()) lines_ = std::vector<Line>(count + count / 4);
  return lines_.data();
}

template <class Ready>
void Signal::wait(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      if (ready()) return;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, ready);
  --sleepers_;
}

void Signal::notify() {
  if (sleepers_ == 0) return;
  { std::lock_guard until_asleep(mutex_); }
  wake_.notify_all();
}

Runtime::Runtime(int num_threads) : num_threads_(num_threads), lanes_(new Lane[num_threads]) {
  for (int thread = 1; thread < num_threads; ++thread) helpers_.emplace_back([this, thread] { help(thread); });
}

Runtime::~Runtime() {
  stopping_ = true;
  ++generation_;
  started_.notify();
  for (std::thread& helper : helpers_) helper.join();
}

void Runtime::run(int count, const void* closure, Call call) {
  if (count == 1) return call(closure, 0, lanes_[0].scratch);
  closure_ = closure;
  call_ = call;
  unfinished_ = count;
  for (uint64_t thread = 0; thread < uint64_t(num_threads_); ++thread)
    lanes_[thread].range = (count * (thread + 1) / num_threads_) << 32 | count * thread / num_threads_;
  ++generation_;
  started_.notify();
  drain(0);
  finished_.wait([this] { return unfinished_ == 0; });
}

// `run` cannot return while a taken task is uncounted, so `call_` is always that task's.
void Runtime::drain(int thread) {
  int done = 0;
  for (int offset = 0; offset < num_threads_; ++offset) {
    std::atomic<uint64_t>& range = lanes_[(thread + offset) % num_threads_].range;
    for (int index; (index = take(range, offset == 0)) >= 0; ++done) call_(closure_, index, lanes_[thread].scratch);
  }
  if (done > 0 && (unfinished_ -= done) == 0) finished_.notify();
}

void Runtime::help(int thread) {
  uint32_t seen = 0;
  while (true) {
    started_.wait([&] { return generation_ != seen; });
    seen = generation_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace specdec
