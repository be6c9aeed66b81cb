// The table of running sequences, and what else the operators between passes work on. It all lies on the device.
//
// structs.py reads this file, so it holds only constants, enums, and structs with one field to a line.
#pragma once

constexpr int kMaxNodes = 32;        // of one draft
constexpr int kMaxTokens = 33;       // that a round can give one sequence
constexpr int kMaxRun = 64;          // nodes that a drafter runs for one draft, with the root
constexpr int kMaxCandidates = 192;  // from which a draft is chosen
constexpr int kMaxViews = 5;
constexpr int kNgramSizes = 4;
constexpr int kOwnFeatures = 16;
constexpr int kFeatures = 1024;
constexpr int kHistoryRows = 1048576;  // which hold about 100,000 tokens of novel text
constexpr int kPredictions = 3;

// Who thought of a token. protocol/outputs.py has their names.
enum Source { kVerifier, kDrafter, kRetrieval, kAlignment, kHistory, kGrammar };
enum Finish { kRunning, kStop, kLength };

// How to choose one row's token, as `top_tokens` takes it.
struct Draw {
  float temperature;
  int top_k;
  float top_p;
  float min_p;
  u64 noise_key;
};

// What a feature adds to the log-odds that a candidate is right, and the evidence behind that.
struct Weight {
  float shift;
  float evidence;
};

// A row of the table. Admission writes it, and from then on only the operators do.
struct Sequence {
  int* tokens;
  int length;
  int prompt_length;
  int min_length;  // below which no stop token is chosen
  int max_length;
  int finish;
  Draw draw;  // for the next token
  int* stops;
  int num_stops;
  int* biased;
  float* biases;
  int num_biases;
  float repetition_penalty;
  float frequency_penalty;
  float presence_penalty;
  int* counts;  // by token: twice its count in the output, plus one if the prompt has it. Null without penalties.
  int* seen;    // the tokens whose count is not zero
  int num_seen;
  int is_conditional;
  int is_chain;
  int aligns;
  int uses_history;
  u64 tenant;
  int* outlines;  // their number, and for each its number of parts, and for each of those its length and its tokens
  int* latest;    // [kNgramSizes, num_buckets]: the last position that follows an n-gram. Null without lookups.
  int* earlier;   // [position, kNgramSizes]: the position before it in the same bucket
  int num_buckets;
  Weight weights[kOwnFeatures];
};

// What the host allows one sequence in the next passes. The batch is a list of these.
struct Grant {
  int row;
  int batch_size;
  int start;       // the model has the keys of at least so many tokens
  int num_tokens;  // to read, where the host knows that
  int capacity;    // the slots that its pages have
  int rope_shift;  // from a position to its row of the rotation tables
  int states[4];   // as in `StateBatch`, for the first pass
  int min_nodes;   // drafted whether or not they pay
  int max_nodes;
  int uses_lookups;
  float cheapest_row;  // no less likely node can pay
  float lookup_trust;  // how much of a looked-up token's chance stands, whatever the drafter thinks of it
  u32* masks;  // by a grammar: the bits of the tokens that may follow the root, and then each node
};

// How often a candidate is expected to be right once its parent is, and the features from which that was learnt.
struct Estimate {
  float chance;
  short features[4];  // the first names the source, and is learnt for each sequence too
};

struct Candidate {
  int token;
  int parent;
  int depth;
  int source;
  int slot;  // in the order that the drafter has run them, from the root's 0. Until then it is -1.
  int is_stop;
  int is_looked_up;
  float chance;
  float probability;  // that the whole path to it is accepted
  float covered;      // the sum of its children's chances
  Estimate found;     // by a lookup
  Estimate weighed;   // in the light of the drafter's guesses
};

// All that has been guessed after one token, which is candidate 0. A parent comes before its children.
struct Tree {
  int root_length;  // the sequence's at that time, or 0 once the guesses have been scored
  int size;
  int max_depth;
  int first_guess;  // the drafter's best token after the root, or -1 if it has not run
  int first_block_row;
  Estimate first_choice;  // of the drafter's best token, before its confidence is known
  int likeliest[kMaxNodes];
  Candidate candidates[kMaxCandidates];
};

