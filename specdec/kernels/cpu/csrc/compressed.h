// bf16 weights in 12 bits, with no loss. kernels/cpu/packing.py has the layout.
//
// A weight's high byte is its sign and most of its exponent, and a group uses few of those. So a nibble picks it from
// the group's table of 16, and a short list corrects the weights of the rare group that has more. The weights are put
// together again and multiplied as bf16, so the result has the very same bits.
#pragma once

#include <utility>

#include "tile.h"

namespace specdec::SPECDEC_ISA {

constexpr int kExpandedBytes = Bf16::kWords * kLineBytes;  // of a group
constexpr int kExpandedWeights = kGroup * kPanel;
constexpr int kTableSize = 16;
constexpr uint32_t kEndOfEscapes = ~0u;

// Not const, so that a tile whose sums take most of the registers can read it where it lies.
template <uint32_t Word>
inline constinit U32 mask_in_memory = U32{} + Word;

// Every three lines stand for four of bf16: two hold their low bytes, and one the nibbles.
// As a format, it puts the weights together in registers, and knows no escapes.
struct Compressed : Bf16 {
  static constexpr int kNumPlanes = 6, kWords = 12, kSteps = 2 * Bf16::kSteps, kTableBytes = kTableSize;
  static constexpr int kExpandedLines = 8;  // of a round

  // One vector of bytes gives two neighbouring vectors of one line. A tile needs both at once, so it keeps none for later.
  static SPECDEC_INLINE U32 words(const Lines& lines, int expanded_line, unsigned column) {
    const int first = expanded_line / 4 * 3, pair = expanded_line / 2 % 2;
    const int source = (column & -2 * kLanes) + expanded_line % 2 * kLanes;
    const U32 highs = look_up(lines.table, lines.words(first + 2, source) >> 4 * pair & mask_in_memory<0x0f0f0f0f>);
    return zip_bytes(lines.words(first + pair, source), highs, column / kLanes % 2);
  }
  static SPECDEC_INLINE U32 unpack(const Lines& lines, int step, int column) {
    const U32 pairs = words(lines, step * kExpandedLines / kSteps, column);
    return kSteps == kExpandedLines ? pairs : step % 2 ? pairs & mask_in_memory<0xffff0000> : pairs << 16;
  }
};

inline Groups<Compressed> compressed_panel(const Matrix& matrix, int panel) {
  return Groups<Compressed>{matrix.planes, matrix.spacing, matrix.high_bytes.tables}.from(int64_t(panel) * matrix.groups);
}

// Reads a panel from its first leaf on.
//
// The memory stays busy only if expanding and multiplying share the fetching of later groups. Of the six planes,
// expanding fetches two and leaves four to the product. If it fetched them all, it would wait for them.
class Expander {
 public:
  static constexpr int kGroupsAhead = 8, kGroupBytesPerPlane = Groups<Compressed>::kRounds * kLineBytes;
  static constexpr int kBytesLeftPerLine = kPlanes * kGroupBytesPerPlane / Bf16::kWords;  // of expanded weights

  Expander(const Matrix& matrix, int panel)
      : lines_(compressed_panel(matrix, panel).from(matrix.leaves.borders[0])),
        escape_(matrix.high_bytes.escapes + matrix.high_bytes.first_escapes[panel]),
        position_(matrix.leaves.borders[0] * kExpandedWeights) {
    while (*escape_ >> 8 < position_) ++escape_;
  }

  int groups_before_an_escape() const { return ((*escape_ >> 8) - position_) / kExpandedWeights; }

  // The next groups as they lie.
  SPECDEC_INLINE Groups<Compressed> take(int groups) {
    for (int byte = 0; byte < groups * kTableSize; byte += 64) __builtin_prefetch(lines_.from(4 * kGroupsAhead).table + byte);
    position_ += groups * kExpandedWeights;
    return std::exchange(lines_, lines_.from(groups));
  }

