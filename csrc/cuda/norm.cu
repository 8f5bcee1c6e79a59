// A row lives in registers, so each matrix crosses the memory bus once. A warp holds 1024 columns of it, as four packs
// a lane. Up to that width, and aligned, each warp of a block has rows of its own; otherwise a block shares one.
#include "cuda/common.cuh"
#include "kernels/norm.h"

namespace engine::kernels {
namespace {

using namespace cuda;

constexpr int kPacks = kNormWarpColumns / (32 * kPack);
constexpr int kWarps = 8;

// A thread's place in its row.
template <class T, bool narrow_rows>
struct Place {
  int columns;
  bool all_aligned;

  __device__ int lane() const { return threadIdx.x % 32; }
  __device__ int warp() const { return threadIdx.x / 32; }
  __device__ bool aligned() const { return narrow_rows || all_aligned; }
  __device__ int64_t first_row() const { return narrow_rows ? int64_t(blockIdx.x) * kWarps + warp() : blockIdx.x; }
  __device__ int64_t row_step() const { return narrow_rows ? gridDim.x * kWarps : gridDim.x; }
  __device__ int column(int pack) const {
    return (narrow_rows ? 0 : warp() * kNormWarpColumns) + (pack * 32 + lane()) * kPack;
  }
  __device__ bool holds(int pack, int i) const { return column(pack) + (narrow_rows ? 0 : i) < columns; }

  __device__ void load(const void* matrix, int64_t row, Pack<T> (&packs)[kPacks]) const {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      packs[p] = load_pack(static_cast<const T*>(matrix) + row * columns, column(p), matrix ? columns : 0, aligned());
    }
  }
  __device__ void store(void* matrix, int64_t row, int pack, const Pack<T>& values) const {
    if (matrix) store_pack(static_cast<T*>(matrix) + row * columns, column(pack), columns, aligned(), values);
  }
  __device__ Pack<float> parameter(const Values& vector, int pack) const {
    if (vector.type == Type::fp32)
      return load_pack(static_cast<const float*>(vector.data), column(pack), columns, aligned());
    const Pack<T> stored = load_pack(static_cast<const T*>(vector.data), column(pack), columns, aligned());
    Pack<float> wide;
#pragma unroll
    for (int i = 0; i < kPack; ++i) wide.at[i] = float(stored.at[i]);
    return wide;
  }

  // Each lane draws one of the warp's 32 words, and fetches a pack's eight bits from the lane that drew them.
  __device__ uint32_t draw(const Dropout& dropout, int64_t row) const {
    return dropout.key ? hidden_keep_word(dropout, *dropout.key, row, narrow_rows ? lane() : threadIdx.x) : ~0u;
  }
  __device__ uint32_t keep_bits(uint32_t drawn, int pack) const {
    return __shfl_sync(kWholeWarp, drawn, pack * 8 + lane() / 4) >> lane() % 4 * 8;
  }

  __device__ float row_mean(float value) const {
    value = warp_sum(value);
    if constexpr (!narrow_rows) {
      __shared__ float of_warp[32];
      __syncthreads();
      if (lane() == 0) of_warp[warp()] = value;
      __syncthreads();
      value = warp_sum(lane() < blockDim.x / 32 ? of_warp[lane()] : 0.f);
    }
    return value / columns;
  }
};

template <class T, bool narrow_rows, int most_threads>
__global__ void __launch_bounds__(most_threads) norm_forward(const NormForward args, bool aligned) {
  const Place<T, narrow_rows> place{int(args.columns), aligned};
  const int64_t row = place.first_row();
  if (row >= args.rows) return;
  Pack<T> x[kPacks], residual[kPacks];
  place.load(args.input, row, x);
  place.load(args.residual, row, residual);
  const uint32_t drawn = place.draw(args.dropout, row);

  float total = 0;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const uint32_t keep = place.keep_bits(drawn, p);
    float sum[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      sum[i] = fmaf(float(x[p].at[i]), keep >> i & 1 ? args.dropout.scale : 0.f, float(residual[p].at[i]));
    }
    x[p] = narrow<T>(sum);  // the statistics are those of the sum that backward will read
    place.store(args.sum, row, p, x[p]);
#pragma unroll
    for (int i = 0; i < kPack; ++i) total += float(x[p].at[i]);
  }
  if (!args.output) return;

  const float mean = place.row_mean(total);
  float squares = 0;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float centred = float(x[p].at[i]) - mean;
      if (place.holds(p, i)) squares = fmaf(centred, centred, squares);
    }
  }
  const float inverse_deviation = 1 / sqrtf(place.row_mean(squares) + args.epsilon);
  if (place.column(0) == 0) args.statistics[row] = {mean, inverse_deviation};
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const Pack<float> scale = place.parameter(args.scale, p), shift = place.parameter(args.shift, p);
    float y[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      y[i] = fmaf((float(x[p].at[i]) - mean) * inverse_deviation, scale.at[i], shift.at[i]);
    place.store(args.output, row, p, narrow<T>(y));
  }
}

using ColumnSums = Pack<float>[NormBackward::kSums][kPacks];

