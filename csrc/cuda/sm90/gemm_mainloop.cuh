// A tile's products: how its operands reach shared memory, and how a warpgroup multiplies them.
//
// The GEMM is made of CUTLASS's instruction layer. The collectives above that unroll their whole epilogue, and would
// need a kernel for each activation.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "cuda/sm90/tensor_map.cuh"
#include "cuda/unrolled.cuh"
#include "kernels/hopper_gemm.h"

namespace engine::sm90::gemm {

using namespace cuda;
using cute::SM90::GMMA::Major;
using kernels::HopperGemm;
using Barrier = cutlass::arch::ClusterTransactionBarrier;

// A tile is one to three slabs high, and two strips wide. One instruction multiplies a slab; one copy brings a strip.
constexpr int kSlabRows = 64, kTileColumns = HopperGemm::kTileColumns, kTileDepth = kBoxColumns;
constexpr int kStrips = kTileColumns / kBoxColumns;
// Two blocks work on neighbouring tiles of the same rows. Each loads half of those rows, for both.
constexpr int kCluster = 2;

// The types of an FP8 `a`. Until the tensor cores read them, two such values pass for one of 16 bits.
struct E4m3 {};
struct E5m2 {};

// Element 4j + 2r + c of a slab lies in row 16 warp + lane / 4 + 8r and column 8j + 2 (lane % 4) + c.
template <int slabs>
using Accumulators = float[slabs][kTileColumns / 2];

struct Corner {
  int row, column;
};

// The first of a thread's elements in a tile.
__device__ __forceinline__ Corner first_of_thread(Corner tile) {
  const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  return {tile.row + 16 * warp + lane / 4, tile.column + 2 * (lane % 4)};
}

// Two neighbouring elements, as a thread holds them.
template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T at[2];
};

struct Operands {
  CUtensorMap a, weight;

  // `major` is the dimension along which the weight is contiguous: K forward, and MN backward.
  static Operands of(const HopperGemm& gemm, Major major) {
    return {matrix_map(gemm.a, gemm.rows, gemm.words(), gemm.words(), gemm.tile_rows / kCluster),
            major == Major::K ? matrix_map(gemm.weight, gemm.columns, gemm.words(), gemm.words(), kTileColumns)
                              : matrix_map(gemm.weight, gemm.depth, gemm.columns, gemm.columns, kTileDepth)};
  }
};

// For a forward product whose tiles take one strip from each half of a weight of 2 `gemm.columns` rows.
struct HalvedOperands : Operands {
  int half;

  static HalvedOperands of(const HopperGemm& gemm) {
    return {{matrix_map(gemm.a, gemm.rows, gemm.words(), gemm.words(), gemm.tile_rows / kCluster),
             matrix_map(gemm.weight, 2 * gemm.columns, gemm.words(), gemm.words(), kBoxColumns)},
            gemm.columns};
  }
};

constexpr uint64_t kUsualEviction = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr uint16_t kWholeCluster = (1 << kCluster) - 1;

// Copies a box of a tile's operand for this block, or for the whole cluster. Another type of tile may bring its own.
__device__ __forceinline__ void load_box(const CUtensorMap& map, Corner, int2 place, void* into, uint64_t* full) {
  cute::SM90_TMA_LOAD_2D::copy(&map, full, kUsualEviction, into, place.x, place.y);
}
__device__ __forceinline__ void multicast_box(const CUtensorMap& map, Corner, int2 place, void* into, uint64_t* full) {
  cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, full, kWholeCluster, kUsualEviction, into, place.x, place.y);
}

// kTileDepth of a tile's operands, in shared memory.
template <class A, int slabs, Major major, Major major_of_a = Major::K>
class Stage {
  static_assert(major_of_a == Major::K || slabs == kCluster,
                "a transposed slab is one box, so a block loads a whole one");

 public:
  static constexpr bool kFp8 = std::is_same_v<A, E4m3> || std::is_same_v<A, E5m2>;
  static constexpr Major kMajor = kFp8 ? Major::K : major;

