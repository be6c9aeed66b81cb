// A request's settings, applied to rows of logits in the order of this file. An item is a row.
//
// A row's token depends on the sequence and the row's path, so a draft's row chooses what plain decoding would.
#pragma once

inline void add_biases(Thread thread, const Model* model, float* logits, i64 width) {
  if (model->places[thread.item] < 0) return;
  const Sequence& sequence = Member(model->table, model->places[thread.item]).sequence;
  for (int i = thread.lane; i < sequence.num_biases; i += thread.lanes)
    if (sequence.biased[i] < width) logits[thread.item * width + sequence.biased[i]] += sequence.biases[i];
}

inline void penalise(Thread thread, const Model* model, float* logits, i64 width) {
  if (model->places[thread.item] < 0) return;
  const Member member(model->table, model->places[thread.item]);
  const Sequence& sequence = member.sequence;
  if (!sequence.counts) return;
  const Text text(sequence, member.share.nodes, model->nodes[thread.item]);
  const int depth = text.size - text.length;

  // Each token once: those that the sequence has had, and then the path's new ones at their first place.
  for (int i = thread.lane; i < sequence.num_seen + depth; i += thread.lanes) {
    const int step = i - sequence.num_seen, token = step < 0 ? sequence.seen[i] : text.path[step];
    if (token >= width) continue;
    int in_output = sequence.counts[token] / 2;
    bool is_repeat = step >= 0 && sequence.counts[token];
    for (int other = 0; other < depth; ++other)
      if (text.path[other] == token) ++in_output, is_repeat |= other < step;
    if (is_repeat) continue;
    float& logit = logits[thread.item * width + token];
    logit = logit > 0 ? logit / sequence.repetition_penalty : logit * sequence.repetition_penalty;
    logit -= in_output * sequence.frequency_penalty;
    logit -= least(in_output, 1) * sequence.presence_penalty;
  }
}

// Rules out early stops, what a grammar forbids, and a drafter's tokens that the verifier lacks.
inline void bar_tokens(Thread thread, const Model* model, float* logits, i64 width) {
  logits += thread.item * width;
  const int vocab_size = model->table.vocab_size;
  for (int token = vocab_size + thread.lane; token < width; token += thread.lanes) logits[token] = minus_infinity();
  if (model->places[thread.item] < 0) return;
  const Member member(model->table, model->places[thread.item]);
  const Sequence& sequence = member.sequence;
  const int node = model->nodes[thread.item];
  if (sequence.length + member.share.nodes[node].depth < sequence.min_length)
    for (int i = thread.lane; i < sequence.num_stops; i += thread.lanes)
      if (sequence.stops[i] < width) logits[sequence.stops[i]] = minus_infinity();
  if (const u32* masks = member.grant.masks)
    for (int token = thread.lane; token < vocab_size; token += thread.lanes)
      if (!(masks[node * ((vocab_size + 31) / 32) + token / 32] >> token % 32 & 1)) logits[token] = minus_infinity();
}

// For conditional verification. An item is a node of one sequence, and those past its last stand for the root.
// It writes the node's row of logits, and the token that this row favours.
inline void find_favoured(Thread thread, const Model* model, i64 place, i64* rows, i64* tokens) {
  const Member member(model->table, place);
  const int node = thread.item <= member.share.num_nodes ? thread.item : 0;
  rows[thread.item] = member.share.first_logit_row + node;
  tokens[thread.item] = favoured_token(member.sequence, Text(member.sequence, member.share.nodes, node));
}
