// The kernels' arguments. kernels/interface.py says what each kernel computes.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime.h"

namespace specdec {

constexpr int kPanel = 32;  // outputs stored side by side
constexpr int kGroup = 32;  // input channels that share a scale
constexpr int kPlanes = 4;  // that a group of floats or of nibbles is dealt out to
constexpr int kMaxLeaves = 8;

constexpr float kFp8Unit = 256;

// A codebook's values as int16, split for byte shuffles. A 16-bit lane's
// upper byte looks up entry 0, so `low[0]` has been taken off every `high`.
struct Codebook {
  uint8_t low[16], high[16];
};

// These two follow kernels/formats.py.
enum class Layout { kFp32, kBf16, kFp16, kFp8, kBytes, kNibbles };
enum class FactorType { kInt8, kFp16, kBf16, kFp32 };

struct Factor {
  uint8_t* values;  // [panel][count][kPanel], or null
  FactorType type;
  int count;
  int span_bits;  // a value serves 2 ** span_bits channels
};
using Factors = std::array<Factor, 2>;  // to be multiplied

// The activations' bits, and the part of a weight's value that goes into them: it is (code + center) * unit.
struct Encoding {
  int bits;
  float center, unit;
};

// kernels/cpu/packing.py has the layout.
// The bytes between a matrix's lines. See packing.py.
struct Spacing {
  int64_t plane, round;
  int64_t fifth_plane = kPlanes * plane;  // from the first

  int64_t to_plane(int index) const { return index < kPlanes ? index * plane : fifth_plane + (index - kPlanes) * plane; }
  bool is_one_stream() const { return plane < round; }
};

// What compressed bf16 has besides its planes.
struct HighBytes {
  uint8_t* tables;  // [panel][group][16], or null if the matrix is not compressed
  const uint32_t* escapes;
  const int32_t* first_escapes;  // of each panel
};

// See kernels/leaves.py.
struct Leaves {
  int count;
  std::array<int, kMaxLeaves + 1> borders;
};

struct Matrix {
  uint8_t* planes;
  Spacing spacing;
  Layout layout;
  int bits;
  Encoding encoding;
  Factors scale, offset;
  int outputs, inputs;
  int groups;            // as they are stored
  const int32_t* order;  // if not null, the input that each stored channel takes, or -1 for none
  bool rotated;
  std::optional<Codebook> codebook;
  HighBytes high_bytes;
  Leaves leaves;  // in groups
};

struct Norm {
  const float* gain;  // null for no normalisation
  float eps;
};

struct Activation {
  float slope, cubic, limit, up_offset;
};

struct Linear {
  Matrix matrix;
  const float* x;
  float* out;
  int rows;
  Norm norm;
  const float* bias;
  bool gated;
  Activation activation;
  float scale;
  bool accumulate;
  int64_t out_stride;
  const float* addend = nullptr;  // [rows][outputs]
};

// These follow kernels/low_rank.py.
constexpr int kMaxRank = 256;

struct LowRank {
  const void *down, *up;
  int rank;
  float scale;
};

struct Projection {
  int entry, first_output, step, outputs;
};

struct Adaptation {
  float *full, *reduced;  // `shrink` goes from the first to the second, and `expand` back
  int rows, width;
  const LowRank* const* entries;  // by slot
  bool is_bf16;
  const int32_t* slots;
  const Projection* projections;
  const int32_t* leaves;
  int num_projections, num_leaves;

