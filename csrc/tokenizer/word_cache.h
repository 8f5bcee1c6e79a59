// The ids of recent short words. Each thread has a cache of its own, of a fixed size.
#pragma once

#include <cstring>

#include "tokenizer/models.h"

namespace engine::tokenizer {

class WordCache {
 public:
  // Does what `model.encode` does.
  template <typename Model>
  bool encode(const Model& model, std::string_view word, Ids& ids) {
    if (word.empty() || word.size() >= sizeof(Key)) return model.encode(word, ids);
    Key key{};
    for (size_t at = 0; at < word.size(); ++at) key[at / 8] |= uint64_t{uint8_t(word[at])} << at % 8 * 8;
    key[2] |= uint64_t{word.size()} << 56;
    Slot& slot = slots_[((key[0] * kMix ^ key[1]) * kMix ^ key[2]) * kMix >> (64 - kBits)];
    if (std::memcmp(slot.key, key, sizeof(Key)) == 0) {
      for (uint32_t at = 0; at < slot.count; ++at) ids.push_back(slot.ids[at]);
      return true;
    }
    const size_t before = ids.size();
    if (!model.encode(word, ids)) return false;
    if (const size_t count = ids.size() - before; count <= std::size(slot.ids)) {
      std::memcpy(slot.key, key, sizeof(Key));
      std::copy(ids.begin() + before, ids.end(), slot.ids);
      slot.count = count;
    }
    return true;
  }

 private:
  static constexpr int kBits = 15;
  static constexpr uint64_t kMix = 0x9E3779B97F4A7C15;
  using Key = uint64_t[3];  // the word's bytes, then zeros, and last its size

  struct alignas(64) Slot {
    Key key;
    uint32_t count, ids[9];
  };

  std::vector<Slot> slots_ = std::vector<Slot>(1 << kBits);
};

}  // namespace engine::tokenizer