template <class T, bool narrow_rows>
__device__ void write_partials(const Place<T, narrow_rows>& place, const ColumnSums& sums, float* partials) {
#pragma unroll
  for (int s = 0; s < NormBackward::kSums; ++s, partials += place.columns) {
    if constexpr (narrow_rows) {
      __shared__ Pack<float> of_warp[kWarps][kPacks * 32];
      __syncthreads();
#pragma unroll
      for (int p = 0; p < kPacks; ++p) of_warp[place.warp()][p * 32 + place.lane()] = sums[s][p];
      __syncthreads();
      for (int column = threadIdx.x; column < place.columns; column += kWarps * 32) {
        float total = 0;
#pragma unroll
        for (int w = 0; w < kWarps; ++w) total += of_warp[w][column / kPack].at[column % kPack];
        partials[column] = total;
      }
    } else {
#pragma unroll
      for (int p = 0; p < kPacks; ++p) store_pack(partials, place.column(p), place.columns, false, sums[s][p]);
    }
  }
}

template <class T, bool narrow_rows, int most_threads>
__global__ void __launch_bounds__(most_threads) norm_backward(const NormBackward args, bool aligned) {
  const Place<T, narrow_rows> place{int(args.columns), aligned};
  const float bound = sqrtf(float(args.columns));
  ColumnSums sums = {};
  for (int64_t row = place.first_row(); row < args.rows; row += place.row_step()) {
    Pack<T> d_output[kPacks], source[kPacks], bypass[kPacks];
    place.load(args.d_output, row, d_output);
    place.load(args.source, row, source);
    place.load(args.d_bypass, row, bypass);
    const RowStatistics statistics = args.source ? args.statistics[row] : RowStatistics{0, 1};
    const uint32_t drawn = place.draw(args.dropout, row);

    float d[kPacks][kPack], normalised[kPacks][kPack], mean = 0, slope = 0;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        d[p][i] = float(d_output[p].at[i]);
        normalised[p][i] = (float(source[p].at[i]) - statistics.mean) * statistics.inverse_deviation;
      }
      if (!args.source) continue;
      const Pack<float> scale = place.parameter(args.scale, p);
      if (args.inverted) {
        const Pack<float> shift = place.parameter(args.shift, p);
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          const float inverse_scale = is_invertible(scale.at[i]) ? __fdividef(1.f, scale.at[i]) : 0.f;
          normalised[p][i] = bounded_inverse(float(source[p].at[i]), shift.at[i], inverse_scale, bound);
        }
      }
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        sums[NormBackward::kScale][p].at[i] += d[p][i] * normalised[p][i];
        sums[NormBackward::kShift][p].at[i] += d[p][i];
        d[p][i] = __fmul_rn(d[p][i], scale.at[i]);  // never fused into a later subtraction, which must cancel it
        mean += d[p][i];
        slope += d[p][i] * normalised[p][i];
      }
    }
    mean = place.row_mean(mean), slope = place.row_mean(slope);

#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        d[p][i] = fmaf(d[p][i] - mean - normalised[p][i] * slope, statistics.inverse_deviation, float(bypass[p].at[i]));
      }
      place.store(args.d_sum, row, p, narrow<T>(d[p]));
      const uint32_t keep = place.keep_bits(drawn, p);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        d[p][i] *= keep >> i & 1 ? args.dropout.scale : 0.f;
        sums[NormBackward::kInput][p].at[i] += d[p][i];
      }
      place.store(args.d_input, row, p, narrow<T>(d[p]));
    }
  }
  write_partials(place, sums, args.partials + blockIdx.x * NormBackward::kSums * args.columns);
}

// Calls `launch(type, narrow_rows, most_threads, threads, aligned)`. The op has aligned each tensor's start.
template <class Launch>
void dispatch_width(Type type, int64_t columns, Launch&& launch) {
  const bool aligned = columns % kPack == 0;
  const int threads = 32 * ceil_div(columns, kNormWarpColumns);
  using Few = std::integral_constant<int, kWarps * 32>;
  dispatch_up_to_fp32(type, [&](auto tag) {
    if (aligned && threads == 32) return launch(tag, std::true_type{}, Few{}, Few::value, aligned);
    if (threads <= Few::value) return launch(tag, std::false_type{}, Few{}, threads, aligned);
    launch(tag, std::false_type{}, std::integral_constant<int, 1024>{}, threads, aligned);
  });
}

}  // namespace

void NormForward::on_cuda(const Gpu& gpu) const {
  dispatch_width(type, columns, [&](auto tag, auto narrow_rows, auto most_threads, int threads, bool aligned) {
    norm_forward<typename decltype(tag)::type, narrow_rows.value, most_threads.value>
        <<<narrow_rows.value ? ceil_div(rows, kWarps) : rows, threads, 0, gpu.stream>>>(*this, aligned);
  });
  check_launch("norm_forward");
}

void NormBackward::on_cuda(const Gpu& gpu) const {
  dispatch_width(type, columns, [&](auto tag, auto narrow_rows, auto most_threads, int threads, bool aligned) {
    norm_backward<typename decltype(tag)::type, narrow_rows.value, most_threads.value>
        <<<parts, threads, 0, gpu.stream>>>(*this, aligned);
  });
  check_launch("norm_backward");
}

}  // namespace engine::kernels
