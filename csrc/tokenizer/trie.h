// Maps for the inner loops: from a pair of numbers, and from the prefixes of a string.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace engine::tokenizer {

constexpr int32_t kAbsent = -1;

// An open hash table that only grows.
template <typename Value>
class PairMap {
 public:
  const Value* find(uint32_t first, uint32_t second) const {
    const Slot& slot = slots_[place(key_of(first, second))];
    return slot.key == kEmpty ? nullptr : &slot.value;
  }

  // Inserts `initial` if the pair is new. The reference lasts until the next insertion.
  Value& insert(uint32_t first, uint32_t second, Value initial) {
    if (2 * size_ >= slots_.size()) grow();
    const uint64_t key = key_of(first, second);
    Slot& slot = slots_[place(key)];
    if (slot.key == kEmpty) {
      slot = {key, initial};
      ++size_;
    }
    return slot.value;
  }

  size_t size() const { return size_; }

 private:
  static constexpr uint64_t kEmpty = ~uint64_t{0};
  struct Slot {
    uint64_t key = kEmpty;
    Value value{};
  };

  static uint64_t key_of(uint32_t first, uint32_t second) { return uint64_t{first} << 32 | second; }

  size_t place(uint64_t key) const {
    size_t at = key * 0x9E3779B97F4A7C15 >> shift_;
    while (slots_[at].key != key && slots_[at].key != kEmpty) at = (at + 1) & (slots_.size() - 1);
    return at;
  }

  void grow() {
    std::vector<Slot> old(2 * slots_.size());
    old.swap(slots_);
    --shift_;
    for (const Slot& slot : old) {
      if (slot.key != kEmpty) slots_[place(slot.key)] = slot;
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(256);
  size_t size_ = 0;
  int shift_ = 64 - 8;
};

struct Match {
  size_t size = 0;
  int32_t value = kAbsent;
};

class Trie {
 public:
  void set(std::string_view key, int32_t value) {
    Node* node = nullptr;
    for (uint8_t byte : key)
      node = &edges_.insert(node ? node->number : 0, byte, {uint32_t(edges_.size() + 1), kAbsent});
    if (!node) return;
    node->value = value;
    begins_[uint8_t(key[0])] = true;
  }

  // Calls `found` with each key that `text` starts with, the shortest first.
  template <typename Found>
  void prefixes(std::string_view text, Found found) const {
    uint32_t number = 0;
    for (size_t at = 0; at < text.size(); ++at) {
      const Node* node = edges_.find(number, uint8_t(text[at]));
      if (!node) return;
      if (node->value != kAbsent) found(Match{at + 1, node->value});
      number = node->number;
    }
  }

  Match longest_prefix(std::string_view text) const {
    Match longest;
    prefixes(text, [&](Match match) { longest = match; });
    return longest;
  }

  int32_t get(std::string_view key) const {
    const Match match = longest_prefix(key);
    return match.size == key.size() ? match.value : kAbsent;
  }

  // Moves `at` to the next key in `text`, or to the end, and returns the longest key that starts there.
  Match search(std::string_view text, size_t& at) const {
    for (at = edges_.size() ? at : text.size(); at < text.size(); ++at) {
      if (!begins_[uint8_t(text[at])]) continue;
      if (const Match match = longest_prefix(text.substr(at)); match.size) return match;
    }
    return {};
  }

 private:
  struct Node {
    uint32_t number;
    int32_t value;
  };

  PairMap<Node> edges_;
  bool begins_[256] = {};
};

}  // namespace engine::tokenizer
