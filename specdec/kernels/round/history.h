// Drafts what earlier replies went on to say after the same words. Agents repeat themselves.
//
// After SuffixDecoding (arXiv 2411.04975), with counted n-grams in a table of fixed size in place of suffix trees.
#pragma once

constexpr int kHistorySizes = 6;
constexpr int kMaxRemembered = 4096;  // tokens of one reply
constexpr int kMaxTotal = 64;         // older counts then fade

// The two tokens that followed an n-gram most. A GPU moves the 16 bytes at once, so no row mixes two n-grams.
struct alignas(16) Successors {
  u32 check;
  int tokens[2];
  u8 counts[2], total, unused;
};

inline int history_size(int index) {
  const int sizes[kHistorySizes] = {12, 7, 4, 3, 2, 1};
  return sizes[index];
}

// The key holds the tenant, since a draft that is accepted shows in the timing.
inline u64 history_key(const Sequence& sequence, const Text& text, int index) {
  return text.hash_of_ending(history_size(index), sequence.tenant);
}

inline Successors& history_row(const Table& table, u64 key) { return reinterpret_cast<Successors*>(table.history)[key % kHistoryRows]; }

// An n-gram takes its row over from any other.
inline Successors with_successor(Successors row, u32 check, int token) {
  if (row.check != check || !row.total) return {check, {token, 0}, {1, 0}, 1, 0};
  if (token == row.tokens[0]) {
    ++row.counts[0];
  } else {
    row.counts[1] = token == row.tokens[1] ? row.counts[1] + 1 : 1;
    row.tokens[1] = token;
  }
  if (row.counts[1] >= row.counts[0]) row = {check, {row.tokens[1], row.tokens[0]}, {row.counts[1], row.counts[0]}, row.total, 0};
  const int fading = row.total >= kMaxTotal ? 2 : 1;
  row.total = (row.total + 1) / fading, row.counts[0] /= fading, row.counts[1] /= fading;
  return row;
}

// Learns from a sequence that is being released.
inline void remember(Thread thread, const Table* table, i64 row) {
  const Sequence& sequence = table->sequences[row];
  const int stop = least(sequence.length, sequence.prompt_length + kMaxRemembered);
  for (int position = sequence.prompt_length + thread.lane; position < stop; position += thread.lanes)
    for (int index = 0; index < kHistorySizes; ++index)
      if (history_size(index) <= position) {
        const u64 key = history_key(sequence, Text(sequence, position), index);
        history_row(*table, key) = with_successor(history_row(*table, key), key >> 32, sequence.tokens[position]);
      }
}

inline void recall(const Member& member, const Text& text, Findings& findings) {
  const float chances_after_one[kHistorySizes] = {0.85f, 0.7f, 0.55f, 0.42f, 0.28f, 0.12f};  // sighting
  for (int index = 0; index < kHistorySizes; ++index) {
    if (history_size(index) > text.size) continue;
    const u64 key = history_key(member.sequence, text, index);
    const Successors row = history_row(member.table, key);
    if (row.check != key >> 32 || !row.counts[0]) continue;
    const float doubt = 1 / chances_after_one[index] - 1;  // in sightings of something else
    for (int place = 0; place < 2; ++place)
      if (const int count = row.counts[place])
        findings.add(row.tokens[place], kHistory,
                     estimate(member, count / (row.total + doubt), kRemembered, feature(kHistorySize, index),
                              feature(kHistoryCount, 2 * least(count, 3) + (count == row.total))));
    return;
  }
}
