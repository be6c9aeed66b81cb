// Learns how often candidates turn out right: logistic regression, one observation at a time.
//
// On a GPU, sequences may overwrite each other's updates. That loses an observation, and can change no token.
#pragma once

constexpr float kMemory = 0.99f;          // per observation of a feature
constexpr float kSequenceMemory = 0.97f;  // a text can turn easy or hard within a few lines
constexpr float kStiffness = 10;          // how much evidence it takes to move a prior
constexpr float kCertainty = 0.995f;

// An estimate's first feature.
enum Origin { kFound = 1, kAligned, kRemembered, kOutlined, kFirstChoice, kBestGuess, kLaterGuess, kUnconfirmed };

// Its others each have a kind, and a value below 64.
enum Kind {
  kMatchLength = 1, kStanding, kOutranked, kSiblingLength, kSiblingOrder, kHistorySize, kHistoryCount, kOutlinePart,
  kSureness, kAgreement, kDepth, kUnconfirmedChance
};

inline short feature(Kind kind, int value) { return 64 * kind + value; }

inline Estimate estimate(const Member& member, float prior, Origin origin, short a = 0, short b = 0, short c = 0) {
  Estimate result{0, {short(origin), a, b, c}};
  float shift = member.sequence.weights[origin].shift;
  for (const short each : result.features) shift += member.table.weights[each].shift;
  prior = least(most(prior, 1 - kCertainty), kCertainty);
  result.chance = 1 / (1 + (1 - prior) / prior * expf(-shift));
  return result;
}

inline void learn(Weight& weight, float chance, bool was_right, float memory) {
  weight.evidence = memory * weight.evidence + chance * (1 - chance);
  weight.shift += (was_right - chance) / (weight.evidence + kStiffness);
}

inline void learn(const Member& member, const Estimate& estimate, bool was_right) {
  if (!estimate.features[0]) return;
  learn(member.sequence.weights[estimate.features[0]], estimate.chance, was_right, kSequenceMemory);
  for (const short each : estimate.features)
    if (each) learn(member.table.weights[each], estimate.chance, was_right, kMemory);
}

// What the lookups have found after one node. Of two for one token, the likelier stands.
struct Findings {
  struct Finding {
    int token, source;
    Estimate estimate;
  } items[16];
  int size = 0;

  Finding* find(int token) {
    for (int i = 0; i < size; ++i)
      if (items[i].token == token) return items + i;
    return nullptr;
  }

  void add(int token, Source source, const Estimate& estimate) {
    Finding* rival = find(token);
    if (!rival || estimate.chance > rival->estimate.chance) *(rival ? rival : items + size++) = {token, source, estimate};
  }
};
