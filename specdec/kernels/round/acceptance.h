// Offers the drafts to the verifier, and takes its tokens into the table. An item is a sequence of the batch.
#pragma once

// A sequence that the round before has ended runs its last token again, and gains nothing.
inline void offer_drafts(Thread thread, const Model* verifier) {
  if (!is_in_batch(verifier->table, thread)) return;
  const Member member(verifier->table, thread.item);
  const Grant& grant = member.grant;
  const Draft& draft = member.draft;
  offer_tokens(*verifier, member, grant.num_tokens);
  const bool is_current = draft.root_length == member.sequence.length && !member.sequence.finish;
  const int count = is_current ? least(draft.size, least(grant.max_nodes, grant.capacity - member.sequence.length)) : 0;
  for (int i = 0; i < kMaxNodes; ++i) {
    member.share.probabilities[i] = i < count ? draft.probabilities[i] : 0;
    member.share.worth[i] = 0;
    if (i < count) offer_node(member, draft.tokens[i], draft.parents[i], i, i < grant.min_nodes ? 2 : draft.probabilities[i]);
  }
}

// Lists the moves that put these nodes' keys where plain decoding would have them.
inline void keep_keys(const Model& model, const Member& member, int root, const int* path, int depth) {
  int first = 0;
  while (first < depth && path[first] == first + 1) ++first;
  int* move = model.moves + 1 + 4 * fetch_add(model.moves, depth - first);
  for (int step = first; step < depth; ++step)
    for (int pool = 0; pool < 2; ++pool) {
      *move++ = slot_of(model, member, pool, root + path[step]);
      *move++ = slot_of(model, member, pool, root + step + 1);
    }
}

// Scores a tree against the tokens that followed, whether or not it was verified. The drafter keeps the right keys.
inline void settle(const Model* drafter, const Member& member, Report& report) {
  Tree& tree = member.tree;
  const Sequence& sequence = member.sequence;
  report.drafter_length = report.is_first_guess_right = -1;
  if (!tree.root_length || tree.root_length == sequence.length) return;

  int kept[kMaxNodes], num_kept = 0;
  for (int position = tree.root_length, parent = 0; position < sequence.length && parent >= 0; ++position) {
    int right = -1;
    for (int node = parent + 1; node < tree.size; ++node) {
      const Candidate& child = tree.candidates[node];
      if (child.parent != parent) continue;
      const bool was_right = child.token == sequence.tokens[position];
      learn(member, child.weighed, was_right);
      if (child.weighed.features[0] == kBestGuess) learn(member, tree.first_choice, was_right);
      learn(member, child.found, was_right);
      right = was_right ? node : right;
    }
    // The newest token always runs again, for its logits.
    if (right > 0 && tree.candidates[right].slot > 0 && position + 1 < sequence.length) kept[num_kept++] = tree.candidates[right].slot;
    parent = right;
  }
  if (tree.first_guess >= 0) report.is_first_guess_right = tree.first_guess == sequence.tokens[tree.root_length];

  if (drafter && !drafter->borrows_cache) {
    Cursor& cursor = member.cursor(*drafter);
    const int root = member.length_for(*drafter) - 1 - (sequence.length - tree.root_length);
    // A head runs accepted tokens again, from the verifier's true states.
    if (!drafter->is_head && num_kept && cursor.length == root + 1) {
      keep_keys(*drafter, member, root, kept, num_kept);
      cursor.length += num_kept;
    }
    report.drafter_length = least(cursor.length, drafter->block_size ? root : cursor.length);
  }
  tree.root_length = 0;
}

// Decodes as usual: while the token just chosen is a child in the draft, its row is there already.
inline void accept(Thread thread, const Model* verifier, const Model* drafter, const int* chosen) {
  if (!is_in_batch(verifier->table, thread)) return;
  const Member member(verifier->table, thread.item);
  const Share& share = member.share;
  Sequence& sequence = member.sequence;
  Report& report = member.table.reports[thread.item];
  report.num_drafted = share.num_nodes;
  report.is_model_right = member.draft.root_length == sequence.length && member.draft.is_from_model ? 0 : -1;
  for (int i = 0; i < kMaxNodes; ++i) {
    report.probabilities[i] = share.probabilities[i];
    report.drafted[i] = i < share.num_nodes ? member.draft.sources[i] * kMaxNodes + share.nodes[1 + i].depth - 1 : 0;
    report.accepted[i] = 0;
  }
  for (int& token : report.tokens) token = -1;

  const int root = sequence.length - 1;
  int path[kMaxTokens], count = 0;
  for (int node = 0; share.has_root && node <= share.num_nodes && !sequence.finish; ++count) {
    const int parent = node, row = share.first_logit_row + node, token = chosen[row];
    do ++node;
    while (node <= share.num_nodes && (share.nodes[node].parent != parent || share.nodes[node].token != token));
    append(member.table, sequence, token);
    path[count] = node;
    report.tokens[count] = token, report.logit_rows[count] = row;
    report.sources[count] = node <= share.num_nodes ? member.draft.sources[node - 1] : u8(kVerifier);
    if (node <= share.num_nodes) report.accepted[count] = report.drafted[node - 1];
    if (report.sources[count] == kDrafter && !report.is_model_right) report.is_model_right = true;
  }
  report.num_tokens = count, report.finish = sequence.finish;
  if (count) keep_keys(*verifier, member, root, path, count - 1);
  if (share.has_root) member.cursor(*verifier).length = sequence.length - 1;
  settle(drafter, member, report);
}

// On a drafter's replica, takes in the verifier's tokens. A grant's `start` and `num_tokens` say which are its own.
inline void follow(Thread thread, const Model* drafter, const int* tokens) {
  if (!is_in_batch(drafter->table, thread)) return;
  const Member member(drafter->table, thread.item);
  for (int i = 0; i < member.grant.num_tokens; ++i) append(member.table, member.sequence, tokens[member.grant.start + i]);
  settle(drafter, member, member.table.reports[thread.item]);
}
