// A kernel's call, as it goes from the host to the guest. All of it is deduced from `InstructionSet`,
// whose operators x86-64 and Arm lay out alike.
#pragma once

#include <tuple>
#include <utility>

#include "dispatch.h"
#include "heap.h"

namespace emulation {

using specdec::InstructionSet, specdec::Runtime;

constexpr int kNumKernels = sizeof(InstructionSet) / sizeof(void*) - 1;  // which follow the name

// The guest first sends one of these for each set that it can run, and an empty one.
using Name = std::array<char, 32>;

// It answers each of these with a byte.
struct Request {
  int set, kernel;
  void* call;
};

// Threads are not sent: the guest has as many of its own.
struct GuestsOwn {
  GuestsOwn(const Runtime& runtime) : num_threads(runtime.num_threads()) {}
  operator Runtime&() const;

  int num_threads;
};

template <class Argument>
using Sent = std::conditional_t<std::is_convertible_v<Argument, GuestsOwn>, GuestsOwn, std::decay_t<Argument>>;

template <class Result, class... Arguments>
struct Call {
  std::tuple<Sent<Arguments>...> arguments;
  std::conditional_t<std::is_void_v<Result>, char, Result> result{};
};

template <class Result, class... Arguments>
using Kernel = Result (*)(Arguments...);

// Fills a set from `Slot<0>`, `Slot<1>` and so on, each of which converts to whatever type its kernel has.
template <template <int> class Slot>
InstructionSet fill_slots(const char* name) {
  return [&]<int... Index>(std::integer_sequence<int, Index...>) {
    return InstructionSet{name, Slot<Index>{}...};
  }(std::make_integer_sequence<int, kNumKernels>{});
}

}  // namespace emulation
