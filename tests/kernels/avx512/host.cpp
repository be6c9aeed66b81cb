// Preloaded into Python, this replaces the processor's instruction sets with the emulated ones.
//
// A processor without a matrix unit faults on each of AMX's instructions, and the handler here carries it out.
#include <signal.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>

#include "dispatch.h"

namespace specdec {
// clang-format off
namespace avx512_no_vnni { extern const InstructionSet kernels; }
namespace avx512 { extern const InstructionSet kernels; }
namespace avx512_bf16 { extern const InstructionSet kernels; }
namespace amx { extern const InstructionSet kernels; }
// clang-format on
}  // namespace specdec

namespace {

struct MatrixUnit {
  struct {
    uint8_t palette, reserved[15];
    uint16_t widths[16];
    uint8_t heights[16];
  } shapes;
  union {
    float floats[16];
    uint16_t halves[32];
  } tiles[8][16];

  void multiply(int sums, int left, int right) {
    const auto widen = [](uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); };
    if (shapes.heights[sums] != shapes.heights[left] || shapes.widths[left] != 4 * shapes.heights[right]) abort();
    for (int row = 0; row < shapes.heights[sums]; ++row)
      for (int column = 0; column < shapes.widths[sums] / 4; ++column) {
        float even_and_odd[2] = {};
        for (int i = 0; i < shapes.widths[left] / 2; ++i)
          even_and_odd[i % 2] += widen(tiles[left][row].halves[i]) * widen(tiles[right][i / 2].halves[2 * column + i % 2]);
        tiles[sums][row].floats[column] += even_and_odd[0] + even_and_odd[1];
      }
  }
};

thread_local MatrixUnit unit;

// A VEX prefix of three bytes, the opcode, ModRM, and then perhaps SIB and a displacement.
void carry_out(int, siginfo_t*, void* context) {
  constexpr int kByNumber[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                               REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  const int mode = code[4] >> 6, tile = code[4] >> 3 & 7, operand = code[4] & 7;
  const bool has_sib = mode != 3 && operand == 4;
  const int base = (has_sib ? code[5] & 7 : operand) + (code[1] & 0x20 ? 0 : 8);
  const int index = has_sib ? (code[5] >> 3 & 7) + (code[1] & 0x40 ? 0 : 8) : 4;
  const int64_t stride = index == 4 ? 0 : registers[kByNumber[index]] << (code[5] >> 6);
  const uint8_t* rest = code + 5 + has_sib;
  int32_t displacement = mode == 1 ? int8_t(*rest++) : 0;
  if (mode == 2) memcpy(&displacement, rest, 4), rest += 4;
  auto* memory = reinterpret_cast<uint8_t*>(registers[kByNumber[base]] + displacement);

  enum { kLoadShapes = 0x490, kStoreShapes = 0x491, kStore = 0x4b2, kLoad = 0x4b3, kMultiply = 0x5c2 };
  switch (code[0] == 0xc4 ? code[3] << 4 | (code[2] & 3) : 0) {
    case kLoadShapes: unit = {}, memcpy(&unit.shapes, memory + stride, sizeof(unit.shapes)); break;
    case kStoreShapes: memcpy(memory + stride, &unit.shapes, sizeof(unit.shapes)); break;
    case kLoad:
      for (int row = 0; row < unit.shapes.heights[tile]; ++row) memcpy(&unit.tiles[tile][row], memory + row * stride, unit.shapes.widths[tile]);
      break;
    case kStore:
      for (int row = 0; row < unit.shapes.heights[tile]; ++row) memcpy(memory + row * stride, &unit.tiles[tile][row], unit.shapes.widths[tile]);
      break;
    case kMultiply: unit.multiply(tile, operand, ~code[2] >> 3 & 15); break;
    default: abort();
  }
  registers[REG_RIP] = reinterpret_cast<greg_t>(rest);
}

}  // namespace

const bool specdec::is_zen5_or_later = true;

std::vector<const specdec::InstructionSet*> specdec::supported_sets() {
  struct sigaction action = {};
  action.sa_sigaction = carry_out, action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
  return {&amx::kernels, &avx512_bf16::kernels, &avx512::kernels, &avx512_no_vnni::kernels};
}
