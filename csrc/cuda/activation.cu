#include "cuda/fp8.cuh"
#include "kernels/activation.h"

namespace engine::kernels {
namespace {

using namespace cuda;

constexpr int kWarps = 8;
constexpr int kStrip = 32 * kPack;  // the columns of a block
constexpr int kInFlight = 2;        // the rows that a warp loads before it computes

// A thread's place: one pack of every kWarps-th row in its block's share of the rows. Without `extras` there is no code
// for dropout and FP8, which slows a pass by a tenth even where it does not run.
template <class T, bool aligned, bool extras>
struct Place {
  int64_t column, columns, first_row, end_row;

  __device__ Place(int64_t rows, int64_t columns)
      : column(int64_t(blockIdx.x) * kStrip + threadIdx.x % 32 * kPack),
        columns(columns),
        first_row(rows * blockIdx.y / gridDim.y + threadIdx.x / 32),
        end_row(rows * (blockIdx.y + 1) / gridDim.y) {}

  // Zeros outside the share.
  __device__ Pack<T> load(const Matrix& matrix, int64_t row) const {
    const T* from = static_cast<const T*>(matrix.data) + row * matrix.stride;
    return load_pack(from, column, row < end_row ? columns : 0, aligned);
  }
  __device__ void store(const Matrix& matrix, int64_t row, const Wide<T> (&values)[kPack]) const {
    if (!matrix.data || row >= end_row) return;
    store_pack(static_cast<T*>(matrix.data) + row * matrix.stride, column, columns, aligned, narrow<T>(values));
  }

  static constexpr bool kWritesFp8 = extras && aligned && sizeof(T) == 2;

  __device__ float load(const Fp8Estimate& rounded, int64_t row) const {
    return kWritesFp8 && row < end_row ? estimated_scale(rounded, row) : 0;
  }
  // As the block `block` of `blocks` that lie side by side, rounded from what `store` writes.
  template <Fp8Format format>
  __device__ void store(const Fp8Estimate& rounded, int64_t row, float scale, const Wide<T> (&values)[kPack],
                        int block = 0, int blocks = 1) const {
    if constexpr (kWritesFp8) {
      if (!rounded.bytes || row >= end_row || column >= columns) return;
      const Pack<T> pack = narrow<T>(values);
      float stored[kPack];
      widen<T>(reinterpret_cast<const uint4&>(pack), stored);
      store_estimated<format>(stored, rounded, row, scale, (row * blocks + block) * columns + column);
    }
  }

