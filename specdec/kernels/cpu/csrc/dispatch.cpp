#include "dispatch.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif
#if defined(SPECDEC_HAS_AMX)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace specdec {

// clang-format off
namespace portable { extern const InstructionSet kernels; }
namespace avx2 { extern const InstructionSet kernels; }
namespace avx512_no_vnni { extern const InstructionSet kernels; }
namespace avx512 { extern const InstructionSet kernels; }
namespace avx512_bf16 { extern const InstructionSet kernels; }
namespace amx { extern const InstructionSet kernels; }
namespace neon_dotprod { extern const InstructionSet kernels; }
namespace neon_i8mm { extern const InstructionSet kernels; }
namespace neon_bf16 { extern const InstructionSet kernels; }
// clang-format on

#if defined(__aarch64__)
// By macOS's name for it, or by its bit in one of Linux's two words. glibc 2.28 has no names for the later bits.
static bool has_feature([[maybe_unused]] const char* name, [[maybe_unused]] int word, [[maybe_unused]] int bit) {
#if defined(__APPLE__)
  int value = 0;
  size_t size = sizeof(value);
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
#else
  return getauxval(word == 1 ? AT_HWCAP : AT_HWCAP2) >> bit & 1;
#endif
}
#endif

#if defined(SPECDEC_HAS_AMX)
// Linux kills a process that uses the matrix unit without having asked for it.
static bool is_granted_amx() {
  constexpr unsigned kAmxBf16 = 1 << 22;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned features = 0, unused;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return features & kAmxBf16 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<const InstructionSet*> supported_sets() {
  std::vector<const InstructionSet*> sets{&portable::kernels};
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.insert(sets.begin(), &avx2::kernels);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return sets;
  sets.insert(sets.begin(), &avx512_no_vnni::kernels);
  if (!__builtin_cpu_supports("avx512vnni")) return sets;
  sets.insert(sets.begin(), &avx512::kernels);
  if (!__builtin_cpu_supports("avx512bf16")) return sets;
  sets.insert(sets.begin(), &avx512_bf16::kernels);
#elif defined(__aarch64__)
  if (!has_feature("hw.optional.arm.FEAT_DotProd", 1, 20)) return sets;
  sets.insert(sets.begin(), &neon_dotprod::kernels);
  if (!has_feature("hw.optional.arm.FEAT_I8MM", 2, 13)) return sets;
  sets.insert(sets.begin(), &neon_i8mm::kernels);
  if (!has_feature("hw.optional.arm.FEAT_BF16", 2, 14)) return sets;
  sets.insert(sets.begin(), &neon_bf16::kernels);
#endif
#if defined(SPECDEC_HAS_AMX)
  if (is_granted_amx()) sets.insert(sets.begin(), &amx::kernels);
#endif
  return sets;
}

const bool is_zen5_or_later = [] {
#if defined(__x86_64__)
  constexpr unsigned kZen5 = 26;
  unsigned version = 0, unused;
  __get_cpuid(1, &version, &unused, &unused, &unused);
  const unsigned family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
  __builtin_cpu_init();
  return __builtin_cpu_is("amd") && family >= kZen5;
#else
  return false;
#endif
}();

const InstructionSet& find_set(const std::string& name) {
  for (const InstructionSet* set : supported_sets())
    if (set->name == name) return *set;
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}

}  // namespace specdec
