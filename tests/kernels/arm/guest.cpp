// The Arm program: runs the calls that come in on its standard input. Its argument is the heap's file descriptor.
#include <unistd.h>

#include <cstring>
#include <map>

#include "calls.h"

namespace emulation {

Heap* heap;

GuestsOwn::operator Runtime&() const {
  static std::map<int, Runtime> runtimes;
  return runtimes.try_emplace(num_threads, num_threads).first->second;
}

using AnyKernel = void (*)();
void (*runners[kNumKernels])(AnyKernel, void* call);

// Notes how to run a kernel of its slot's type.
template <int Index>
struct Slot {
  template <class Result, class... Arguments>
  operator Kernel<Result, Arguments...>() const {
    runners[Index] = [](AnyKernel untyped, void* sent) {
      const auto kernel = reinterpret_cast<Kernel<Result, Arguments...>>(untyped);
      auto& call = *static_cast<Call<Result, Arguments...>*>(sent);
      if constexpr (std::is_void_v<Result>) std::apply(kernel, call.arguments);
      else call.result = std::apply(kernel, call.arguments);
    };
    return nullptr;
  }
};

}  // namespace emulation

// A kernel may grow a vector of the host's.
void* operator new(size_t size) { return emulation::heap->allocate(size); }
void operator delete(void* memory) noexcept { emulation::heap->release(memory); }
void operator delete(void* memory, size_t) noexcept { emulation::heap->release(memory); }

int main(int, char** arguments) {
  using namespace emulation;
  heap = Heap::attach(atoi(arguments[1]));
  fill_slots<Slot>("");

  const auto sets = specdec::supported_sets();
  for (size_t index = 0; index <= sets.size(); ++index) {
    Name name{};
    if (index < sets.size()) strcpy(name.data(), sets[index]->name);
    write(STDIN_FILENO, &name, sizeof(name));
  }
  for (Request request; read(STDIN_FILENO, &request, sizeof(request)) > 0; write(STDIN_FILENO, "", 1)) {
    AnyKernel kernels[1 + kNumKernels];
    memcpy(kernels, sets[request.set], sizeof(kernels));
    runners[request.kernel](kernels[1 + request.kernel], request.call);
  }
}
