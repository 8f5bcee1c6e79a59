#include "cuda/norm_rows.cuh"

namespace engine::kernels {
namespace {

using namespace norm;

// With the longest narrow rows, the registers hold either all three column sums or the next row's bypass.
template <class P>
constexpr bool kCrowded = P::kNarrow && P::kSpan == kNormWarpColumns;

template <class P>
constexpr int kBlocks = P::kNarrow && has_short_rows(P::kSpan, sizeof(typename P::Sum)) ? 2 : 1;

// Adds up the block's warps.
template <class P>
__device__ void write_partial(const P& place, const typename P::Floats (&sums)[P::kPieces], float* into) {
  if constexpr (P::kNarrow) {
    __shared__ typename P::Table of_warp[kWarps];
    __syncthreads();
    UNROLLED(p, P::kPieces)
      UNROLLED(q, P::kQuads) {
        const float* four = sums[p] + 4 * q;
        of_warp[place.warp()][q][p * 32 + place.lane()] = {four[0], four[1], four[2], four[3]};
      }
    __syncthreads();
    if (4 * threadIdx.x >= place.columns) return;
    float4 total = {};
    UNROLLED(warp, kWarps) {
      const float4 four = of_warp[warp][threadIdx.x % P::kQuads][threadIdx.x / P::kQuads];
      total.x += four.x, total.y += four.y, total.z += four.z, total.w += four.w;
    }
    reinterpret_cast<float4*>(into)[threadIdx.x] = total;
  } else {
    UNROLLED(p, P::kPieces)
      UNROLLED(i, P::kWidth)
        if (place.holds(p, i)) into[place.column(p) + i] = sums[p][i];
  }
}

// Without `biases`, the only column sum is the scale's.
template <class P, bool biases>
__global__ void __launch_bounds__(P::kThreads, kBlocks<P>) norm_backward(const NormBackward args) {
  using T = typename P::T;
  using Sum = typename P::Sum;
  using Floats = typename P::Floats;
  constexpr int kPieces = P::kPieces, kWidth = P::kWidth, kSums = biases ? NormBackward::kSums : 1;
  constexpr bool early_bypass = P::kNarrow && !(kCrowded<P> && biases);
  const P place{int(args.rows), int(args.columns)};
  typename P::template Stored<T> d_output = {};
  typename P::template Stored<Sum> source = {}, bypass = {};
  RowStatistics next_statistics{0, 1};
  const auto load = [&](int row) {
    place.load(args.d_output, row, d_output), place.load(args.source, row, source);
    if (args.source && row >= 0) next_statistics = args.statistics[row];
  };
  await_earlier_kernels();
  int row = place.first_row();
  load(row);
  if constexpr (early_bypass) place.load(args.d_bypass, row, bypass);
  const uint64_t key = args.dropout.key ? *args.dropout.key : 0;
  __shared__ typename P::Table tables[3];
  const Parameter<P> scales(place, args.scale, tables[0]), shifts(place, args.shift, tables[1]);
  const Parameter<P, true> inverse_scales(place, args.scale, tables[2]);
  __syncthreads();

  Floats sums[kSums][kPieces] = {};
  for (; row >= 0; row = place.next_row(row)) {
    const uint32_t drawn = place.draw(args.dropout, key, row);
    const RowStatistics statistics = next_statistics;
    Floats d[kPieces], normalised[kPieces];
    UNROLLED(p, kPieces)
      UNROLLED(i, kWidth) d[p][i] = d_output[p][i];
    if (args.inverted) {
      const float bound = sqrtf(float(place.columns));
      UNROLLED(p, kPieces) {
        Floats shift, inverse_scale;
        shifts.get(p, shift), inverse_scales.get(p, inverse_scale);
        UNROLLED(i, kWidth) normalised[p][i] = bounded_inverse(source[p][i], shift[i], inverse_scale[i], bound);
      }
    } else {
      UNROLLED(p, kPieces)
        UNROLLED(i, kWidth) normalised[p][i] = (source[p][i] - statistics.mean) * statistics.inverse_deviation;
    }
    load(place.next_row(row));

    if (args.source) {
      float means[kPieces] = {}, slopes[kPieces] = {};
      UNROLLED(p, kPieces) {
        Floats scale;
        scales.get(p, scale);
        UNROLLED(i, kWidth) {
          sums[NormBackward::kScale][p][i] += d[p][i] * normalised[p][i];
          if constexpr (biases) sums[NormBackward::kShift][p][i] += d[p][i];
          d[p][i] = __fmul_rn(d[p][i], scale[i]);  // never fused into the subtraction below, which must cancel it
          means[p] += d[p][i], slopes[p] += d[p][i] * normalised[p][i];
        }
      }
      const float row_mean = place.row_mean(means), mean = args.centered ? row_mean : 0.f;
      const float slope = place.row_mean(slopes);
      UNROLLED(p, kPieces)
        UNROLLED(i, kWidth) d[p][i] = (d[p][i] - mean - normalised[p][i] * slope) * statistics.inverse_deviation;
    }
    if (args.d_bypass) {
      typename P::template Stored<Sum> late = {};
      if constexpr (!early_bypass) place.load(args.d_bypass, row, late);
      UNROLLED(p, kPieces)
        UNROLLED(i, kWidth) d[p][i] += early_bypass ? bypass[p][i] : late[p][i];
      if constexpr (early_bypass) place.load(args.d_bypass, place.next_row(row), bypass);
    }
    UNROLLED(p, kPieces) {
      place.template store<Sum>(args.d_sum, row, p, d[p]);
      const uint32_t keep = place.keep_bits(drawn, p);
      UNROLLED(i, kWidth) {
        d[p][i] = keep & 1 << i ? d[p][i] * args.dropout.scale : 0.f;
        if constexpr (biases) sums[NormBackward::kInput][p][i] += d[p][i];
      }
      place.template store<T>(args.d_input, row, p, d[p]);
    }
    place.template store<Fp8Format::e5m2>(args.fp8, row, d);
  }
  UNROLLED(s, kSums)
    if (s < args.sums) write_partial(place, sums[s], args.partials + (blockIdx.x * args.sums + s) * args.columns);
}

}  // namespace

void NormBackward::on_cuda(const Gpu& gpu) const {
  dispatch_place(*this, [&](auto tag, int threads) {
    using P = typename decltype(tag)::type;
    const auto kernel = sums > 1 ? norm_backward<P, true> : norm_backward<P, !kCrowded<P>>;
    launch_early("norm_backward", kernel, parts, threads, 0, gpu, *this);
  });
}

}  // namespace engine::kernels
