#include <cfloat>
#include <climits>
#include <cmath>

#include "cuda/common.cuh"
#include "kernels/cross_entropy.h"

namespace engine::kernels {
namespace {

using namespace cuda;

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kInFlight = 4;

// The quick exponential errs by a few units of fp32's last place, which the half types cannot show.
template <class T>
__device__ __forceinline__ float exponential(float x) {
  return std::is_same_v<T, float> ? expf(x) : __expf(x);
}

// What is known of the softmax of the logits seen so far.
struct Softmax {
  float largest = -FLT_MAX;
  float sum = 0;        // of exp(logit - largest)
  int place = INT_MAX;  // of the first largest logit

  template <class T>
  __device__ __forceinline__ void add(const Pack<T>& pack, int column, int classes) {
    float logits[kPack], top = largest;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      logits[i] = column + i < classes ? float(pack.at[i]) : -INFINITY;
      top = fmaxf(top, logits[i]);
    }
    if (top > largest) {
      sum *= exponential<T>(largest - top);
      largest = top;
#pragma unroll
      for (int i = kPack - 1; i >= 0; --i) place = logits[i] == top ? column + i : place;
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum += exponential<T>(logits[i] - largest);
  }

  __device__ Softmax over_warp() const {
    const float top = warp_max(largest);
    int first = largest == top ? place : INT_MAX;
#pragma unroll
    for (int distance = 16; distance; distance /= 2) first = min(first, __shfl_xor_sync(kWholeWarp, first, distance));
    return {top, warp_sum(sum * expf(largest - top)), first};
  }
};

template <class T, bool aligned>
__global__ void __launch_bounds__(kThreads) score_rows(const __grid_constant__ CrossEntropy args) {
  __shared__ float largest[kWarps], sums[kWarps];
  __shared__ int places[kWarps];
  const int64_t row = blockIdx.x, label = args.labels[row];
  if (label < 0 || label >= args.classes) {
    if (threadIdx.x == 0) args.of_rows[row] = label < 0 ? RowScore{} : RowScore{NAN, NAN, 0};
    return;
  }
  const T* logits = static_cast<const T*>(args.logits.data) + row * args.columns;
  const int classes = args.classes, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  constexpr int kStride = kThreads * kPack;
  Softmax softmax;
  for (int column = threadIdx.x * kPack; column < classes; column += kInFlight * kStride) {
    Pack<T> packs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) packs[i] = load_pack(logits, column + i * kStride, args.columns, aligned);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) softmax.add(packs[i], column + i * kStride, classes);
  }
  softmax = softmax.over_warp();
  if (lane == 0) largest[warp] = softmax.largest, sums[warp] = softmax.sum, places[warp] = softmax.place;
  __syncthreads();
  if (warp > 0) return;
  softmax = (lane < kWarps ? Softmax{largest[lane], sums[lane], places[lane]} : Softmax{}).over_warp();
  if (lane > 0) return;
  const float log_sum = logf(softmax.sum), margin = softmax.largest - float(logits[label]);
  args.of_rows[row] = {softmax.largest + log_sum, margin + log_sum, float(softmax.place == label)};
}

__global__ void __launch_bounds__(1024) total_score(const __grid_constant__ CrossEntropy args) {
  __shared__ Score of_warp[32];
  auto over_warp = [](Score s) { return Score{warp_sum(s.loss), warp_sum(s.count), warp_sum(s.correct)}; };
  Score sum{};
  for (int64_t row = threadIdx.x; row < args.rows; row += blockDim.x) {
    sum.loss += args.of_rows[row].loss, sum.count += args.labels[row] >= 0, sum.correct += args.of_rows[row].correct;
  }
  sum = over_warp(sum);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = over_warp(of_warp[threadIdx.x % 32]);
  if (threadIdx.x == 0) *args.total = {sum.loss / fmaxf(sum.count, 1), sum.count, sum.correct};
}

// A block takes a strip of 256 columns in one part of the rows.
template <class T, bool aligned>
__global__ void __launch_bounds__(kThreads) logit_gradients(const __grid_constant__ CrossEntropyGradient args) {
  __shared__ float of_warp[kWarps][kPack][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int column = (blockIdx.x * 32 + lane) * kPack, classes = args.classes;
  const int64_t end = args.rows * (blockIdx.y + 1) / args.parts;
  const float scale = *args.d_loss / fmaxf(args.total->count, 1);
  T* logits = static_cast<T*>(args.logits.data);
  float sums[kPack] = {};
  for (int64_t first = args.rows * blockIdx.y / args.parts + warp; first < end; first += kInFlight * kWarps) {
    Pack<T> packs[kInFlight];
    int labels[kInFlight];
    float normalizers[kInFlight];
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      const int64_t row = min(first + r * kWarps, end - 1);
      packs[r] = load_pack(logits + row * args.columns, column, first + r * kWarps < end ? args.columns : 0, aligned);
      labels[r] = args.labels[row], normalizers[r] = args.of_rows[row].log_normalizer;
    }
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      const int64_t row = first + r * kWarps;
      if (row >= end) break;
      const int live = labels[r] < 0 ? 0 : classes;
      float gradient[kPack];
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float probability = exponential<T>(float(packs[r].at[i]) - normalizers[r]);
        gradient[i] = column + i < live ? (probability - float(column + i == labels[r])) * scale : 0.f;
        sums[i] += gradient[i];
      }
      store_pack(logits + row * args.columns, column, args.columns, aligned, narrow<T>(gradient));
    }
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) of_warp[warp][i][lane] = sums[i];
  __syncthreads();
  float total = 0;
  for (int w = 0; w < kWarps; ++w) total += of_warp[w][warp][lane];
  if (column + warp < args.columns) args.partials[blockIdx.y * args.columns + column + warp] = total;
}

}  // namespace

void CrossEntropy::on_cuda(const Gpu& gpu) const {
  dispatch_up_to_fp32(logits.type, [&](auto tag) {
    dispatch_flag(columns % kPack == 0, [&](auto aligned) {
      if (rows) score_rows<typename decltype(tag)::type, aligned.value><<<rows, kThreads, 0, gpu.stream>>>(*this);
    });
  });
  total_score<<<1, 1024, 0, gpu.stream>>>(*this);
  check_launch("cross-entropy");
}

void CrossEntropyGradient::on_cuda(const Gpu& gpu) const {
  static_assert(kWarps == kPack, "each warp finishes one element of every pack");
  dispatch_up_to_fp32(logits.type, [&](auto tag) {
    dispatch_flag(columns % kPack == 0, [&](auto aligned) {
      const dim3 grid(ceil_div(columns, 32 * kPack), parts);
      logit_gradients<typename decltype(tag)::type, aligned.value><<<grid, kThreads, 0, gpu.stream>>>(*this);
    });
  });
  check_launch("cross-entropy gradient");
}

}  // namespace engine::kernels
