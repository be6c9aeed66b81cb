// Grows each sequence's tree where a row is likeliest to pay. An item is a sequence of the batch.
//
// Looked-up tokens and a drafter's guesses go into the same tree. The drafter runs looked-up nodes as further rows, so
// one pass can vouch for a whole copied phrase.
#pragma once

constexpr int kGuesses = 4;  // of a drafter's, that become children
constexpr float kLeastLikely = 0.02f;
constexpr float kFirstChoicePrior = 0.7f;

inline bool is_too_small(const Member& member) { return member.tree.size - 1 < member.grant.min_nodes; }

// Null if the tree has no such child.
inline Candidate* child_of(Tree& tree, int parent, int token) {
  for (int node = parent + 1; node < tree.size; ++node)
    if (tree.candidates[node].parent == parent && tree.candidates[node].token == token) return tree.candidates + node;
  return nullptr;
}

// Null if the tree is full.
inline Candidate* add_child(const Member& member, int parent, int token, int source) {
  Tree& tree = member.tree;
  if (tree.size == kMaxCandidates) return nullptr;
  const int depth = tree.candidates[parent].depth + 1;
  return &(tree.candidates[tree.size++] = {token, parent, depth, source, -1, is_stop(member.sequence, token), 0, 0, 0, 0, {}, {}});
}

// At most one of a node's children is right, so their chances may add up to 1.
inline void share_out(Tree& tree, int parent) {
  float total = 0;
  for (Candidate* child = tree.candidates + parent + 1; child < tree.candidates + tree.size; ++child)
    if (child->parent == parent) total += child->chance = (child->weighed.features[0] ? child->weighed : child->found).chance;
  for (Candidate* child = tree.candidates + parent + 1; child < tree.candidates + tree.size; ++child)
    if (child->parent == parent) child->chance /= most(total, 1.0f);
  tree.candidates[parent].covered = least(total, 1.0f);
}

// Finds the likeliest nodes. Of equals the older goes first, which keeps parents before their children.
inline void rank(const Member& member) {
  Tree& tree = member.tree;
  const int limit = member.grant.max_nodes;
  for (int node = 1; node < tree.size; ++node) {
    Candidate& candidate = tree.candidates[node];
    // A stop token's row could yield nothing, since the reply ends with its parent's.
    candidate.probability = candidate.is_stop ? 0 : candidate.chance * tree.candidates[candidate.parent].probability;
    int place = least(node - 1, limit);
    for (; place && candidate.probability > tree.candidates[tree.likeliest[place - 1]].probability; --place)
      if (place < limit) tree.likeliest[place] = tree.likeliest[place - 1];
    if (place < limit) tree.likeliest[place] = node;
  }
  member.draft.size = least(tree.size - 1, limit);
}

inline void look_up(const Member& member, int node) {
  Tree& tree = member.tree;
  const Text text(member.sequence, tree.candidates, node);
  Findings findings;
  retrieve(member, text, findings);
  if (member.sequence.uses_history) recall(member, text, findings);
  if (member.sequence.outlines) follow_outlines(member, text, findings);
  for (int i = 0; i < (member.sequence.is_chain ? least(findings.size, 1) : findings.size); ++i) {
    const auto& [token, source, found] = findings.items[i];
    if (Candidate* child = token < member.table.vocab_size ? add_child(member, node, token, source) : nullptr) child->found = found;
  }
  tree.candidates[node].is_looked_up = true;
  share_out(tree, node);
}

// Looks up after the likeliest nodes for as long as a child could pay for its row, and then writes the draft.
inline void extend(const Member& member) {
  Tree& tree = member.tree;
  Draft& draft = member.draft;
  rank(member);
  for (int place = -1; member.grant.uses_lookups && place < draft.size; ++place) {
    const int node = place < 0 ? 0 : tree.likeliest[place];
    const Candidate& candidate = tree.candidates[node];
    if (candidate.is_looked_up || candidate.depth >= tree.max_depth) continue;
    if (candidate.probability < most(member.grant.cheapest_row, kLeastLikely) && !is_too_small(member)) break;
    look_up(member, node);
    rank(member);  // its children come after it
  }

  draft.root_length = tree.root_length;
  draft.is_from_model = tree.first_guess >= 0;
  for (int place = 0; place < draft.size; ++place) {
    const Candidate& candidate = tree.candidates[tree.likeliest[place]];
    int parent = place;
    while (parent && tree.likeliest[parent - 1] != candidate.parent) --parent;
    draft.tokens[place] = candidate.token, draft.parents[place] = parent;
    draft.probabilities[place] = candidate.probability, draft.sources[place] = candidate.source;
  }
}