  float* reduced_of(int64_t row, int leaf, int place) const {
    return reduced + ((row * num_leaves + leaf) * num_projections + place) * kMaxRank;
  }
};

enum class Weighting { kSoftmaxOfChosen, kSoftmaxOfAll, kSigmoid };

struct Experts {
  const float *x, *router_logits;
  float* out;
  int rows, count, top_k;
  Weighting weighting;
  const float* scales;
  Leaves leaves;  // of the experts that the matrices hold
  Matrix gate_up, down;
  const float *gate_up_bias, *down_bias;
  Activation activation;
  Norm norm;
  float scale;
  bool accumulate;
};

struct Rescale {
  const float* x;
  float* out;
  int rows, width;
  Norm norm;
  float scale;
  bool accumulate;
};

struct Gate {
  float* gates;
  const float* values;
  int rows, width;
  int64_t value_stride;
  std::optional<Activation> activation;
};

struct SoftCap {
  float* x;
  int rows, width;
  float cap;
};

struct Embed {
  Matrix matrix;
  const int32_t* token_ids;
  float* out;
  int rows;
};

// Where one output's weights come from. Null past the matrix's last row.
using SourceRow = const uint8_t*;

struct Pack {
  Matrix matrix;
  const SourceRow* rows;  // whole panels of them
  int source_bits;        // 32 for floats, 16 for bfloat16, 8 for codes
  int first_panel, panels;
  std::vector<uint32_t>* escapes;  // for each panel, filled if the matrix is compressed
};

struct Batch {
  const int32_t *positions, *write_slots, *trunk_lengths, *first_keys, *branch_offsets, *row_offsets, *slot_offsets, *slots;

  int branch_length(int row) const { return branch_offsets[row + 1] - branch_offsets[row]; }
  int key_count(int row) const { return trunk_lengths[row] + branch_length(row); }
  // Of the row's key number `at`. `trunk` is its sequence's list.
  int slot_of(const int32_t* trunk, int row, int at) const {
    return at < trunk_lengths[row] ? trunk[at] : slots[branch_offsets[row] + at - trunk_lengths[row]];
  }
  int count_sequences(int rows) const {
    int count = 0;
    while (row_offsets[count] < row_offsets[rows]) ++count;
    return count;
  }
};

struct Attention {
  const float* qkv;
  float* out;
  int rows, heads, kv_heads, head_dim;
  uint8_t* cache;  // [keys, values][kv_heads][num_slots][head_dim, padded to whole groups, and int8's scale]
  int element_bytes;
  int64_t num_slots;
  bool writes_cache;
  const float* rotation;  // [position][cos, sin][rotary_dim / 2]
  int rotary_dim;
  float scale;
  Norm query_norm, key_norm, value_norm;
  const float* sinks;
  Batch batch;
};

struct DeltaRule {
  const float* x;
  float* out;
  int rows, key_heads, key_size, value_heads, value_size, taps;
  const float *convolution, *decay_rates, *decay_biases;
  float* cache;  // [inputs, steps][num_slots][cache_width]
  int64_t num_slots, cache_width;
  float* states;  // [state][value_heads][panels of value_size][key_size][kPanel]
  Batch batch;
  const int32_t *sources, *start_lengths, *targets, *store_lengths;
};

struct Draw {
  float temperature;
  int top_k;
  float top_p, min_p;
  uint64_t noise_key;
};

struct TopTokens {
  const float* logits;
  const Draw* draws;
  int32_t* tokens;  // [row][count], as are the scores
  float* scores;
  int rows, vocab_size, count;
};

struct InstructionSet {
  const char* name;
  void (*pack)(const Pack&, Runtime&);
  void (*linear)(const Linear&, Runtime&);
  void (*shrink)(const Adaptation&, Runtime&);
  void (*expand)(const Adaptation&, Runtime&);
  void (*experts)(const Experts&, Runtime&);
  void (*rescale)(const Rescale&, Runtime&);
  void (*gate)(const Gate&, Runtime&);
  void (*soft_cap)(const SoftCap&, Runtime&);
  void (*delta_rule)(const DeltaRule&, Runtime&);
  void (*embed)(const Embed&, Runtime&);
  void (*attention)(const Attention&, Runtime&);
  void (*top_tokens)(const TopTokens&, Runtime&);
  float (*log_sum_exp)(const float* logits, int vocab_size);
};

}  // namespace specdec
