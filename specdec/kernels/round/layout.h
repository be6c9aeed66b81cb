// Turns the sequences' shares into the rows of a pass. The host chooses only how many rows there are.
#pragma once

constexpr int kBins = 512;  // of a node's worth, from 0 to 2

// Begins a share with this many of the tokens that the model has not read. The last one always runs again.
inline void offer_tokens(const Model& model, const Member& member, int count) {
  Cursor& cursor = member.cursor(model);
  Share& share = member.share;
  const int length = member.length_for(model);
  cursor.length = model.borrows_cache ? length - 1 : least(most(cursor.length, member.grant.start), length - 1);
  share.start = cursor.length;
  share.num_tokens = least(count, length - cursor.length);
  share.has_root = cursor.length + share.num_tokens == length;
  share.first_node = 1;
  share.num_nodes = 0;
  share.nodes[0] = {member.sequence.tokens[member.sequence.length - 1], 0, 0, 0, 0, 0, member.sequence.draw.noise_key};
}

// Returns its place among the share's nodes.
inline int offer_node(const Member& member, int token, int parent, int candidate, float worth) {
  Share& share = member.share;
  const int index = share.first_node + share.num_nodes, depth = share.nodes[parent].depth + 1;
  const int branch_length = index == depth ? 0 : share.nodes[parent].branch_length + 1;
  const int branch_end = branch_length + (share.num_nodes ? share.nodes[index - 1].branch_end : 0);
  const u64 noise_key = share.nodes[parent].noise_key + noise_term(member.sequence.length + depth - 1, token);
  share.nodes[index] = {token, parent, depth, candidate, branch_length, branch_end, noise_key};
  share.worth[share.num_nodes++] = worth;
  return index;
}

inline int bin_of(float worth) { return least(int(worth * (kBins / 2)), kBins); }

// Leaves the batch its worthiest nodes.
inline void keep_nodes(Share* shares, int batch_size, int budget) {
  int counts[kBins + 1] = {}, cut = kBins;
  for (int place = 0; place < batch_size; ++place)
    for (int i = 0; i < shares[place].num_nodes; ++i) ++counts[bin_of(shares[place].worth[i])];
  while (counts[cut] <= budget) budget -= counts[cut--];
  for (int place = 0; place < batch_size; ++place) {
    Share& share = shares[place];
    int count = 0;
    while (count < share.num_nodes && (bin_of(share.worth[count]) > cut || (bin_of(share.worth[count]) == cut && budget-- > 0))) ++count;
    share.num_nodes = count;
  }
}

// One item. Every share that has tokens gets at least one row, and tokens go before nodes.
inline void assign_rows(Thread, Model* model, i64 rows, i64 logit_rows) {
  const Table& table = model->table;
  const int batch_size = table.grants[0].batch_size;
  int spare = rows, num_roots = 0, num_nodes = 0;
  for (int place = 0; place < batch_size; ++place) spare -= table.shares[place].num_tokens > 0;
  for (int place = 0; place < batch_size; ++place) {
    Share& share = table.shares[place];
    if (share.num_tokens > 1 + spare) share.num_tokens = 1 + spare, share.has_root = share.num_nodes = 0;
    spare -= most(0, share.num_tokens - 1), num_roots += share.has_root, num_nodes += share.num_nodes;
  }
  const int budget = least(spare, int(logit_rows) - num_roots);
  if (num_nodes > budget) keep_nodes(table.shares, batch_size, budget);

  int sequence = 0, row = 0, logit_row = 0, branch = 0;
  for (int place = 0; place < batch_size; ++place) {
    Share& share = table.shares[place];
    share.first_row = row, share.first_logit_row = logit_row, share.first_branch = branch;
    logit_row += share.has_root + share.num_nodes;
    if (!share.num_tokens && !share.num_nodes) continue;
    row += share.num_tokens + share.num_nodes;
    branch += share.num_nodes ? share.nodes[share.first_node + share.num_nodes - 1].branch_end : 0;

    Grant& grant = table.grants[place];
    Cursor& cursor = model->cursors[grant.row];
    cursor.length += share.num_tokens;
    model->pools[0].slot_offsets[sequence] = model->first_list + cursor.list * model->list_size;
    model->pools[1].slot_offsets[sequence] = model->first_list + grant.row * model->list_size;
    int* states = grant.states;
    for (int i = 0; i < 4; ++i) model->states[i][sequence] = states[i];
    if (states[2] >= 0) states[0] = states[2], states[1] = states[3], states[2] = -1;  // later passes go on from there
    model->row_offsets[++sequence] = row;
  }
  model->num_sequences = sequence, model->num_rows = row, model->num_logit_rows = logit_row, model->num_branch_slots = branch;
}

// The place in the batch of the share that has this row.
inline int place_of(const Table& table, int Share::*first, int row) {
  int low = 0, high = table.grants[0].batch_size - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    table.shares[middle].*first <= row ? low = middle : high = middle - 1;
  }
  return low;
}

// A drafter takes its last token for any that it lacks.
inline int own_token(const Model& model, int token) {
  return model.token_map ? model.token_map[least(token, model.table.vocab_size - 1)] : least(token, model.vocab_size - 1);
}

// The slot of the key with this number, counted as if pruning had hidden none.
inline int slot_of(const Model& model, const Member& member, int pool, int index) {
  const Cursor& cursor = member.cursor(model);
  const int list = pool ? member.grant.row : cursor.list;
  return model.pools[pool].slots[model.first_list + list * model.list_size + index - (pool ? 0 : cursor.num_hidden)];
}