// Offers the drafter's next pass the nodes that it has not run.
inline void offer_leaves(const Model& drafter, const Member& member) {
  Tree& tree = member.tree;
  Share& share = member.share;
  for (int i = 0; i < kMaxNodes; ++i) {
    share.probabilities[i] = i < member.draft.size ? member.draft.probabilities[i] : 0;
    share.worth[i] = share.hopes[i] = 0;
  }
  if (drafter.block_size && tree.first_block_row < 0) return;

  // A pass is worth more than its average child: it also shows which children are sure, and only those get a row.
  const float hit_rate = drafter.block_size ? 1 : sqrtf(tree.first_choice.chance);
  const int length = member.length_for(drafter);
  const int max_depth = least(tree.max_depth, drafter.block_size ? drafter.block_depth : drafter.context_length + 1 - length);
  const int max_run = drafter.block_size ? kMaxRun : least(member.grant.max_nodes, member.grant.capacity + 1 - length);
  int slots[kMaxNodes + 1] = {0};  // by the draft's numbering
  for (int place = 0; place < member.draft.size; ++place) {
    const Candidate& leaf = tree.candidates[tree.likeliest[place]];
    const int parent = slots[member.draft.parents[place]];
    slots[place + 1] = leaf.slot;
    const bool is_ready = drafter.feeds_back ? tree.candidates[leaf.parent].slot >= 0 : parent >= 0;
    if (leaf.slot >= 0 || !is_ready || leaf.depth >= max_depth || share.first_node + share.num_nodes >= max_run) continue;
    share.hopes[share.num_nodes] = hit_rate * leaf.probability * (1 - leaf.covered);
    const float worth = !is_too_small(member) ? hit_rate * leaf.probability : share.num_nodes ? 1 + leaf.probability : 2;
    slots[place + 1] = offer_node(member, leaf.token, parent, tree.likeliest[place], worth);
  }
}

// Offers a drafter's pass the tokens that it only has to read.
inline void offer_backlog(Thread thread, const Model* drafter) {
  if (!is_in_batch(drafter->table, thread)) return;
  const Member member(drafter->table, thread.item);
  offer_tokens(*drafter, member, member.grant.num_tokens);
  member.share.num_tokens -= exchange(&member.share.has_root, 0);
}

// Offers a block head's pass the sequence's last token, and the masks after it.
inline void offer_block(Thread thread, const Model* drafter) {
  if (!is_in_batch(drafter->table, thread)) return;
  const Member member(drafter->table, thread.item);
  offer_tokens(*drafter, member, 1);
  member.share.num_tokens = exchange(&member.share.has_root, 0) * drafter->block_size;
}

// `drafter` is null for a batch that only looks up. A block head's pass has run by now.
inline void begin_trees(Thread thread, const Table* table, const Model* drafter) {
  if (!is_in_batch(*table, thread)) return;
  const Member member(*table, thread.item);
  const Sequence& sequence = member.sequence;
  Tree& tree = member.tree;
  tree.root_length = sequence.length;
  tree.size = 1;
  tree.max_depth = sequence.finish ? 0 : least(member.grant.max_nodes, sequence.max_length - sequence.length - 1);
  tree.first_guess = -1;
  tree.first_choice = estimate(member, kFirstChoicePrior, kFirstChoice);
  tree.candidates[0] = {0, -1, 0, kVerifier, -1, 0, 0, 1, 1, 0, {}, {}};
  extend(member);
  if (!drafter) return;

  Share& share = member.share;
  tree.first_block_row = drafter->block_size && share.num_tokens ? share.first_row / drafter->block_size * drafter->block_depth : -1;
  offer_tokens(*drafter, member, drafter->block_size ? 0 : drafter->context_length);
  if (drafter->block_size) share.has_root = tree.first_block_row >= 0;
  offer_leaves(*drafter, member);
}

