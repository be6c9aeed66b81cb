// A sequence's tokens, and what follows from them: its noise key, its penalties' counts and its index of n-grams.
#pragma once

constexpr int kLongestMatch = 12;  // longer ones are no more reliable

inline int ngram_size(int index) { return 8 >> index; }

// The noise key is a sum of these, so it depends on every token so far and on nothing else.
inline u64 noise_term(int position, int token) { return scramble(u64(position) << 32 | u32(token)); }

// A sequence, and a path of draft tokens after it.
struct Text {
  const int* tokens;
  int length, size;
  int path[kMaxNodes];

  Text(const Sequence& sequence, int length) : tokens(sequence.tokens), length(length), size(length) {}

  template <class Nodes>
  Text(const Sequence& sequence, const Nodes* nodes, int node) : Text(sequence, sequence.length) {
    size += nodes[node].depth;
    for (; node; node = nodes[node].parent) path[nodes[node].depth - 1] = nodes[node].token;
  }

  int operator[](int position) const { return position < length ? tokens[position] : path[position - length]; }

  u64 hash_of_ending(int count, u64 salt = 0) const {
    for (int back = 1; back <= count; ++back) salt = scramble(salt + u32((*this)[size - back]));
    return salt;
  }

  // How many of its last tokens also stand before this position.
  int match_before(int position) const {
    const int limit = least(kLongestMatch, least(size, position));
    int count = 0;
    while (count < limit && (*this)[size - 1 - count] == tokens[position - 1 - count]) ++count;
    return count;
  }
};

inline int* bucket_of(const Sequence& sequence, const Text& text, int index) {
  return sequence.latest + index * sequence.num_buckets + (text.hash_of_ending(ngram_size(index)) & (sequence.num_buckets - 1));
}

inline void take_in(const Table& table, Sequence& sequence, int position) {
  const int token = sequence.tokens[position];
  fetch_add(&sequence.draw.noise_key, noise_term(position, token));
  if (sequence.counts && token < table.vocab_size) {
    int* count = sequence.counts + token;
    const int before = position < sequence.prompt_length ? fetch_or(count, 1) : fetch_add(count, 2);
    if (!before) sequence.seen[fetch_add(&sequence.num_seen, 1)] = token;
  }
  for (int index = 0; sequence.latest && index < kNgramSizes; ++index)
    if (ngram_size(index) <= position)
      sequence.earlier[position * kNgramSizes + index] = exchange(bucket_of(sequence, Text(sequence, position), index), position);
}

inline bool is_stop(const Sequence& sequence, int token) {
  for (int i = 0; i < sequence.num_stops; ++i)
    if (sequence.stops[i] == token) return true;
  return false;
}

inline void append(const Table& table, Sequence& sequence, int token) {
  sequence.tokens[sequence.length] = token;
  take_in(table, sequence, sequence.length++);
  if (sequence.length >= sequence.max_length) sequence.finish = kLength;
  if (is_stop(sequence, token)) sequence.finish = kStop;
}

// Takes in the tokens of a row that the host has just written.
inline void admit(Thread thread, const Table* table, i64 row) {
  Sequence& sequence = table->sequences[row];
  for (int position = thread.lane; position < sequence.length; position += thread.lanes) take_in(*table, sequence, position);
  if (thread.lane == 0) table->trees[row].root_length = table->drafts[row].root_length = 0;
}

// One sequence of the batch, with all that belongs to it.
struct Member {
  const Table& table;
  Grant& grant;
  Share& share;
  Sequence& sequence;
  Tree& tree;
  Draft& draft;

  Member(const Table& table, int place)
      : table(table),
        grant(table.grants[place]),
        share(table.shares[place]),
        sequence(table.sequences[grant.row]),
        tree(table.trees[grant.row]),
        draft(table.drafts[grant.row]) {}

  Cursor& cursor(const Model& model) const { return model.cursors[grant.row]; }

  // The sequence's length as this model sees it.
  int length_for(const Model& model) const { return sequence.length - sequence.prompt_length + cursor(model).prompt_length; }

  int verifier_slot(int position) const { return table.verifier_slots[i64(grant.row) * table.list_size + position]; }
};

// A graph is launched for the whole table, so an operator for each sequence begins with this.
inline bool is_in_batch(const Table& table, Thread thread) { return thread.item < table.grants[0].batch_size; }