inline void pad(const Model& model, int row) {
  model.token_ids[row] = model.positions[row] = model.adapter_slots[row] = model.feature_rows[row] = 0;
  model.branch_offsets[row + 1] = model.num_branch_slots;
  for (const Pool& pool : model.pools) pool.write_slots[row] = pool.spare_slot;
  for (const View& view : model.views) view.trunk_lengths[row] = view.first_keys[row] = 0;
}

// What a block head's passes have in place of the usual rows.
enum Rows { kUsualRows, kContextRows, kBlockRows };

// An item is a row.
inline void lay_out(Thread thread, const Model* pointer, i64 kind) {
  const Model& model = *pointer;
  const int row = thread.item;
  if (row >= model.num_sequences) {
    model.row_offsets[row + 1] = model.num_rows;
    for (int i = 0; i < 4; ++i) model.states[i][row] = i == 2 ? -1 : 0;
  }
  if (row >= model.num_rows) return pad(model, row);

  const Member member(model.table, place_of(model.table, &Share::first_row, row));
  const Share& share = member.share;
  const Cursor& cursor = member.cursor(model);
  const int offset = row - share.first_row, stop = share.start + share.num_tokens;
  int token, index, position, branch_length = 0, branch_end = share.first_branch, image_end = 0;
  if (offset < share.num_tokens) {
    index = position = share.start + offset;
    const bool is_in_prompt = position < cursor.prompt_length, is_mask = kind == kBlockRows && offset;
    const int origin = !is_in_prompt    ? position - cursor.prompt_length + member.sequence.prompt_length
                       : cursor.origins ? cursor.origins[position]
                                        : position;
    token = is_mask ? model.mask_token : member.sequence.tokens[origin];
    image_end = kind == kBlockRows ? stop : is_in_prompt && cursor.image_ends ? least(cursor.image_ends[position], stop) : 0;
    if (model.is_head && kind != kBlockRows) model.feature_rows[row] = member.verifier_slot(origin - model.feeds_back);
  } else {
    const int own = share.first_node + offset - share.num_tokens;
    const Node& node = share.nodes[own];
    token = node.token, index = stop - 1 + own, position = stop - 1 + node.depth;
    branch_length = node.branch_length, branch_end += node.branch_end;
    model.feature_rows[row] = model.first_feedback_row + member.grant.row * kMaxRun + node.parent;
    for (int back = 1, ancestor = own; back <= branch_length; ++back, ancestor = share.nodes[ancestor].parent)
      for (int pool = 0; pool < 2; ++pool)
        model.pools[pool].slots[branch_end - back] = slot_of(model, member, pool, stop - 1 + ancestor);
  }

  model.token_ids[row] = own_token(model, token);
  model.adapter_slots[row] = cursor.adapter;
  model.positions[row] = position + member.grant.rope_shift + (position < model.short_length ? cursor.long_shift : 0);
  model.branch_offsets[row + 1] = branch_end;
  for (int pool = 0; pool < 2; ++pool) model.pools[pool].write_slots[row] = slot_of(model, member, pool, index);
  for (const View& view : model.views) {
    const int num_hidden = view.window ? 0 : cursor.num_hidden, num_keys = position + 1 - num_hidden;
    view.trunk_lengths[row] = view.sees_whole_images && image_end ? image_end - num_hidden : num_keys - branch_length;
    // Nothing reads the attention of a context's row, so it need see no earlier key.
    view.first_keys[row] = kind == kContextRows ? num_keys - 1 : view.window ? most(0, num_keys - view.window) : 0;
  }
  if (model.table.predictions && model.pools[0].slots + model.first_list == model.table.verifier_slots)
    model.table.predictions[kPredictions * model.pools[0].write_slots[row]] = -1;
}

// An item is a row of logits. Padding repeats the pass's first row.
inline void lay_out_logits(Thread thread, const Model* pointer) {
  const Model& model = *pointer;
  const int row = thread.item;
  model.places[row] = -1;
  model.hidden_rows[row] = model.last_tokens[row] = 0;
  model.feedback_rows[row] = model.first_feedback_row - 1;
  model.draws[row] = {0, 0, 1, 0, 0};
  if (row >= model.num_logit_rows) return;

  const int place = model.places[row] = place_of(model.table, &Share::first_logit_row, row);
  const Member member(model.table, place);
  const Share& share = member.share;
  const int offset = row - share.first_logit_row - share.has_root;
  const int own = model.nodes[row] = offset < 0 ? 0 : share.first_node + offset;
  const Node& node = share.nodes[own];
  model.hidden_rows[row] = model.block_size ? member.tree.first_block_row + node.depth : share.first_row + share.num_tokens + offset;
  model.last_tokens[row] = own_token(model, node.token);
  model.feedback_rows[row] = model.first_feedback_row + member.grant.row * kMaxRun + own;
  model.draws[row] = member.sequence.draw;
  model.draws[row].noise_key = node.noise_key;
}

// Changes the sequences' lists. `changes` holds so many places, and then their slots.
inline void write_slots(Thread thread, int* lists, const int* changes, i64 count) {
  for (int i = thread.lane; i < count; i += thread.lanes) lists[changes[i]] = changes[count + i];
}

// An item is a plane of the cache: one head's keys or values in one layer. No move reads what an earlier one wrote.
inline void move_slots(Thread thread, const int* moves, i64 pool, u32* planes, i64 num_slots, i64 slot_words) {
  u32* plane = planes + thread.item * num_slots * slot_words;
  for (const int* move = moves + 1 + 2 * pool; move < moves + 1 + 4 * moves[0]; move += 4)
    for (int word = thread.lane; word < slot_words; word += thread.lanes)
      plane[move[1] * slot_words + word] = plane[move[0] * slot_words + word];
}