// A row's best tokens, and the confidence in each.
struct Guesses {
  int tokens[kGuesses];
  float confidences[kGuesses];
  int size = 0;

  // A softmax over the best scores, without the temperature: two models differ by about as much at any.
  Guesses(const int* best, const float* scores, int count, float temperature) {
    float total = 0;
    for (int i = 0; i < count; ++i) {
      const float weight = expf((scores[i] - scores[0]) * (temperature ? temperature : 1));
      total += weight;
      if (i < kGuesses && weight > 0) tokens[size] = best[i], confidences[size++] = weight;  // false for NaN
    }
    for (int i = 0; i < size; ++i) confidences[i] /= total;
  }

  // The others keep their shares of what is left.
  void set_first_chance(float chance) {
    for (int i = size - 1; i >= 0; --i) confidences[i] = i ? confidences[i] * (1 - chance) / most(1 - confidences[0], 1e-6f) : chance;
  }
};

// Makes children of the drafter's guesses. It judges them and the looked-up children each in the light of the other.
inline void weigh(const Member& member, int node, const Guesses& guesses, short depth_feature) {
  const float grades[] = {0.1f, 0.25f, 0.4f, 0.55f, 0.7f, 0.85f, 0.95f};
  Tree& tree = member.tree;
  if (member.grant.uses_lookups && !tree.candidates[node].is_looked_up) look_up(member, node);
  const float trust = member.grant.lookup_trust, left = 1 - trust * tree.candidates[node].covered;
  for (int place = 0; place < (member.sequence.is_chain ? least(guesses.size, 1) : guesses.size); ++place) {
    Candidate* twin = child_of(tree, node, guesses.tokens[place]);
    Candidate* child = twin ? twin : add_child(member, node, guesses.tokens[place], kDrafter);
    if (!child) continue;
    int grade = 0;
    for (const float each : grades) grade += guesses.confidences[place] >= each;
    const float prior = left * guesses.confidences[place] + trust * child->chance;
    const short agreement = feature(kAgreement, 2 * (twin ? 1 + int(4 * twin->found.chance) : 0) + !place);
    const short sureness = feature(kSureness, 4 * grade + 2 * (member.sequence.draw.temperature == 0) + !place);
    child->weighed = estimate(member, prior, place ? kLaterGuess : kBestGuess, sureness, agreement, depth_feature);
  }
  for (Candidate* child = tree.candidates + node + 1; child < tree.candidates + tree.size; ++child)
    if (child->parent == node && !child->weighed.features[0])
      child->weighed = estimate(member, trust * child->chance, kUnconfirmed,
                                feature(kUnconfirmedChance, int(4 * child->found.chance)));
  share_out(tree, node);
}

// After a drafter's pass. `best` and `scores` have `count` columns. DSpark brings its own `first_chances`.
inline void grow_trees(Thread thread, const Model* drafter, const int* best, const float* scores, i64 count, const float* first_chances) {
  if (!is_in_batch(drafter->table, thread)) return;
  const Member member(drafter->table, thread.item);
  Share& share = member.share;
  Tree& tree = member.tree;
  for (int offset = -share.has_root, row = share.first_logit_row; offset < share.num_nodes; ++offset, ++row) {
    const int slot = offset < 0 ? 0 : share.first_node + offset, node = share.nodes[slot].candidate;
    Guesses guesses(best + row * count, scores + row * count, count, member.sequence.draw.temperature);
    if (first_chances) guesses.set_first_chance(first_chances[row]);
    tree.candidates[node].slot = slot;
    if (tree.candidates[node].depth >= tree.max_depth) continue;
    if (!node && guesses.size) tree.first_guess = guesses.tokens[0];
    weigh(member, node, guesses, drafter->block_size ? feature(kDepth, tree.candidates[node].depth) : 0);
  }
  extend(member);

  // If the pass had too few rows for all its tokens, the next reads on.
  share.start += share.num_tokens;
  share.num_tokens = drafter->block_size ? 0 : member.length_for(*drafter) - share.start;
  share.has_root = share.num_tokens > 0;
  share.first_node += exchange(&share.num_nodes, 0);
  offer_leaves(*drafter, member);
}
