// bf16 weights in 12 bits, with no loss. kernels/cpu/packing.py has the layout.
//
// A weight's high byte is its sign and most of its exponent, and a panel uses few of those. So a nibble picks it from
// the panel's 16 commonest, and a short list corrects the others. A product expands a few groups into the L1 cache and
// multiplies them as bf16, so its result has the very same bits.
#pragma once

#include <numeric>

#include "tile.h"

namespace specdec::SPECDEC_ISA {

// How the lines of a group lie. Every three stand for four of bf16: two hold their low bytes, and one the nibbles.
struct Compressed {
  static constexpr int kNumPlanes = kPlanes, kWords = 12;
};

constexpr int kExpandedBytes = Bf16::kWords * kLineBytes;  // of a group
constexpr int kTableSize = 16;
constexpr uint32_t kEndOfEscapes = ~0u;

// Reads a panel from its first leaf on.
//
// The memory stays busy only if expanding and multiplying share the fetching of later groups. Of a group's three rounds,
// expanding fetches one and leaves two to the product. If it fetched them all, it would wait for them.
class Expander {
 public:
  static constexpr int kBytesLeftPerLine = 2 * kPlanes * kLineBytes / Bf16::kWords;  // of expanded weights

  Expander(const Matrix& matrix, int panel)
      : lines_(Groups<Compressed>{matrix.planes, matrix.spacing}.from(int64_t(panel) * matrix.groups + matrix.leaves.borders[0])),
        table_(matrix.high_bytes.tables + panel * kTableSize),
        escape_(matrix.high_bytes.escapes + matrix.high_bytes.first_escapes[panel]),
        position_(matrix.leaves.borders[0] * kExpandedBytes / 2) {
    while (*escape_ >> 8 < position_) ++escape_;
  }

  // Writes the next groups as bf16, with kLinesInOrder. Returns where the product should go on fetching.
  SPECDEC_INLINE const uint8_t* expand(int groups, uint8_t* out) {
    const Groups<Compressed> upcoming = lines_.from(kGroupsAhead);
    for (int group = 0; group < groups; ++group) {
      fetch_round(upcoming.round(group).first, upcoming.spacing, kLineBytes);
      expand_group(lines_.from(group), out + group * kExpandedBytes);
    }
    const uint32_t end = position_ + groups * kExpandedBytes / 2;
    for (; *escape_ >> 8 < end; ++escape_) out[2 * ((*escape_ >> 8) - position_) + 1] = uint8_t(*escape_);
    lines_ = lines_.from(groups);
    position_ = end;
    return upcoming.round(groups).first;
  }

 private:
  static constexpr int kGroupsAhead = 8;

  SPECDEC_INLINE void expand_group(const Groups<Compressed> lines, uint8_t* __restrict out) const {
    uint8_t table[kTableSize];
    std::copy_n(table_, kTableSize, table);
    SPECDEC_UNROLL
    for (int first = 0; first < Compressed::kWords; first += 3, out += 4 * kLineBytes) {
      SPECDEC_UNROLL
      for (int byte = 0; byte < kLineBytes; byte += sizeof(U32)) {
        const U32 nibbles = load<U32>(lines.line(first + 2) + byte);
        SPECDEC_UNROLL
        for (int pair = 0; pair < 2; ++pair) {
          const U32 lows = load<U32>(lines.line(first + pair) + byte);
          const U32 highs = look_up(table, nibbles >> 4 * pair & 0x0f0f0f0f);
          store(out + 2 * pair * kLineBytes + byte, zip_bytes(lows, highs, 0));
          store(out + (2 * pair + 1) * kLineBytes + byte, zip_bytes(lows, highs, 1));
        }
      }
    }
  }

  Groups<Compressed> lines_;
  const uint8_t* table_;
  const uint32_t* escape_;  // a weight's position in the expanded panel, then its high byte
  uint32_t position_;
};

// Fills `table` with the commonest high bytes of a sample, and gives every byte's place in it, or kTableSize.
inline std::array<uint8_t, 256> choose_high_bytes(const uint8_t* expanded, int count, uint8_t* table) {
  constexpr int kSampleStride = 7;
  std::array<int, 256> counts{};
  for (int i = 0; i < count; i += kSampleStride) ++counts[expanded[2 * i + 1]];
  std::array<uint8_t, 256> commonest, places;
  std::iota(commonest.begin(), commonest.end(), 0);
  std::partial_sort_copy(commonest.begin(), commonest.end(), table, table + kTableSize,
                         [&](int a, int b) { return counts[a] > counts[b]; });
  places.fill(kTableSize);
  for (int place = 0; place < kTableSize; ++place) places[table[place]] = place;
  return places;
}

// The reverse of Expander, for a whole panel.
inline void compress_panel(const uint8_t* expanded, const Matrix& matrix, int panel, std::vector<uint32_t>& escapes) {
  const int count = matrix.groups * kExpandedBytes / 2;
  const auto places = choose_high_bytes(expanded, count, matrix.high_bytes.tables + panel * kTableSize);
  const auto lines = Groups<Compressed>{matrix.planes, matrix.spacing}.from(int64_t(panel) * matrix.groups);
  constexpr int kPerLine = kLineBytes / 2;
  for (int first = 0; first < count; first += 4 * kPerLine) {
    uint8_t lows[2][kLineBytes], nibbles[2][kLineBytes], all_places = 0;
    for (int line = 0; line < 4; ++line)
      for (int run = 0; run < kPerLine; run += 8) {
        const uint8_t* source = expanded + 2 * (first + line * kPerLine + run);
        const int target = 2 * run + line % 2 * 8;  // where `zip_bytes` takes it from
        for (int i = 0; i < 8; ++i) {
          lows[line / 2][target + i] = source[2 * i];
          nibbles[line / 2][target + i] = places[source[2 * i + 1]];
        }
      }
    for (int i = 0; i < kLineBytes; ++i) {
      all_places |= nibbles[0][i] | nibbles[1][i];
      nibbles[0][i] = (nibbles[0][i] & 15) | nibbles[1][i] << 4;
    }
    const int first_line = first / (4 * kPerLine) * 3;
    std::memcpy(lines.line(first_line), lows[0], kLineBytes);
    std::memcpy(lines.line(first_line + 1), lows[1], kLineBytes);
    std::memcpy(lines.line(first_line + 2), nibbles[0], kLineBytes);
    if (all_places < kTableSize) continue;
    for (uint32_t position = first; position < uint32_t(first + 4 * kPerLine); ++position)
      if (const uint8_t high = expanded[2 * position + 1]; places[high] == kTableSize) escapes.push_back(position << 8 | high);
  }
  escapes.push_back(kEndOfEscapes);
}

}  // namespace specdec::SPECDEC_ISA
