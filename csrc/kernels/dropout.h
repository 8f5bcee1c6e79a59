// Counter-based dropout. A mask is a function of the key and of an element's place, so backward draws it again and
// every kernel, whatever its tiling, draws the same one.
#pragma once

#include "kernels/types.h"

namespace engine {

constexpr int kDropoutBits = 12;  // the rate is a multiple of 2^-12

struct Dropout {
  const uint64_t* key = nullptr;            // on the kernel's device; null turns dropout off
  uint32_t site = 0;                        // tells apart the dropouts that share a key
  uint32_t threshold = 0;                   // the rate, in units of 2^-kDropoutBits
  float scale = 1;                          // 1 / (1 - rate)
  uint32_t zero_digits[kDropoutBits] = {};  // all ones where the threshold's binary digit is 0, lowest first
  // For a matrix that has only some tokens' rows: the token of each of them.
  const int64_t* tokens = nullptr;
  int64_t rows = 0;
};

struct Words {
  uint32_t x, y, z, w;
};

struct Product {
  uint32_t low, high;
};

HOST_DEVICE Product wide_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__  // from the C++ form, nvcc makes three instructions and not one
  Product product;
  asm("{ .reg .b64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide; }"
      : "=r"(product.low), "=r"(product.high)
      : "r"(a), "r"(b));
  return product;
#else
  return {a * b, uint32_t(uint64_t(a) * b >> 32)};
#endif
}

// Philox4x32 with seven rounds, the fewest that pass BigCrush (Salmon et al., 2011). Its own key is fixed and
// ours goes into the counter, so that the round keys are constants and take no registers.
template <int rounds = 7>
HOST_DEVICE Words philox(Words c, uint64_t key = 0x85A308D3243F6A88) {
  uint32_t k0 = uint32_t(key), k1 = uint32_t(key >> 32);
  for (int round = 0; round < rounds; ++round, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
    const Product a = wide_product(c.x, 0xD2511F53u), b = wide_product(c.z, 0xCD9E8D57u);
    c = {b.high ^ c.y ^ k0, b.low, a.high ^ c.w ^ k1, a.low};
  }
  return c;
}

// 32 decisions at once, a set bit for "keep". Bit i of twelve words spells element i's random number, and all 32 are
// compared with the threshold together, lowest digit first, at one logic instruction a word. The four lowest digits
// only settle ties of the other eight, so they reuse a neighbour's bits: the rate stays exact, two neighbours
// correlate by less than 0.001, and a third of the drawing is saved.
HOST_DEVICE uint32_t keep_word(const Dropout& dropout, uint64_t key, uint32_t head, uint32_t token, uint32_t word) {
  const uint32_t third = uint32_t(key) + head, fourth = uint32_t(key >> 32) + 2 * dropout.site;
  const Words low = philox({word, token, third, fourth}), high = philox({word, token, third, fourth + 1});
  auto turned = [&](int by) { return low.x << by | low.x >> (32 - by); };
  const uint32_t digits[kDropoutBits] = {turned(4), turned(3), turned(2), turned(1), low.x,  low.y,
                                         low.z,     low.w,     high.x,    high.y,    high.z, high.w};
  uint32_t keep = ~0u;
  for (int i = 0; i < kDropoutBits; ++i) keep = (keep & digits[i]) | (dropout.zero_digits[i] & (keep | digits[i]));
  return keep;
}

// Hidden states: bit i of word w of a token decides column 32 w + i.
HOST_DEVICE uint32_t hidden_keep_word(const Dropout& dropout, uint64_t key, int64_t row, uint32_t word) {
  const int64_t token = row < dropout.rows ? dropout.tokens[row] : row;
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
