// One heap that the host and the emulated guest both map at one address, so that a pointer means the same to both.
#pragma once

#include <sched.h>
#include <sys/mman.h>

#include <atomic>
#include <bit>
#include <cstdint>
#include <cstdlib>

namespace emulation {

constexpr uintptr_t kHeapStart = 1ull << 44, kHeapBytes = 16ull << 30;  // far from where Linux or QEMU put anything

// Lies just before the memory that was handed out.
struct Header {
  uintptr_t block;
  size_t size;
  int order;  // the block has 2 ** order bytes
};

inline Header& header_of(void* memory) { return static_cast<Header*>(memory)[-1]; }
inline bool is_in_heap(void* memory) { return uintptr_t(memory) - kHeapStart < kHeapBytes; }

// Lies at its own start, where a new file's zeros make it empty.
class Heap {
 public:
  static Heap* attach(int file) {
    void* start = reinterpret_cast<void*>(kHeapStart);
    if (mmap(start, kHeapBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != start) abort();
    return static_cast<Heap*>(start);
  }

  void* allocate(size_t size, size_t alignment = 16) {
    const int order = std::bit_width(size + alignment + sizeof(Header));
    const uintptr_t block = take(order);
    void* memory = reinterpret_cast<void*>((block + sizeof(Header) + alignment - 1) & -alignment);
    header_of(memory) = {block, size, order};
    return memory;
  }

  void release(void* memory) {
    if (!is_in_heap(memory)) return;
    const Header header = header_of(memory);
    while (busy_.test_and_set()) sched_yield();
    *reinterpret_cast<uintptr_t*>(header.block) = free_[header.order];
    free_[header.order] = header.block;
    busy_.clear();
  }

 private:
  uintptr_t take(int order) {
    while (busy_.test_and_set()) sched_yield();
    uintptr_t block = free_[order];
    if (block) {
      free_[order] = *reinterpret_cast<uintptr_t*>(block);
    } else {
      block = uintptr_t(this + 1) + used_;
      used_ += size_t(1) << order;
      if (sizeof(Heap) + used_ > kHeapBytes) abort();
    }
    busy_.clear();
    return block;
  }

  std::atomic_flag busy_;
  size_t used_;
  uintptr_t free_[64];  // a list of blocks for each order
};

}  // namespace emulation