  // By one thread of each block in the cluster.
  template <class Operands, class Tile>
  __device__ __forceinline__ void load(const Operands& operands, Tile tile, int depth, uint64_t* full) {
    const int first = blockIdx.x % kCluster * (slabs * kSlabRows / kCluster);
    Barrier::arrive_and_expect_tx(full, sizeof(Stage));
    const int2 place = major_of_a == Major::K ? int2{depth, tile.row + first} : int2{tile.row + first, depth};
    multicast_box(operands.a, tile, place, a_[first], full);
    if constexpr (std::is_same_v<Operands, HalvedOperands>) {
      UNROLLED(strip, kStrips) {
        load_box(operands.weight, tile, {depth, tile.column / 2 + strip * operands.half}, weight_[strip * kBoxColumns],
                 full);
      }
    } else if constexpr (kMajor == Major::K) {
      load_box(operands.weight, tile, {depth, tile.column}, weight_, full);
    } else {
      UNROLLED(strip, kStrips) {
        load_box(operands.weight, tile, {tile.column + strip * kBoxColumns, depth}, weight_[strip * kTileDepth], full);
      }
    }
  }

  // Starts the products, as one batch. Without `add` they overwrite the sums.
  __device__ __forceinline__ void multiply(Accumulators<slabs>& sums, bool add) const {
    constexpr int kDepth = 16;  // of an instruction
    constexpr int kAlongRow = kDepth * sizeof(uint16_t) / 16, kAcrossRows = kDepth * kBoxRowBytes / 16;
    const uint64_t a = describe(a_), b = describe(weight_);
    cute::warpgroup_arrive();
    UNROLLED(k, kTileDepth / kDepth) {
      UNROLLED(slab, slabs) {
        multiply_slab(
            a + slab * (kSlabRows * kBoxRowBytes / 16) + k * (major_of_a == Major::K ? kAlongRow : kAcrossRows),
            b + k * (kMajor == Major::K ? kAlongRow : kAcrossRows), sums[slab], add || k > 0,
            std::make_index_sequence<kTileColumns / 2>());
      }
    }
    cute::warpgroup_commit_batch();
  }

 private:
  // How wgmma finds an operand in swizzled boxes. Adding n moves it by 16 n bytes.
  static __device__ __forceinline__ uint64_t describe(const void* boxes) {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.layout_type_ = uint8_t(cute::SM90::GMMA::LayoutType::B128);
    descriptor.bitfield.stride_byte_offset_ = 8 * kBoxRowBytes / 16;
    descriptor.bitfield.leading_byte_offset_ = kTileDepth * kBoxRowBytes / 16;  // between strips; unused for Major::K
    return descriptor.desc_ + cute::cast_smem_ptr_to_uint(boxes) % (1 << 18) / 16;
  }

  template <size_t... i>
  static __device__ __forceinline__ void multiply_slab(uint64_t a, uint64_t b, float (&sums)[sizeof...(i)], bool add,
                                                       std::index_sequence<i...>) {
    namespace gmma = cute::SM90::GMMA;
    using InHalf = std::conditional_t<std::is_same_v<A, bf16>, gmma::MMA_64x128x16_F32BF16BF16_SS<major_of_a, major>,
                                      gmma::MMA_64x128x16_F32F16F16_SS<major_of_a, major>>;
    using InFp8 = std::conditional_t<std::is_same_v<A, E4m3>, gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>,
                                     gmma::MMA_64x128x32_F32E5M2E4M3_SS_TN<>>;
    using Instruction = std::conditional_t<kFp8, InFp8, InHalf>;
    Instruction::fma(a, b, sums[i]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }

  alignas(1024) uint16_t a_[slabs * kSlabRows][kBoxColumns];
  alignas(1024) uint16_t weight_[kTileColumns][kBoxColumns];
};

// Keeps the compiler from moving reads and writes of the accumulators in among the asynchronous products.
template <int slabs>
__device__ __forceinline__ void pin(Accumulators<slabs>& sums) {
#pragma unroll
  for (auto& slab : sums) {
#pragma unroll
    for (float& sum : slab) cute::warpgroup_fence_operand(sum);
  }
}

}  // namespace engine::sm90::gemm
