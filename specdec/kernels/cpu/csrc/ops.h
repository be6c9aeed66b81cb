// The kernels' arguments. kernels/interface.py says what each kernel computes.
#pragma once

#include <cstdint>
#include <optional>

#include "runtime.h"

namespace specdec {

constexpr int kPanel = 32;  // outputs stored side by side
constexpr int kGroup = 32;  // input channels that share a scale
constexpr int kPlanes = 4;  // streams that a product reads side by side

constexpr int kCodebookUnit = 2047;

// A codebook's values as int16, in units of 1 / kCodebookUnit, split for byte shuffles. A 16-bit lane's
// upper byte looks up entry 0, so `low[0]` has been taken off every `high`.
struct Codebook {
  uint8_t low[16], high[16];
};

// kernels/cpu/packing.py has the layout.
struct Matrix {
  uint8_t* planes;
  int64_t plane_stride;
  uint16_t* scales;
  int weight_bits, activation_bits;
  int outputs, inputs;
  bool rotated;
  std::optional<Codebook> codebook;
};

struct Norm {
  const float* gain;  // null for no normalisation
  float eps;
};

struct Linear {
  Matrix matrix;
  const float* x;
  float* out;
  int rows;
  Norm norm;
  const float* bias;
  bool gated, accumulate;
};

struct Embed {
  Matrix matrix;
  const int32_t* token_ids;
  float* out;
  int rows;
};

// Where one output's weights come from. Null past the matrix's last row.
struct SourceRow {
  const uint8_t* values;
  const uint16_t* scales;  // if the values are codes
};

struct Pack {
  Matrix matrix;
  const SourceRow* rows;  // whole panels of them
  int source_bits;        // 32 for floats, 16 for bfloat16, 8 for codes
  int first_panel, panels;
};

struct Attention {
  const float* qkv;
  float* out;
  int rows, heads, kv_heads, head_dim;
  uint8_t* cache;  // [keys, values][kv_heads][num_slots][head_dim, padded to whole groups]
  bool bf16_cache;
  int64_t num_slots;
  const float* rotation;  // [position][cos, sin][head_dim / 2]
  Norm query_norm, key_norm;
  const int32_t *positions, *write_slots, *trunk_lengths, *branch_offsets, *row_offsets, *slot_offsets, *slots;
};

struct Draw {
  float temperature, top_p, min_p;
  int top_k;
  uint64_t noise_key;
};

// Where to put a row's best tokens.
struct Ranking {
  int32_t* tokens;
  float* scores;
  int count;
};

struct InstructionSet {
  const char* name;
  void (*pack)(const Pack&, Runtime&);
  void (*linear)(const Linear&, Runtime&);
  void (*embed)(const Embed&, Runtime&);
  void (*attention)(const Attention&, Runtime&);
  void (*top_tokens)(const float* logits, int vocab_size, const Draw&, Ranking, Scratch&);
  float (*log_sum_exp)(const float* logits, int vocab_size);
};

}  // namespace specdec
