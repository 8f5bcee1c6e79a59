// Each function splits normalized text into words, and calls `word` with the start and the end of each.
#pragma once

#include "tokenizer/normalizer.h"

namespace engine::tokenizer {

inline size_t end_of_run(std::string_view categories, size_t at, char category) {
  while (at < categories.size() && categories[at] == category) ++at;
  return at;
}

// Blanks are dropped, and each punctuation mark is a word.
template <typename Word>
void split_bert(std::string_view text, std::string_view categories, Word word) {
  for (size_t at = 0, end; (at = end_of_run(categories, at, kSpace)) < text.size(); at = end) {
    end = categories[at] == kOther ? at + utf8_size(text[at]) : end_of_run(categories, at, kLetter);
    word(at, end);
  }
}

// Blanks are dropped. So is SentencePiece's own marker, the only kOther, which begins a word even if no letter follows.
template <typename Word>
void split_metaspace(std::string_view text, std::string_view categories, Word word) {
  for (size_t at = 0, end; (at = end_of_run(categories, at, kSpace)) < text.size(); at = end) {
    if (categories[at] == kOther) at += utf8_size(text[at]);
    end = end_of_run(categories, at, kLetter);
    word(at, end);
  }
}

inline size_t contraction_size(std::string_view text) {
  if (text[0] != '\'') return 0;
  for (std::string_view ending : {"s", "t", "re", "ve", "m", "ll", "d"}) {
    if (text.substr(1, ending.size()) == ending) return 1 + ending.size();
  }
  return 0;
}

// The vocabularies that we train bound their words, by the patterns in data/tokenizers/fast/known.py.
constexpr size_t kLongestRun = 32, kLongestNumber = 3;

// Returns false only if the text surely has no kLongestRun characters in a row that are neither blanks nor punctuation.
inline bool may_have_long_run(std::string_view text) {
  constexpr std::string_view kBreaks = " \n.,-/_";
  size_t run = 0;
  for (char byte : text) {
    run = byte < 'a' && kBreaks.find(byte) != kBreaks.npos ? 0 : run + starts_character(byte);
    if (run >= kLongestRun) return true;
  }
  return false;
}

// GPT-2's pattern: a contraction; a run of one category, with the space before it; or blanks, but for the last before
// a word. Ours is `bounded`, and has no contractions.
template <typename Word>
void split_byte_level(std::string_view text, std::string_view categories, bool bounded, Word word) {
  const auto end_of_word = [&](size_t at) {
    const char category = categories[at];
    if (!bounded) return end_of_run(categories, at, category);
    size_t room = category == kDigit ? kLongestNumber : kLongestRun;
    while (room-- && at < text.size() && categories[at] == category) at += utf8_size(text[at]);
    return at;
  };
  for (size_t at = 0, end; at < text.size(); at = end) {
    const size_t first = at + (text[at] == ' ' && at + 1 < text.size());
    if (const size_t size = bounded ? 0 : contraction_size(text.substr(at))) {
      end = at + size;
    } else if (categories[first] != kSpace) {
      end = end_of_word(first);
    } else if ((end = end_of_word(at)) < text.size() && categories[end] != kSpace) {
      size_t last = end - 1;
      while (!starts_character(text[last])) --last;
      if (last > at) end = last;
    }
    word(at, end);
  }
}

}  // namespace engine::tokenizer
