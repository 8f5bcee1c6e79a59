// Transposes FP8 matrices through registers alone, and few of them, so that a GEMM's idle warps can do it on the side.
#pragma once

#include "cuda/fp8.cuh"

namespace engine::sm90 {

// A block's share of the jobs. Any of its warps may `work` on it, at any time.
class Transposer {
 public:
  __device__ void initialize() {
    for (int& count : taken_) count = 0;
  }

  __device__ __forceinline__ void work(const kernels::Transpose& all) {
#pragma unroll 1
    for (int j = 0; j < all.count; ++j) {
      const kernels::Transposition& job = all.jobs[j];
      const int across = (job.columns + kUnitColumns - 1) / kUnitColumns;
      for (int unit; (unit = take(j)) / across * kUnitRows < job.padded_rows;) {
        move_unit(job, unit / across * kUnitRows, unit % across * kUnitColumns);
      }
    }
  }

 private:
  // A thread turns 8 x 8 bytes at a time, so that half a warp reads and writes whole sectors.
  static constexpr int kUnitRows = 128, kUnitColumns = 64, kSide = 8;

  __device__ __forceinline__ int take(int job) {
    const int turn = threadIdx.x % 32 == 0 ? atomicAdd(&taken_[job], 1) : 0;
    return __shfl_sync(cuda::kWholeWarp, turn, 0) * gridDim.x + blockIdx.x;
  }

  static __device__ __forceinline__ void move_unit(const kernels::Transposition& job, int first_row, int first_column) {
    const int lane = threadIdx.x % 32, column = first_column + (lane / 16 * 4 + lane % 4) * kSide;
    const int end = column < job.columns ? min(first_row + kUnitRows, job.padded_rows) : 0;
#pragma unroll 1
    for (int row = first_row + lane / 4 % 4 * kSide; row < end; row += 4 * kSide) move_square(job, row, column);
    __syncwarp();
  }

  static __device__ __forceinline__ void move_square(const kernels::Transposition& job, int row, int column) {
    uint32_t words[2][kSide] = {};  // four columns of a row each
    const uint8_t* from = job.from + int64_t(row) * job.columns + column;
    UNROLLED(r, kSide) {
      if (row + r < job.rows) {
        asm volatile("ld.global.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2];"
                     : "=r"(words[0][r]), "=r"(words[1][r])
                     : "l"(from));
      }
      from += job.columns;
    }
    if (job.shares) {
      const auto shares = *reinterpret_cast<const cuda::Pack<cuda::fp16>*>(job.shares + row);
      UNROLLED(i, 2 * kSide) words[i % 2][i / 2] = times(words[i % 2][i / 2], shares.at[i / 2]);
    }
    uint8_t* to = job.to + int64_t(column) * job.padded_rows + row;
    UNROLLED(half, 2) {
      turn(words[half]), turn(words[half] + 4);
      UNROLLED(c, 4) {
        *reinterpret_cast<uint2*>(to) = {words[half][c], words[half][4 + c]};
        to += job.padded_rows;
      }
    }
  }

  // e5m2 is the upper byte of fp16.
  static __device__ __forceinline__ uint32_t times(uint32_t bytes, cuda::fp16 share) {
    const auto product = [&](uint32_t two) {
      const __half2 result = __hmul2(reinterpret_cast<const __half2&>(two), __half2half2(share));
      return reinterpret_cast<const uint32_t&>(result);
    };
    return __byte_perm(product(__byte_perm(bytes, 0, 0x2404)), product(bytes & 0xff00ff00), 0x7351);
  }

  // Transposes 4 x 4 bytes.
  static __device__ __forceinline__ void turn(uint32_t* rows) {
    const uint32_t a = __byte_perm(rows[0], rows[1], 0x5140), b = __byte_perm(rows[0], rows[1], 0x7362);
    const uint32_t c = __byte_perm(rows[2], rows[3], 0x5140), d = __byte_perm(rows[2], rows[3], 0x7362);
    rows[0] = __byte_perm(a, c, 0x5410), rows[1] = __byte_perm(a, c, 0x7632);
    rows[2] = __byte_perm(b, d, 0x5410), rows[3] = __byte_perm(b, d, 0x7632);
  }

  int taken_[kernels::Transpose::kMost];
};

}  // namespace engine::sm90
