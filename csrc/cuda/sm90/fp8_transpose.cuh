// Transposes FP8 matrices with few registers and few instructions, so that a GEMM's idle warps can do it on the side.
// Ordinary loads and stores wait their turn behind the tensor cores' reads of shared memory, and outlast the GEMM.
#pragma once

#include "cuda/fp8.cuh"
#include "cuda/sm90/gemm_epilogue.cuh"

namespace engine::sm90::gemm {

constexpr int kSquareSide = 64;

// In shared memory, swizzled as the copy engine has it.
struct ByteSquare {
  uint4 chunks[kSquareSide][kSquareSide / 16];

  __device__ __forceinline__ cute::uint128_t& at(int row, int chunk) {
    return reinterpret_cast<cute::uint128_t&>(chunks[row][chunk ^ row / 2 % 4]);
  }
};

// The copy engine takes two bytes for an element. A box is a square, or a piece of an epilogue.
inline CUtensorMap byte_map(const void* data, uint64_t rows, uint64_t columns, uint64_t stride, uint32_t box_rows) {
  return tensor_map<2>(data, {columns / 2, rows}, {stride}, {kSquareSide / 2, box_rows});
}

struct TransposeJobs {
  struct Job {
    CUtensorMap from, to;
    const uint16_t* shares;
    int across, squares;

    __device__ Corner corner(int square) const {
      return {square / across * kSquareSide, square % across * kSquareSide};
    }
  };

  Job jobs[kernels::Transpose::kMost];
  int count;

  static TransposeJobs of(const kernels::Transpose& all) {
    TransposeJobs result{{}, all.count};
    for (int i = 0; i < all.count; ++i) {
      const auto& [from, to, shares, rows, padded_rows, columns] = all.jobs[i];
      const int across = ceil_div(columns, kSquareSide);
      result.jobs[i] = {byte_map(from, rows, columns, columns, kSquareSide),
                        byte_map(to, columns, padded_rows, padded_rows, kSquareSide), shares, across,
                        across * int(ceil_div(padded_rows, kSquareSide))};
    }
    return result;
  }
};

// One warp's buffers, which must start on 512 bytes.
class Transposer {
 public:
  // The warp is number `first` of `warps` in the grid. `arrived` is a barrier of its own, for one arrival.
  __device__ __forceinline__ void work(const TransposeJobs& all, int first, int warps, uint64_t* arrived) {
    uint32_t phase = 0;
#pragma unroll 1
    for (int j = 0; j < all.count; ++j) {
      const TransposeJobs::Job& job = all.jobs[j];
      if (cute::elect_one_sync()) load(job, first, warps, arrived);
#pragma unroll 1
      for (int square = first; square < job.squares; square += warps, phase ^= 1) {
        const Corner corner = job.corner(square);
        Shares shares = {};
        if (job.shares) {
          UNROLLED(i, 4) shares[i] = reinterpret_cast<const uint2*>(job.shares + corner.row)[4 * i + threadIdx.x % 4];
        }
        await_stores<0>();
        Barrier::wait(arrived, phase);
        job.shares ? turn<true>(shares) : turn<false>(shares);
        start_stores([&] {
          cute::SM90_TMA_STORE_2D::copy(&job.to, &turned_, corner.row / 2, corner.column);
          load(job, square + warps, warps, arrived);
        });
      }
    }
    await_stores<0>();
  }

 private:
  using Shares = uint2[4];  // those of a thread's four rows in each sixteen

  // The square after it comes as far as the L2 cache.
  __device__ __forceinline__ void load(const TransposeJobs::Job& job, int square, int warps, uint64_t* arrived) {
    if (square >= job.squares) return;
    const Corner corner = job.corner(square), next = job.corner(square + warps);
    Barrier::arrive_and_expect_tx(arrived, sizeof(ByteSquare));
    cute::SM90_TMA_LOAD_2D::copy(&job.from, arrived, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), &read_,
                                 corner.column / 2, corner.row);
    if (square + warps < job.squares) cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&job.from, next.column / 2, next.row);
  }

  // ldmatrix transposes pairs of bytes: two of its matrices give a thread two columns of four rows, and a permutation
  // parts the columns. Half of the lanes swap the two matrices, and half the two columns, so that no banks conflict.
  template <bool has_shares>
  __device__ __forceinline__ void turn(const Shares& shares) {
    const int lane = threadIdx.x % 32, own = lane % 8, swapped = (lane / 8 ^ own / 4) % 2;
    const int read_row = lane / 16 * 16 + own / 2 * 4 + 2 * swapped + own % 2, turned_row = 2 * own + swapped;
    const uint32_t selector = 0x6420 ^ lane / 2 % 2 * 0x4444 ^ lane / 16 * 0x1111;
    UNROLLED(half, 2) {
      UNROLLED(chunk, 4) {
        uint32_t pairs[4], words[4];
        cute::SM75_U16x8_LDSM_T::copy(read_.at(32 * half + read_row, chunk), pairs[0], pairs[1], pairs[2], pairs[3]);
        UNROLLED(i, 4) {
          words[i] = __byte_perm(pairs[i & 2], pairs[i | 1], selector ^ i % 2 * 0x1111);
          if constexpr (has_shares) words[i] = times(words[i], shares[2 * half + i / 2]);
        }
        cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                      turned_.at(16 * chunk + turned_row, 2 * half + lane / 16));
      }
    }
  }

  // e5m2 is the upper byte of fp16.
  static __device__ __forceinline__ uint32_t times(uint32_t bytes, uint2 shares) {
    const auto product = [](uint32_t a, uint32_t b) {
      const __half2 result = __hmul2(reinterpret_cast<const __half2&>(a), reinterpret_cast<const __half2&>(b));
      return reinterpret_cast<const uint32_t&>(result);
    };
    return __byte_perm(product(__byte_perm(bytes, 0, 0x1404), shares.x),
                       product(__byte_perm(bytes, 0, 0x3424), shares.y), 0x7531);
  }

  ByteSquare read_, turned_;
};

}  // namespace engine::sm90::gemm
