// Counter-based dropout. A mask is a function of the key and of an element's place, so backward draws it again and
// every kernel, whatever its tiling, draws the same one.
#pragma once

#include "kernels/types.h"

namespace engine {

constexpr int kDropoutBits = 12;  // the rate is a multiple of 2^-12

struct Dropout {
  const uint64_t* key = nullptr;  // on the kernel's device; null turns dropout off
  uint32_t site = 0;              // tells apart the dropouts that share a key
  uint32_t threshold = 0;         // the rate, in units of 2^-kDropoutBits
  float scale = 1;                // 1 / (1 - rate)
};

struct Words {
  uint32_t x, y, z, w;
};

// Philox4x32 with seven rounds, the fewest that pass BigCrush (Salmon et al., 2011).
HOST_DEVICE Words philox(Words c, uint64_t key) {
  uint32_t k0 = uint32_t(key), k1 = uint32_t(key >> 32);
  for (int round = 0; round < 7; ++round, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
    uint64_t a = uint64_t(0xD2511F53u) * c.x, b = uint64_t(0xCD9E8D57u) * c.z;
    c = {uint32_t(b >> 32) ^ c.y ^ k0, uint32_t(b), uint32_t(a >> 32) ^ c.w ^ k1, uint32_t(a)};
  }
  return c;
}

// 32 decisions at once, a set bit for "keep". Bit i of twelve words spells element i's random number, and all 32 are
// compared with the threshold together, lowest digit first, at one logic instruction a word. The four lowest digits
// only settle ties of the other eight, so they reuse a neighbour's bits: the rate stays exact, two neighbours
// correlate by less than 0.001, and a third of the drawing is saved.
HOST_DEVICE uint32_t keep_word(const Dropout& dropout, uint64_t key, uint32_t head, uint32_t token, uint32_t word) {
  Words low = philox({word, token, head, 2 * dropout.site}, key);
  Words high = philox({word, token, head, 2 * dropout.site + 1}, key);
  auto turned = [&](int by) { return low.x << by | low.x >> (32 - by); };
  const uint32_t digits[kDropoutBits] = {turned(4), turned(3), turned(2), turned(1), low.x,  low.y,
                                         low.z,     low.w,     high.x,    high.y,    high.z, high.w};
  uint32_t keep = ~0u;
  for (int i = 0; i < kDropoutBits; ++i) {
    uint32_t zero = (dropout.threshold >> i & 1) - 1;  // all ones where the threshold's digit is 0
    keep = (keep & digits[i]) | (zero & (keep | digits[i]));
  }
  return keep;
}

// Hidden states: bit i of word w of a token decides column 32 w + i.
HOST_DEVICE uint32_t hidden_keep_word(const Dropout& dropout, uint64_t key, int64_t token, uint32_t word) {
  return keep_word(dropout, key, uint32_t(token >> 32), uint32_t(token), word);
}

// Attention probabilities are drawn in tiles of 16 queries by 16 keys, eight words each, arranged so that a tensor
// core thread finds its eight elements in one word, whether it holds the scores or their transpose. Queries and keys
// count from the start of their sequence, which is token `first`.
HOST_DEVICE uint32_t attention_keep_word(const Dropout& dropout, uint64_t key, int head, int first, int query_tile,
                                         int key_tile, int word) {
  return keep_word(dropout, key, head, first + 16 * query_tile, 8 * key_tile + word);
}
HOST_DEVICE constexpr int word_in_tile(int query, int key) { return (query & 6) | (key >> 2 & 1); }
HOST_DEVICE constexpr int bit_in_word(int query, int key) {
  return (key & 2) << 3 | (query & 1) << 3 | (key & 1) << 2 | (query & 8) >> 2 | (key & 8) >> 3;
}

}  // namespace engine
