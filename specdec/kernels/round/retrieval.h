// AASD: drafts what followed the same words earlier, and beside it what the model would rather have said there.
#pragma once

constexpr int kOccurrences = 6;  // of each size of n-gram, the latest
constexpr int kMaxSteps = 32;    // through a bucket, which other n-grams share
constexpr int kRivals = 3;       // distinct continuations of one node
constexpr int kSiblings = 2;

// For each token that has followed the text's ending, its best match. The longest come first, and of equals the latest.
struct Matches {
  struct Match {
    int token, length, position;

    bool beats(const Match& other) const { return length != other.length ? length > other.length : position > other.position; }
  } items[kNgramSizes * kOccurrences];
  int size = 0;

  Matches(const Sequence& sequence, const Text& text) {
    for (int index = 0; index < kNgramSizes; ++index) {
      int position = ngram_size(index) <= text.size ? *bucket_of(sequence, text, index) : 0;
      for (int step = 0, found = 0; position && step < kMaxSteps && found < kOccurrences; ++step) {
        const int length = text.match_before(position);
        if (length >= ngram_size(index)) ++found, add({sequence.tokens[position], length, position});
        position = sequence.earlier[position * kNgramSizes + index];
      }
    }
  }

  int place_of(int token) const {
    int place = 0;
    while (place < size && items[place].token != token) ++place;
    return place;
  }

  void add(const Match& match) {
    int place = place_of(match.token);
    if (place < size && !match.beats(items[place])) return;
    size += place == size;
    for (; place && match.beats(items[place - 1]); --place) items[place] = items[place - 1];
    items[place] = match;
  }
};

inline void retrieve(const Member& member, const Text& text, Findings& findings) {
  // Where the calibration starts from: by the match's length, and by how it stands among its rivals.
  const int grades[] = {0, 0, 1, 2, 3, 3, 4, 4, 4, 5, 5, 5, 5};
  const float priors[] = {0.2f, 0.4f, 0.55f, 0.65f, 0.75f, 0.88f}, standings[] = {1, 0.9f, 0.3f};
  const float outranked = 0.7f, sibling_priors[kSiblings] = {0.2f, 0.2f / 3};

  const Sequence& sequence = member.sequence;
  const Matches matches(sequence, text);
  for (int place = 0; place < least(matches.size, kRivals); ++place) {
    const auto& match = matches.items[place];
    const int grade = grades[match.length], standing = place ? 2 : matches.size > 1;
    const int styled_grade = 4 * grade + 2 * (sequence.draw.temperature == 0) + sequence.is_conditional;

    // The tokens that the model put above this one, if its prefill kept them.
    const int* predicted = nullptr;
    if (sequence.aligns && member.table.predictions && match.position < sequence.prompt_length)
      predicted = member.table.predictions + kPredictions * member.verifier_slot(match.position - 1);
    const bool is_known = predicted && predicted[0] >= 0;
    int num_preferred = 0;
    while (is_known && num_preferred < kPredictions && predicted[num_preferred] != match.token) ++num_preferred;

    const float prior = priors[grade] * standings[standing] * (num_preferred ? outranked : 1);
    findings.add(match.token, kRetrieval,
                 estimate(member, prior, kFound, feature(kMatchLength, styled_grade), feature(kStanding, standing),
                          feature(kOutranked, is_known + num_preferred)));
    for (int order = 0; order < least(num_preferred, kSiblings); ++order)
      if (matches.place_of(predicted[order]) == matches.size && !findings.find(predicted[order]))
        findings.add(predicted[order], kAlignment,
                     estimate(member, sibling_priors[order] / (1 + place), kAligned, feature(kSiblingLength, styled_grade),
                              feature(kSiblingOrder, 2 * order + (place > 0))));
  }
}

// Conditional verification's token, or -1: what follows the longest match in the prompt.
//
// It decides a reply, so it does without the index, whose order depends on a GPU's timing.
inline int favoured_token(const Sequence& sequence, const Text& text) {
  int found[kNgramSizes] = {}, longest = 1, token = -1;
  for (int position = sequence.prompt_length - 1; position > 0; --position) {
    const int length = text.match_before(position);
    bool is_recent = false;
    for (int index = 0; index < kNgramSizes; ++index) is_recent |= length >= ngram_size(index) && found[index]++ < kOccurrences;
    if (is_recent && length > longest) longest = length, token = sequence.tokens[position];
  }
  return is_stop(sequence, token) ? -1 : token;
}
