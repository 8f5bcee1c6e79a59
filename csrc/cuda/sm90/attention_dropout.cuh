// The dropout mask of one Accumulator of scores. Each lane draws one of the 32 words that cover the warp's four
// dropout tiles, and then picks its own eight bits of each tile from the word that has them.
#pragma once

#include "cuda/sm90/attention_work.cuh"
#include "cuda/sm90/fragments.cuh"

namespace engine::sm90 {

// For a warp whose rows are the 16 queries from `query` on, and whose columns are the 64 keys from `key` on.
class QueryRowsMask {
 public:
  __device__ void draw(const Dropout& dropout, uint64_t seed, const Item& item, int query, int key) {
    const uint32_t drawn =
        attention_keep_word(dropout, seed, item.head, item.first_token, query >> 4, key >> 4, lane());
    const int row = lane() / 4, column = lane() % 4 * 2, byte = bit_in_word(row, column) / 8;
    uint32_t words[4];
    UNROLLED(tile, 4) words[tile] = __shfl_sync(cuda::kWholeWarp, drawn, 8 * tile + word_in_tile(row, column));
    const uint32_t that_byte_of_both = 0x40 + 0x11 * byte;
    bits_ = __byte_perm(__byte_perm(words[0], words[1], that_byte_of_both),
                        __byte_perm(words[2], words[3], that_byte_of_both), 0x5410);
    asm volatile("" : "+r"(bits_)::"memory");  // keeps the drawing here
  }

  // Two elements at a time: prmt spreads a byte's top bit over half a word.
  __device__ void apply(Operand& weights) const {
    UNROLLED(pair, 16) {
      const auto on_top = [&](int i) {
        return bits_ << (7 - bit_in_word(8 * Accumulator::half(i), Accumulator::column(i)));
      };
      uint32_t keep;
      asm("prmt.b32 %0, %1, %2, %3;"
          : "=r"(keep)
          : "r"(on_top(2 * pair)), "r"(on_top(2 * pair + 1)), "r"(0xcc88 + 0x1111 * (pair / 4)));
      weights.at[pair] &= keep;
    }
  }

 private:
  uint32_t bits_;
};

// For a warp whose rows are the 16 keys from `key` on, and whose columns are the 64 queries from `query` on.
class KeyRowsMask {
 public:
  // Another warp draws it ahead, into shared memory: [word][tile].
  struct Drawn {
    uint4 words[8];

    __device__ void draw(const Dropout& dropout, uint64_t seed, const Item& item, int query, int key) {
      (&words->x)[lane()] = attention_keep_word(dropout, seed, item.head, item.first_token, (query >> 4) + lane() % 4,
                                                key >> 4, lane() / 4);
    }
  };

  __device__ explicit KeyRowsMask(const Drawn& drawn) {
    const int row = lane() / 4, column = lane() % 4 * 2;
    const uint4 words = drawn.words[word_in_tile(column, row)];
    const auto own = [&](uint32_t word) { return word >> bit_in_word(column, row) & 0x0f0f; };
    bits_ = own(words.x) | own(words.y) << 4 | own(words.z) << 16 | own(words.w) << 20;
  }

  // Taken in the order of their bits, seven decisions move into predicates with one instruction.
  __device__ bool keeps(int bit) const { return bits_ & 1u << bit; }
  static constexpr __device__ int element_of(int bit) {
    return (bit & 16) + (bit & 4) * 2 + (bit & 3) * 2 + bit / 8 % 2;
  }

 private:
  uint32_t bits_;
};

}  // namespace engine::sm90
