// One text's way to its ids: the normalizer, the added tokens, the pre-tokenizer and the model.
#pragma once

#include <variant>

#include "tokenizer/pre_tokenizers.h"
#include "tokenizer/word_cache.h"

namespace engine::tokenizer {

// In place of the id of an added token whose rules, such as taking the blank before it, are left to the library.
constexpr int32_t kDecline = -2;

struct Pipeline {
  Normalizer normalizer;
  Trie raw_tokens, normalized_tokens;  // the added tokens that are looked for before normalizing, and after
  bool prefix_space = false, bounded_words = false;
  std::variant<WordPiece, BytePairs, Unigram> model;

  // Appends the text's ids. Returns false, and leaves `ids` unfinished, for a text that it declines.
  bool encode(std::string_view text, Ids& ids, Normalized& scratch, WordCache& cache, Unknown& unknown) const {
    if (size_t at = 0; raw_tokens.search(text, at).size) return false;
    scratch.text.assign(1, ' ');  // room for a prefix space
    scratch.categories.assign(1, kSpace);
    if (!normalizer.normalize(text, scratch, unknown)) return false;
    for (size_t start = 1, end; (end = start) < scratch.text.size();) {
      const Match token = normalized_tokens.search(scratch.text, end);
      if (token.value == kDecline) return false;
      if (prefix_space && start < end && scratch.text[start] != ' ') {
        scratch.text[--start] = ' ';
        scratch.categories[start] = kSpace;
      }
      const auto part = [&](std::string_view whole) { return whole.substr(start, end - start); };
      const auto encode_part = [&](const auto& one) {
        return encode_words(one, part(scratch.text), part(scratch.categories), cache, ids);
      };
      if (!std::visit(encode_part, model)) return false;
      if (token.size) ids.push_back(token.value);
      start = end + token.size;
    }
    return true;
  }

 private:
  template <typename Model>
  bool encode_words(const Model& model, std::string_view text, std::string_view categories, WordCache& cache,
                    Ids& ids) const {
    bool done = !(std::is_same_v<Model, WordPiece> && bounded_words && may_have_long_run(text));
    const auto word = [&](size_t start, size_t end) {
      done = done && cache.encode(model, text.substr(start, end - start), ids);
    };
    if constexpr (std::is_same_v<Model, WordPiece>) split_bert(text, categories, word);
    if constexpr (std::is_same_v<Model, BytePairs>) split_byte_level(text, categories, bounded_words, word);
    if constexpr (std::is_same_v<Model, Unigram>) split_metaspace(text, categories, word);
    return done;
  }
};

}  // namespace engine::tokenizer
