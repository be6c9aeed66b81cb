// Drafts the names and the keys of tool calls, whether or not a grammar enforces them.
//
// An outline is the tokens of a tool's call: its *head* before the first value, and a part after each value.
#pragma once

constexpr int kLongestCall = 512;    // tokens, after which a call is taken to be over
constexpr int kRecognisedAfter = 3;  // tokens of its beginning
constexpr int kOutlinedRivals = 4;
constexpr int kCountedRivals = 32;

// A part is its length and its tokens. An outline is its number of parts, and those.
inline const int* after_part(const int* part) { return part + 1 + part[0]; }

inline const int* after_outline(const int* outline) {
  const int* part = outline + 1;
  for (int i = 0; i < outline[0]; ++i) part = after_part(part);
  return part;
}

inline int shared_length(const Text& text, int start, const int* part) {
  int count = 0;
  while (count < part[0] && start + count < text.size && text[start + count] == part[1 + count]) ++count;
  return count;
}

// The next token of the first part that the call has begun, and has not had yet, or -1.
inline int token_after_value(const Text& text, int call, const int* outline) {
  const int* part = after_part(outline + 1);
  for (int i = 1; i < outline[0]; ++i, part = after_part(part))
    for (int start = call; start < text.size; ++start) {
      const int count = shared_length(text, start, part);
      if (count == part[0]) break;
      if (start + count == text.size) return part[1 + count];
    }
  return -1;
}

inline void follow_outlines(const Member& member, const Text& text, Findings& findings) {
  const Sequence& sequence = member.sequence;
  const int num_outlines = sequence.outlines[0], *first = sequence.outlines + 1, opening = first[2];
  for (int call = text.size - 1; call >= most(sequence.prompt_length, sequence.length - kLongestCall); --call) {
    if (text[call] != opening) continue;

    // The heads that the call has followed so far share the chance. After them come values.
    int tokens[kCountedRivals], counts[kCountedRivals] = {}, num_rivals = 0, num_heads = 0, longest = 0;
    const int *outline = first, *furthest = first;
    for (int i = 0; i < num_outlines; ++i, outline = after_outline(outline)) {
      const int *head = outline + 1, count = shared_length(text, call, head);
      if (count > longest) longest = count, furthest = outline;
      if (call + count < text.size || count == head[0]) continue;
      int rival = 0;
      while (rival < num_rivals && tokens[rival] != head[1 + count]) ++rival;
      if (rival < kCountedRivals) tokens[rival] = head[1 + count], ++counts[rival], num_rivals = most(num_rivals, rival + 1);
      ++num_heads;
    }
    if (longest < least(kRecognisedAfter, text.size - call)) continue;

    const short part = feature(kOutlinePart, 2 * (num_heads > 0) + (num_rivals > 1));
    if (const int token = num_heads ? -1 : token_after_value(text, call, furthest); token >= 0)
      findings.add(token, kGrammar, estimate(member, 0.8f, kOutlined, part));
    for (int place = 0; place < least(num_rivals, kOutlinedRivals); ++place) {
      int best = 0;
      for (int rival = 1; rival < num_rivals; ++rival) best = counts[rival] > counts[best] ? rival : best;
      findings.add(tokens[best], kGrammar, estimate(member, 0.95f * counts[best] / num_heads, kOutlined, part));
      counts[best] = 0;
    }
    return;
  }
}
