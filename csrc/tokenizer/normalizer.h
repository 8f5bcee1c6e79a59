// Normalizes by table. This code knows no Unicode: it reports the characters that it has not met, and is then told what
// the `tokenizers` library makes of them.
#pragma once

#include <string>
#include <unordered_set>

#include "tokenizer/trie.h"

namespace engine::tokenizer {

// What the pre-tokenizer takes a normalized character for. Only the byte-level one tells digits from letters.
enum Category : char { kSpace, kLetter, kDigit, kOther };

// The neighbours together with which a character is normalized, as a mark is with the letter before it.
enum Joins : uint8_t { kJoinsPrevious = 1, kJoinsNext = 2 };

inline bool starts_character(char byte) { return (byte & 0xC0) != 0x80; }

inline size_t utf8_size(uint8_t first) { return first < 0x80 ? 1 : first < 0xE0 ? 2 : first < 0xF0 ? 3 : 4; }

struct Normalized {
  std::string text;
  std::string categories;  // one for each byte of the text
};

using Unknown = std::unordered_set<std::string_view>;

class Normalizer {
 public:
  // `cluster` is one character, or several that join.
  void define(std::string_view cluster, Normalized result, uint8_t joins) {
    if (cluster.size() == 1 && result.text.size() == 1 && !joins) {
      plain_[uint8_t(cluster[0])] = {true, result.text[0], result.categories[0]};
    }
    entries_.push_back({std::move(result), joins});
    places_.set(cluster, entries_.size() - 1);
  }

  // Appends to `out`. Returns false if the table lacks a part of the text, and adds such parts to `unknown`.
  bool normalize(std::string_view text, Normalized& out, Unknown& unknown) const {
    bool complete = true;
    for (size_t at = 0; (at = append_plain(text, at, out)) < text.size();) {
      const auto [cluster, entry] = cluster_at(text, at);
      if (cluster.size() > kLongestCluster) return false;
      if (entry) {
        out.text += entry->result.text;
        out.categories += entry->result.categories;
      } else {
        complete = false;
        unknown.insert(cluster);
      }
      at += cluster.size();
    }
    return complete;
  }

 private:
  static constexpr size_t kLongestCluster = 64, kStride = 256;

  struct Entry {
    Normalized result;
    uint8_t joins;
  };
  struct Plain {
    bool defined;
    char byte, category;
  };

  const Entry* find(std::string_view cluster) const {
    const int32_t place = places_.get(cluster);
    return place == kAbsent ? nullptr : &entries_[place];
  }

  // Takes ASCII characters that stay one byte, and stops before the last of a run, which the next character may join.
  size_t append_plain(std::string_view text, size_t at, Normalized& out) const {
    for (size_t size = kStride; size == kStride; at += size) {
      char bytes[kStride], categories[kStride];
      for (size = 0; size < kStride && at + size + 1 < text.size(); ++size) {
        const Plain& plain = plain_[uint8_t(text[at + size])];
        if (!plain.defined || !plain_[uint8_t(text[at + size + 1])].defined) break;
        bytes[size] = plain.byte;
        categories[size] = plain.category;
      }
      if (size == 0) break;
      out.text.append(bytes, size);
      out.categories.append(categories, size);
    }
    return at;
  }

  // A cluster ends before an unknown character, which is then the next one. The text is incomplete in any case.
  std::pair<std::string_view, const Entry*> cluster_at(std::string_view text, size_t at) const {
    const auto character = [&](size_t start) { return text.substr(start, utf8_size(text[start])); };
    const std::string_view first = character(at);
    const Entry* last = find(first);
    size_t end = at + first.size();
    while (last && end < text.size() && end - at <= kLongestCluster) {
      const Entry* next = find(character(end));
      if (!next || !(last->joins & kJoinsNext || next->joins & kJoinsPrevious)) break;
      end += character(end).size();
      last = next;
    }
    const std::string_view cluster = text.substr(at, end - at);
    return {cluster, cluster.size() == first.size() ? last : find(cluster)};
  }

  Plain plain_[256] = {};
  Trie places_;
  std::vector<Entry> entries_;
};

}  // namespace engine::tokenizer