  // Writes the next groups as bf16, with kLinesInOrder. Returns where the product should go on fetching.
  SPECDEC_INLINE const uint8_t* expand(int groups, uint8_t* out) {
    const uint32_t start = position_;
    const Groups<Compressed> lines = take(groups);
    const uint8_t* upcoming = lines.from(kGroupsAhead).lines;
    const int64_t apart = lines.spacing.is_one_stream() ? groups * kGroupBytesPerPlane : lines.spacing.plane;
    for (int group = 0; group < groups; ++group) {
      for (int byte = group * kGroupBytesPerPlane; byte < (group + 1) * kGroupBytesPerPlane; byte += 64)
        for (int plane = 0; plane < 2; ++plane) fetch(upcoming + plane * apart + byte);
      expand_group(lines.from(group), out + group * kExpandedBytes);
    }
    for (; *escape_ >> 8 < position_; ++escape_) out[2 * ((*escape_ >> 8) - start) + 1] = uint8_t(*escape_);
    return upcoming + 2 * apart;
  }

 private:
  static SPECDEC_INLINE void expand_group(Groups<Compressed> lines, uint8_t* __restrict out) {
    SPECDEC_UNROLL
    for (int first = 0; first < Bf16::kWords; first += 4) {
      SPECDEC_UNROLL
      for (int column = 0; column < kPanel; column += kLanes) {
        Lines round = lines.round(first / Compressed::kExpandedLines);
        U32 words[4];
        for (int i = 0; i < 4; ++i) words[i] = Compressed::words(round, first % Compressed::kExpandedLines + i, column);
        for (int i = 0; i < 4; ++i) store(out + (first + i) * kLineBytes + 4 * column, words[i]);
      }
    }
  }

  Groups<Compressed> lines_;
  const uint32_t* escape_;  // a weight's position in the expanded panel, then its high byte
  uint32_t position_;
};

// The reverse of Expander, for a whole panel. A table holds the first high bytes that its group meets.
inline void compress_panel(const uint8_t* expanded, const Matrix& matrix, int panel, std::vector<uint32_t>& escapes) {
  constexpr int kPerLine = kLineBytes / 2;
  uint32_t position = 0;
  for (int group = 0; group < matrix.groups; ++group) {
    const Groups<Compressed> lines = compressed_panel(matrix, panel).from(group);
    uint8_t table[kTableSize] = {}, places[256], used = 0;
    std::memset(places, kTableSize, sizeof(places));
    for (int first_line = 0; first_line < Compressed::kWords; first_line += 3) {
      uint8_t lows[2][kLineBytes], nibbles[2][kLineBytes];
      for (int line = 0; line < 4; ++line)
        for (int run = 0; run < kPerLine; run += 8) {
          const int vector = run / (2 * kLanes), source = (vector & -2) + line % 2;  // as in `Compressed::words`
          const int target = 4 * kLanes * source + run % (2 * kLanes) * 2 + vector % 2 * 8;
          for (int i = 0; i < 8; ++i, ++position, expanded += 2) {
            const uint8_t high = expanded[1];
            if (places[high] == kTableSize) [[unlikely]] {
              if (used < kTableSize) table[used] = high, places[high] = used++;
              else escapes.push_back(position << 8 | high);
            }
            lows[line / 2][target + i] = expanded[0];
            nibbles[line / 2][target + i] = places[high];
          }
        }
      for (int i = 0; i < kLineBytes; ++i) nibbles[0][i] = (nibbles[0][i] & 15) | nibbles[1][i] << 4;
      std::memcpy(lines.line(first_line), lows[0], kLineBytes);
      std::memcpy(lines.line(first_line + 1), lows[1], kLineBytes);
      std::memcpy(lines.line(first_line + 2), nibbles[0], kLineBytes);
    }
    std::memcpy(matrix.high_bytes.tables + (int64_t(panel) * matrix.groups + group) * kTableSize, table, kTableSize);
  }
  escapes.push_back(kEndOfEscapes);
}

}  // namespace specdec::SPECDEC_ISA
