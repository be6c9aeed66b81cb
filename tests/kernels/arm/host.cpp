// Preloaded into Python, this replaces the processor's instruction sets with those of the guest that the command
// in ARM_GUEST starts. It also puts all that a kernel may point to on the shared heap. The process must not fork.
#include <spawn.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <mutex>

#include "calls.h"

namespace emulation {
namespace {

constexpr int kMaxSets = 8, kPageBytes = 4096;

int heap_file, guest_socket;

Heap& heap() {
  static Heap* const heap = [] {
    heap_file = memfd_create("heap", 0);
    if (ftruncate(heap_file, kHeapBytes)) abort();
    return Heap::attach(heap_file);
  }();
  return *heap;
}

// Neither QEMU nor any other child is to load this.
__attribute__((constructor)) void stop_preloading() { unsetenv("LD_PRELOAD"); }

void receive(void* message, size_t size) {
  ssize_t received;
  do received = read(guest_socket, message, size);
  while (received < 0 && errno == EINTR);
  if (received > 0) return;
  fputs("the Arm guest has died\n", stderr);
  abort();
}

void run_in_guest(const Request& request) {
  static std::mutex busy;
  std::lock_guard lock(busy);
  send(guest_socket, &request, sizeof(request), MSG_NOSIGNAL);
  char done;
  receive(&done, 1);
}

template <int Set>
struct Remote {
  template <int Index>
  struct Slot {
    template <class Result, class... Arguments>
    operator Kernel<Result, Arguments...>() const {
      return [](Arguments... arguments) {
        const std::unique_ptr<Call<Result, Arguments...>> call(new Call<Result, Arguments...>{{arguments...}});
        run_in_guest({Set, Index, call.get()});
        return Result(call->result);
      };
    }
  };
};

template <int Set = 0>
void receive_sets(std::vector<const InstructionSet*>& sets) {
  static Name name;
  receive(&name, sizeof(name));
  if (!name[0]) return;
  sets.push_back(new InstructionSet(fill_slots<Remote<Set>::template Slot>(name.data())));
  if constexpr (Set < kMaxSets) receive_sets<Set + 1>(sets);
}

std::vector<const InstructionSet*> start_guest() {
  int ends[2];
  socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  const std::string command = "exec $ARM_GUEST " + std::to_string(heap_file);
  const char* arguments[] = {"sh", "-c", command.c_str(), nullptr};
  posix_spawnp(nullptr, "sh", &actions, nullptr, const_cast<char**>(arguments), environ);
  close(ends[1]);
  guest_socket = ends[0];
  std::vector<const InstructionSet*> sets;
  receive_sets(sets);
  return sets;
}

}  // namespace
}  // namespace emulation

using namespace emulation;

std::vector<const InstructionSet*> specdec::supported_sets() {
  static const auto sets = start_guest();
  return sets;
}

extern "C" {

void* malloc(size_t size) { return heap().allocate(size); }
void* calloc(size_t count, size_t size) { return memset(heap().allocate(count * size), 0, count * size); }
void* aligned_alloc(size_t alignment, size_t size) { return heap().allocate(size, std::max<size_t>(alignment, 16)); }
void* memalign(size_t alignment, size_t size) { return aligned_alloc(alignment, size); }
int posix_memalign(void** memory, size_t alignment, size_t size) { return *memory = aligned_alloc(alignment, size), 0; }
void free(void* memory) { heap().release(memory); }
size_t malloc_usable_size(void* memory) { return memory ? header_of(memory).size : 0; }

void* realloc(void* memory, size_t size) {
  void* moved = malloc(size);
  if (memory) memcpy(moved, memory, std::min(size, malloc_usable_size(memory)));
  free(memory);
  return moved;
}

// Packed weights lie in private mappings, and so do a checkpoint's.
void* mmap(void* address, size_t size, int protection, int flags, int file, off_t offset) {
  if (address || !(flags & MAP_PRIVATE) || protection == PROT_NONE || protection & PROT_EXEC)
    return reinterpret_cast<void*>(syscall(SYS_mmap, address, size, protection, flags, file, offset));
  const size_t whole_pages = (size + kPageBytes - 1) & -kPageBytes;
  char* memory = static_cast<char*>(heap().allocate(whole_pages, kPageBytes));
  madvise(memory, whole_pages, MADV_REMOVE);  // which leaves zeros
  if (!(flags & MAP_ANONYMOUS))
    for (ssize_t done = 0, count; (count = pread(file, memory + done, size - done, offset + done)) > 0;) done += count;
  return memory;
}

void* mmap64(void*, size_t, int, int, int, off_t) __attribute__((alias("mmap")));

int munmap(void* memory, size_t size) {
  if (!is_in_heap(memory)) return syscall(SYS_munmap, memory, size);
  if (header_of(memory).size - size < kPageBytes) free(memory);  // a part stays where it is
  return 0;
}

}  // extern "C"