  // The bits of each row in flight. Four lanes share a word of the mask, so each draws that of one row.
  __device__ void draw(const Dropout& dropout, int64_t row, uint32_t (&keep)[kInFlight]) const {
    if (!extras || !dropout.key) return;
    const uint32_t word = hidden_keep_word(dropout, *dropout.key, row + threadIdx.x % kInFlight * kWarps, column / 32);
    UNROLLED(r, kInFlight) keep[r] = __shfl_sync(kWholeWarp, word, r, 4) >> column % 32;
  }
  // It rounds the values first, as a pass of its own would find them.
  __device__ void drop(const Dropout& dropout, uint32_t keep, Wide<T> (&values)[kPack]) const {
    if (extras && dropout.key) {
      UNROLLED(i, kPack) values[i] = keep & 1 << i ? Wide<T>(T(values[i])) * dropout.scale : 0;
    }
  }
};

template <bool gated, class T>
__device__ __forceinline__ void evaluate(Activation activation, const Pack<T>& x, Wide<T> (&values)[kPack],
                                         Wide<T> (&slopes)[kPack]) {
  with_curve<Wide<T>, gated ? Family::gated : Family::plain>(activation, [&](auto curve) {
    UNROLLED(i, kPack) {
      const auto point = curve(Wide<T>(x.at[i]));
      values[i] = point.value, slopes[i] = point.slope;
    }
  });
}

// As many blocks to a multiprocessor as fit without spilling.
template <class T, bool lean>
constexpr int kForwardBlocks = sizeof(T) == 8           ? 1
                               : sizeof(T) == 2 && lean ? 4
                                                        : 3;

template <class T, bool aligned, bool gated, bool extras>
__global__ void __launch_bounds__(kWarps * 32, kForwardBlocks<T, aligned && !gated>) activate(const Activate args) {
  const Place<T, aligned, extras> place(args.rows, args.columns);
  for (int64_t row = place.first_row; row < place.end_row; row += kInFlight * kWarps) {
    Pack<T> input[kInFlight], up[kInFlight];
    float scale[kInFlight];
    UNROLLED(r, kInFlight) {
      input[r] = place.load(args.input, row + r * kWarps);
      if constexpr (gated) up[r] = place.load(args.up, row + r * kWarps);
      scale[r] = place.load(args.rounded, row + r * kWarps);
    }
    uint32_t keep[kInFlight] = {};
    place.draw(args.dropout, row, keep);
    UNROLLED(r, kInFlight) {
      const int64_t at = row + r * kWarps;
      Wide<T> values[kPack], slopes[kPack];
      evaluate<gated>(args.activation, input[r], values, slopes);
      if constexpr (gated) {
        UNROLLED(i, kPack) values[i] *= Wide<T>(up[r].at[i]);
      } else {
        place.store(args.slope, at, slopes);
      }
      place.drop(args.dropout, keep[r], values);
      place.store(args.output, at, values);
      place.template store<Fp8Format::e4m3>(args.rounded, at, scale[r], values);
    }
  }
}

// Adds up the warps' sums, and writes the block's strip of `into`.
template <class Real>
__device__ void store_strip(const Real (&sums)[kPack], Real* into, int64_t columns) {
  static_assert(kWarps == kPack, "each warp finishes one element of every pack");
  __shared__ Real of_warp[kWarps][kPack][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  __syncthreads();
  UNROLLED(i, kPack) of_warp[warp][i][lane] = sums[i];
  __syncthreads();
  Real total = 0;
  for (int w = 0; w < kWarps; ++w) total += of_warp[w][warp][lane];
  const int64_t column = int64_t(blockIdx.x) * kStrip + lane * kPack + warp;
  if (column < columns) into[column] = total;
}

template <class T, bool aligned, bool gated, bool extras>
__global__ void __launch_bounds__(kWarps * 32, sizeof(T) == 8 ? 1 : 2) activate_backward(const ActivateBackward args) {
  using Real = Wide<T>;
  const Place<T, aligned, extras> place(args.rows, args.columns);
  Real input_sums[kPack] = {}, up_sums[kPack] = {};
  for (int64_t row = place.first_row; row < place.end_row; row += kInFlight * kWarps) {
    Pack<T> d_output[kInFlight], input[kInFlight], up[kInFlight];
    float d_scale[kInFlight], scale[kInFlight];
    UNROLLED(r, kInFlight) {
      d_output[r] = place.load(args.d_output, row + r * kWarps);
      input[r] = place.load(args.input, row + r * kWarps);
      if constexpr (gated) up[r] = place.load(args.up, row + r * kWarps);
      d_scale[r] = place.load(args.rounded_gradients, row + r * kWarps);
      scale[r] = place.load(args.rounded_output, row + r * kWarps);
    }
    uint32_t keep[kInFlight] = {};
    place.draw(args.dropout, row, keep);
    UNROLLED(r, kInFlight) {
      const int64_t at = row + r * kWarps;
      Real d_values[kPack], values[kPack], d_input[kPack], d_up[kPack];
      UNROLLED(i, kPack) d_values[i] = Real(d_output[r].at[i]);
      place.drop(args.dropout, keep[r], d_values);
      if (!gated && args.input_is_slope) {
        UNROLLED(i, kPack) values[i] = 0, d_input[i] = Real(input[r].at[i]);
      } else {
        evaluate<gated>(args.activation, input[r], values, d_input);
      }
      UNROLLED(i, kPack) {
        d_input[i] *= d_values[i];
        if constexpr (gated) {
          d_up[i] = values[i] * d_values[i];
          d_input[i] *= Real(up[r].at[i]);
          values[i] *= Real(up[r].at[i]);
          up_sums[i] += d_up[i];
        }
        input_sums[i] += d_input[i];
      }
      place.store(args.d_input, at, d_input);
      place.template store<Fp8Format::e5m2>(args.rounded_gradients, at, d_scale[r], d_input, 0, gated ? 2 : 1);
      if constexpr (gated) {
        place.store(args.d_up, at, d_up);
        place.template store<Fp8Format::e5m2>(args.rounded_gradients, at, d_scale[r], d_up, 1, 2);
      }
      if (!args.output.data) continue;
      place.drop(args.dropout, keep[r], values);
      place.store(args.output, at, values);
      place.template store<Fp8Format::e4m3>(args.rounded_output, at, scale[r], values);
    }
  }
  if (!args.partials) return;
  Real* partials = static_cast<Real*>(args.partials) + blockIdx.y * args.columns * (gated ? 2 : 1);
  store_strip(input_sums, partials, args.columns);
  if constexpr (gated) store_strip(up_sums, partials + args.columns, args.columns);
}

// Calls `launch(type, aligned, gated, extras)`. One kernel serves all unaligned calls, and all in fp64, which is bound
// by its arithmetic.
template <class Kernel, class Launch>
void dispatch_pass(const Kernel& kernel, std::initializer_list<Matrix> matrices, bool rounds, Launch&& launch) {
  const auto in_packs = [](const Matrix& matrix) { return is_aligned(matrix.data) && matrix.stride % kPack == 0; };
  const bool all_in_packs = kernel.columns % kPack == 0 && std::all_of(matrices.begin(), matrices.end(), in_packs);
  dispatch_flag(is_gated(kernel.activation), [&](auto gated) {
    if (kernel.type == Type::fp64) return launch(Tag<double>{}, std::false_type{}, gated, std::true_type{});
    dispatch_up_to_fp32(kernel.type, [&](auto tag) {
      if (!all_in_packs) return launch(tag, std::false_type{}, gated, std::true_type{});
      dispatch_flag(rounds || kernel.dropout.key, [&](auto extras) { launch(tag, std::true_type{}, gated, extras); });
    });
  });
}

}  // namespace

void Activate::on_cuda(const Gpu& gpu) const {
  const dim3 grid(ceil_div(columns, kStrip), std::min<int64_t>(ceil_div(rows, kInFlight * kWarps), 65535));
  const auto matrices = {input, up, output, slope};
  dispatch_pass(*this, matrices, rounded.bytes, [&](auto tag, auto aligned, auto gated, auto extras) {
    using T = typename decltype(tag)::type;
    activate<T, aligned.value, gated.value, extras.value><<<grid, kWarps * 32, 0, gpu.stream>>>(*this);
  });
  check_launch("activate");
}

void ActivateBackward::on_cuda(const Gpu& gpu) const {
  const dim3 grid(ceil_div(columns, kStrip), parts);
  const bool rounds = rounded_gradients.bytes || rounded_output.bytes;
  const auto matrices = {d_output, input, up, d_input, d_up, output};
  dispatch_pass(*this, matrices, rounds, [&](auto tag, auto aligned, auto gated, auto extras) {
    using T = typename decltype(tag)::type;
    activate_backward<T, aligned.value, gated.value, extras.value><<<grid, kWarps * 32, 0, gpu.stream>>>(*this);
  });
  check_launch("activate_backward");
}

}  // namespace engine::kernels