// A tree's likeliest nodes, in that order. This is what travels to a grammar, and from a drafter's replica.
struct Draft {
  int root_length;
  int size;
  int is_from_model;
  int tokens[kMaxNodes];
  int parents[kMaxNodes];  // the root is 0, and the first node 1
  float probabilities[kMaxNodes];
  u8 sources[kMaxNodes];
};

// A node that has a slot in the cache. Node `i` lies `i` slots after the root, which is node 0.
struct Node {
  int token;
  int parent;
  int depth;
  int candidate;
  int branch_length;  // how many of its ancestors and itself do not lie where plain decoding would put them
  int branch_end;     // the sum of those over this pass's nodes, up to this one
  u64 noise_key;
};

// A sequence's share of a pass: tokens of its own, and then nodes. It offers them, and `assign_rows` cuts them down.
struct Share {
  int start;
  int num_tokens;
  int has_root;    // whether logits are wanted after the last of them
  int first_node;  // those before it have run in earlier passes
  int num_nodes;
  int first_row;
  int first_logit_row;
  int first_branch;
  float worth[kMaxNodes];          // of each node's row, falling. It is 1 or more for those that must run.
  float probabilities[kMaxNodes];  // of the draft as it stands
  float hopes[kMaxNodes];          // that each node's best new child would be accepted
  Node nodes[kMaxRun];
};

// What a round has come to for one sequence. The host reads nothing else.
struct Report {
  int num_tokens;
  int finish;
  int num_drafted;
  int drafter_length;  // the tokens whose keys the drafter has, or -1
  int is_first_guess_right;  // -1 without one
  int is_model_right;        // whether a guess of the drafter's own was accepted, or -1 if it has not drafted
  int tokens[kMaxTokens];    // and then -1
  int logit_rows[kMaxTokens];
  float probabilities[kMaxNodes];  // of the nodes that were offered
  u8 sources[kMaxTokens];
  u8 drafted[kMaxNodes];  // each node's source times kMaxNodes, plus its depth less one, and then 0
  u8 accepted[kMaxNodes];
};

struct Table {
  Sequence* sequences;  // these three are by row
  Tree* trees;
  Draft* drafts;
  Grant* grants;  // and these three by their place in the batch
  Share* shares;
  Report* reports;
  Weight* weights;
  int* history;
  int* predictions;     // [slot, kPredictions]: the verifier's best tokens after a prompt's. Null on a drafter's replica.
  int* verifier_slots;  // [row, list_size]
  int list_size;
  int vocab_size;
};

// How one model sees one sequence. A drafter may run only some of a prompt's tokens.
struct Cursor {
  int length;  // of the tokens whose keys it has
  int prompt_length;
  int* origins;     // the prompt's position of each, if it leaves any out
  int* image_ends;  // by position, where its image ends, or 0
  int list;         // its row of the slots of full attention
  int num_hidden;   // the slots that this list leaves out
  int long_shift;   // by which LongRoPE's first positions move in the rotation tables
  int adapter;      // its slot; see kernels/low_rank.py
};

// The slots of full attention, or those of layers with a window.
struct Pool {
  int* slots;  // as in `AttentionBatch`: room for a pass's branches, and then the lists
  int* write_slots;
  int* slot_offsets;
  int spare_slot;
};

struct View {
  int window;
  int sees_whole_images;
  int* trunk_lengths;
  int* first_keys;
};

// A model, and where its passes find their inputs.
struct Model {
  Table table;
  Cursor* cursors;
  int vocab_size;
  int* token_map;  // from the verifier's tokens, if it has another tokenizer
  int context_length;
  int short_length;
  int borrows_cache;
  int is_head;
  int feeds_back;  // whether a node reads its parent's output, as in EAGLE-3
  int block_size;
  int block_depth;
  int mask_token;
  int first_feedback_row;  // of a head's features
  int first_list;
  int list_size;
  Pool pools[2];
  View views[kMaxViews];
  int* moves;  // their number, and for each a source and a target in either pool
  int* token_ids;
  int* positions;
  int* adapter_slots;
  int* row_offsets;
  int* branch_offsets;
  int* states[4];
  int* feature_rows;
  int* hidden_rows;  // these are by row of logits
  int* feedback_rows;
  int* last_tokens;
  int* places;  // in the batch, or -1 for padding
  int* nodes;
  Draw* draws;
  int num_sequences;  // of the pass that has been assigned
  int num_rows;
  int num_logit_rows;
  int num_branch_slots;
};
