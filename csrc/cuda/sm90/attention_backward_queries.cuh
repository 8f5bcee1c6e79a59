// The warpgroup of the backward that sums dQ. It computes the transpose, K^T dS^T, so that K stays in registers.
#pragma once

#include "cuda/sm90/attention_backward.cuh"

namespace engine::sm90::backward {

// The first 24 values give up their lowest byte, to hold the upper three bytes of the last eight. They are read back
// with that byte in place, which errs by less than 2^-15, and in either direction.
__device__ __forceinline__ void store_sums(const Accumulator& sums, StoredSums& into) {
  const auto word = [&](int i) {
    return __uint_as_float(
        __byte_perm(__float_as_uint(sums.at[i]), __float_as_uint(sums.at[24 + i / 3]), 0x3215 + i % 3));
  };
  UNROLLED(i, 6) into.chunks[i][lane()] = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
}

__device__ __forceinline__ void load_sums(Accumulator& sums, const StoredSums& from) {
  UNROLLED(i, 6) {
    const float4 chunk = from.chunks[i][lane()];
    sums.at[4 * i] = chunk.x, sums.at[4 * i + 1] = chunk.y, sums.at[4 * i + 2] = chunk.z, sums.at[4 * i + 3] = chunk.w;
  }
  const auto word = [&](int i) { return __float_as_uint(sums.at[i]); };
  UNROLLED(i, 8) {
    sums.at[24 + i] =
        __uint_as_float(__byte_perm(__byte_perm(word(3 * i), word(3 * i + 1), 0x0400), word(3 * i + 2), 0x4210));
  }
}

// The columns of dQ that a warp sums in its product number `strip`: 16 neighbours, or both halves of 8 rotary pairs.
__device__ __forceinline__ ChunkPair chunks_of(const kernels::Rotary& rotary, int strip, int warp) {
  const int apart = rotary.theta ? rotary.head_size / 16 : 1, number = 4 * strip + warp;
  return {2 * number - (number & (apart - 1)), apart};
}

// `query` is the tile's first.
__device__ __forceinline__ void rotate_back(const Parameters& p, const Item& item, int query, ChunkPair chunks,
                                            Accumulator& d_q) {
  const uint32_t phase = p.angles.phases[8 * (chunks.first & (chunks.apart - 1)) + lane() / 4];
  const auto rotate = [&](auto position_of) {
    UNROLLED(i, 32) {
      if (Accumulator::half(i)) continue;
      cuda::Angles::at(phase, position_of(query + lane() % 4 * 2 + Accumulator::column(i)))
          .turn(d_q.at[i], d_q.at[i + 2]);
    }
  };
  p.angles.rotary.positions ? rotate([&](int row) { return p.position_of(item, row); })
                            : rotate([](int row) { return row; });
}

// The warps trade their columns for rows, each by way of its own part of `staging`, and then write whole lines. Two
// neighbouring lanes take the `chunks` of one warp.
template <class Window>
__device__ __forceinline__ void write_columns(const Operand& values, StoredSums (&staging)[4], int warp,
                                              ChunkPair chunks, const Window& into) {
  const int lane = into.own.lane;
  const auto place = [&](int of_warp, int half, int query) {
    return reinterpret_cast<uint4*>(&staging[of_warp]) + half * kSide + (query ^ (2 * of_warp + half));
  };
  UNROLLED(k, 4) {
    const uint32_t* a = values.at + 4 * k;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(place(warp, lane / 8 % 2, lane / 16 * 8 + lane % 8) + 16 * k)),
                 "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
                 : "memory");
  }
  asm volatile("bar.sync 2, 128;" ::: "memory");
  RowChunks turned;
  UNROLLED(i, 4) turned[i] = *(place(lane % 8 / 2, lane % 2, 4 * (i % 2) + lane / 8) + 16 * warp + i / 2 * 8);
  into.put(chunks[lane % 2], turned);
}

