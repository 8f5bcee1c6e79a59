// Each model appends the ids of one word. It returns false for a word that it leaves to the `tokenizers` library.
#pragma once

#include <algorithm>
#include <limits>

#include "tokenizer/normalizer.h"

namespace engine::tokenizer {

using Ids = std::vector<uint32_t>;

struct WordPiece {
  Trie first_pieces, later_pieces;  // the latter without their ##
  uint32_t unknown;
  int64_t most_characters;

  bool encode(std::string_view word, Ids& ids) const {
    const size_t before = ids.size();
    bool known = std::count_if(word.begin(), word.end(), starts_character) <= most_characters;
    for (size_t at = 0; known && at < word.size();) {
      const Match match = (at ? later_pieces : first_pieces).longest_prefix(word.substr(at));
      ids.push_back(match.value);
      at += match.size;
      known = match.size;
    }
    if (!known) {
      ids.resize(before);
      ids.push_back(unknown);
    }
    return true;
  }
};

struct BytePairs {
  static constexpr size_t kLongestWord = 1024;  // The merging below takes quadratic time.
  static constexpr uint32_t kNever = ~uint32_t{0};
  struct Merge {
    uint32_t rank, id;
  };

  int32_t byte_ids[256];
  PairMap<Merge> merges;

  bool encode(std::string_view word, Ids& ids) const {
    if (word.size() > kLongestWord) return false;
    uint32_t symbols[kLongestWord];
    Merge with_next[kLongestWord];
    size_t size = 0;
    for (uint8_t byte : word) {
      if (byte_ids[byte] == kAbsent) return false;
      symbols[size++] = byte_ids[byte];
    }
    const auto look_up = [&](size_t at) {
      const Merge* merge = at + 1 < size ? merges.find(symbols[at], symbols[at + 1]) : nullptr;
      with_next[at] = merge ? *merge : Merge{kNever, 0};
    };
    for (size_t at = 0; at < size; ++at) look_up(at);
    while (size > 1) {
      const size_t at =
          std::min_element(with_next, with_next + size, [](Merge a, Merge b) { return a.rank < b.rank; }) - with_next;
      if (with_next[at].rank == kNever) break;
      symbols[at] = with_next[at].id;
      std::copy(symbols + at + 2, symbols + size, symbols + at + 1);
      std::copy(with_next + at + 2, with_next + size, with_next + at + 1);
      --size;
      look_up(at);
      if (at) look_up(at - 1);
    }
    ids.insert(ids.end(), symbols, symbols + size);
    return true;
  }
};

// The likeliest pieces, by Viterbi's algorithm. The order of the sums and of the comparisons decides ties, as between
// "0" + "00" and "00" + "0", so it is that of the library.
struct Unigram {
  static constexpr size_t kLongestWord = 1 << 20;
  static constexpr double kUnknownPenalty = 10;

  Trie pieces;
  std::vector<double> scores;
  uint32_t unknown;
  double lowest_score;

  bool encode(std::string_view letters, Ids& ids) const {
    if (letters.size() > kLongestWord) return false;
    const std::string word = "\xE2\x96\x81" + std::string(letters);
    struct Path {
      double score;
      uint32_t last_id, last_size;
    };
    std::vector<Path> best(word.size() + 1);  // by the place where it ends
    for (size_t at = 0, size; at < word.size(); at += size) {
      const auto offer = [&](uint32_t id, uint32_t piece_size, double piece_score) {
        const double score = piece_score + best[at].score;
        Path& path = best[at + piece_size];
        if (!path.last_size || score > path.score) path = {score, id, piece_size};
      };
      size = utf8_size(word[at]);
      bool known = false;
      pieces.prefixes(std::string_view(word).substr(at), [&](Match match) {
        offer(match.value, match.size, scores[match.value]);
        known |= match.size == size;
      });
      if (!known) offer(unknown, size, lowest_score - kUnknownPenalty);
    }
    const size_t before = ids.size();
    for (size_t end = word.size(); end; end -= best[end].last_size) {
      const bool repeats_unknown = best[end].last_id == unknown && ids.size() > before && ids.back() == unknown;
      if (!repeats_unknown) ids.push_back(best[end].last_id);
    }
    std::reverse(ids.begin() + before, ids.end());
    return true;
  }
};

}  // namespace engine::tokenizer
