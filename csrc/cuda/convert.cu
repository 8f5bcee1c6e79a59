#include "cuda/common.cuh"
#include "kernels/convert.h"

namespace engine::kernels {
namespace {

using namespace cuda;

constexpr int kThreads = 256, kChunk = kThreads * kPack;

template <class From, class To>
__device__ void convert_pack(const Convert::Piece& piece, int64_t at) {
  const Pack<From> from = load_pack(static_cast<const From*>(piece.from.data), at, piece.count, true);
  float values[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] = float(from.at[i]);
  store_pack(static_cast<To*>(piece.to.data), at, piece.count, true, narrow<To>(values));
}

__global__ void __launch_bounds__(kThreads) convert(const __grid_constant__ Convert args) {
  int64_t chunk = blockIdx.x;
  const Convert::Piece* piece = args.pieces;
  for (; chunk >= ceil_div(piece->count, kChunk); ++piece) chunk -= ceil_div(piece->count, kChunk);
  const Type from = piece->from.type, to = piece->to.type;
  const bool contiguous = piece->is_contiguous(), plain = contiguous && piece->scale == 1 && !piece->to.accumulate;
  if (plain && piece->count % kPack == 0 && (uintptr_t(piece->from.data) | uintptr_t(piece->to.data)) % 16 == 0) {
    const int64_t at = chunk * kChunk + threadIdx.x * kPack;
    if (from == Type::fp32 && to == Type::bf16) return convert_pack<float, bf16>(*piece, at);
    if (from == Type::fp32 && to == Type::fp16) return convert_pack<float, fp16>(*piece, at);
    if (from == Type::fp32 && to == Type::fp32) return convert_pack<float, float>(*piece, at);
    if (from == Type::bf16 && to == Type::bf16) return convert_pack<bf16, bf16>(*piece, at);
    if (from == Type::fp16 && to == Type::fp16) return convert_pack<fp16, fp16>(*piece, at);
  }
  for (int64_t at = chunk * kChunk + threadIdx.x; at < min(piece->count, (chunk + 1) * kChunk); at += kThreads) {
    const int64_t row = contiguous ? 0 : at / piece->columns, column = at - row * piece->columns;
    write(piece->to, row * piece->to_stride + column,
          read(piece->from, row * piece->from_stride + column) * piece->scale);
  }
}

}  // namespace

void Convert::on_cuda(const Gpu& gpu) const {
  int64_t chunks = 0;
  for (int p = 0; p < count; ++p) chunks += ceil_div(pieces[p].count, kChunk);
  convert<<<chunks, kThreads, 0, gpu.stream>>>(*this);
  check_launch("convert");
}

}  // namespace engine::kernels