template <class T, bool rounds, int strips>
__device__ __forceinline__ void sum_query_gradients(const Parameters& p, Shared<strips>& shared, int warp) {
  using S = Sizes<strips>;
  const kernels::AttentionProblem& problem = p.args.problem;
  const float scale = problem.scale * problem.dropout.scale;
  Turn<1> keys;
  Turn<kScoreStages> scores;
  Turn<S::kQueryTiles> residents;
  for (Turn<kItemStages> turn;; ++turn) {
    shared.items.wait_full(turn);
    const Item item = uniform(shared.item[turn.slot()]);
    if (item.length == 0) return;
    float bias_sums[strips][2] = {};
    const Range seen = S::keys_seen(problem.band, item);
    for (int key = seen.begin, met = 0; key < seen.end; key += S::kKeysAtOnce, ++keys) {
      const Range tiles = S::tiles_seeing(problem.band, item, key);
      const int next = key + S::kKeysAtOnce;
      const int finished = next < seen.end ? S::tiles_seeing(problem.band, item, next).begin : tiles.end;
      Range of_group[S::kKeyGroups];
      UNROLLED(group, S::kKeyGroups) of_group[group] = S::tiles_seeing(problem.band, item, key + group * kSide, kSide);
      shared.keys.wait_full(keys);
      Operand k[S::kKeyGroups][strips];
      UNROLLED(group, S::kKeyGroups)
        UNROLLED(s, strips) k[group][s] = load_transposed(shared.k[group], chunks_of(p.angles.rotary, s, warp));
      shared.keys.release(keys);
      for (int tile = tiles.begin; tile < tiles.end; ++tile, ++scores) {
        UNROLLED(s, strips) {
          StoredSums& stored = shared.resident[(residents + tile).slot()].d_q[s][warp];
          Accumulator d_q;
          tile >= met ? d_q.clear() : load_sums(d_q, stored);
          if (s == 0) shared.scores.wait_full(scores), publish_shared();
          d_q.pin();
          UNROLLED(group, S::kKeyGroups) k[group][s].pin();
          const auto add_groups = [&](int first, int count) {
            begin_products();
            UNROLLED(i, count) add_product<T>(d_q, k[first + i][s], shared.d_scores[scores.slot()][first + i]);
            commit_products();
            wait_products(d_q);
          };
          constexpr int kLast = S::kKeyGroups - 1;
          if (kLast == 0 || !of_group[kLast].holds(tile)) {
            add_groups(0, 1);
          } else {
            of_group[0].holds(tile) ? add_groups(0, S::kKeyGroups) : add_groups(kLast, 1);
          }
          if (s == strips - 1) shared.scores.release(scores);
          if (tile >= finished) {
            store_sums(d_q, stored);
            continue;
          }
          __syncwarp();
          const int query = item.first_row + tile * kSide;
          const OwnRows own_rows(rounds ? p.args.rounded : kernels::Fp8Estimate{}, item, query + 16 * warp);
          if (p.angles.rotary.theta) {
            rotate_back(p, item, query, chunks_of(p.angles.rotary, s, warp), d_q);
          } else {
            UNROLLED(i, 32) bias_sums[s][Accumulator::half(i)] += d_q.at[i];
          }
          const auto rows = p.gradient_rows<T>(item, query + 16 * warp, 0, own_rows);
          write_columns(rounded<T>(d_q, scale, scale), shared.resident[(residents + tile).slot()].d_q[s], warp,
                        chunks_of(p.angles.rotary, s, own_rows.lane % 8 / 2), rows);
          if (s == strips - 1) shared.residents.release(residents + tile);
        }
      }
      met = tiles.end;
    }
    UNROLLED(s, strips)
      UNROLLED(half, 2) {
        const float total = cuda::warp_sum<4>(bias_sums[s][half]) * scale;
        if (p.bias_partials && lane() % 4 == 0)
          write_bias_partial(p, item, 0, s * kSide + 16 * warp + 8 * half + lane() / 4, total);
      }
    residents = residents + S::query_tiles(item);
    shared.items.release(turn);
  }
}

}  // namespace engine::sm90::backward
