// Each matrix crosses the memory bus once. The kernels stay resident, and ask for their next row as soon as they have
// widened this one, so that loads are in flight throughout.
#include "cuda/norm_rows.cuh"

namespace engine::kernels {
namespace {

using namespace norm;

constexpr int kForwardBlocks = 2;  // to a multiprocessor

template <class T, bool narrow_rows, int most_threads>
__global__ void __launch_bounds__(most_threads, narrow_rows && sizeof(T) == 2 ? kForwardBlocks : 1)
    norm_forward(const NormForward args) {
  const Place<T, narrow_rows> place{int(args.rows), int(args.columns)};
  Stored<T> input{}, residual{};
  int row = place.first_row();
  place.load(args.input, row, input), place.load(args.residual, row, residual);
  const uint64_t key = args.dropout.key ? *args.dropout.key : 0;
  __shared__ Table<narrow_rows> tables[2];
  const Parameter<T, narrow_rows> scales(place, args.scale, tables[0]), shifts(place, args.shift, tables[1]);
  __syncthreads();

  for (; row >= 0; row = place.next_row(row)) {
    const uint32_t drawn = place.draw(args.dropout, key, row);
    Floats x[kPacks];
    UNROLLED(p, kPacks) {
      const uint32_t keep = place.keep_bits(drawn, p);
      UNROLLED(i, kPack)
        x[p][i] = keep & 1 << i ? fmaf(input(p, i), args.dropout.scale, residual(p, i)) : residual(p, i);
    }
    place.load(args.input, place.next_row(row), input), place.load(args.residual, place.next_row(row), residual);

    float totals[kPacks] = {}, squares[kPacks] = {};
    Stored<T> sum;
    UNROLLED(p, kPacks) {
      const Pack<T> rounded = narrow<T>(x[p]);
      place.store(args.sum, row, p, rounded);
      sum.set(p, rounded);
      UNROLLED(i, kPack) totals[p] += x[p][i] = sum(p, i);  // the statistics are those of what backward will read
    }
    if (!args.output) continue;
    const float mean = place.row_mean(totals[0] + totals[1] + totals[2] + totals[3]);
    UNROLLED(p, kPacks)
      UNROLLED(i, kPack) {
        x[p][i] -= mean;
        if (place.holds(p, i)) squares[p] = fmaf(x[p][i], x[p][i], squares[p]);
      }
    const float inverse_deviation =
        rsqrtf(place.row_mean(squares[0] + squares[1] + squares[2] + squares[3]) + args.epsilon);
    if (place.column(0) == 0) args.statistics[row] = {mean, inverse_deviation};
    UNROLLED(p, kPacks) {
      Floats scale, shift;
      scales.get(p, scale), shifts.get(p, shift);
      UNROLLED(i, kPack) x[p][i] = fmaf(x[p][i] * inverse_deviation, scale[i], shift[i]);
      place.store(args.output, row, p, narrow<T>(x[p]));
    }
  }
}

using ColumnSums = Floats[NormBackward::kSums][kPacks];

template <class T, bool narrow_rows>
__device__ void write_partials(const Place<T, narrow_rows>& place, const ColumnSums& sums, float* partials) {
  UNROLLED(s, NormBackward::kSums) {
    float* into = partials + s * place.columns;
    if constexpr (narrow_rows) {
      __shared__ Table<true> of_warp[kWarps];
      __syncthreads();
      UNROLLED(p, kPacks)
        UNROLLED(half, 2) {
          const float* four = sums[s][p] + 4 * half;
          of_warp[place.warp()][half][p * 32 + place.lane()] = {four[0], four[1], four[2], four[3]};
        }
      __syncthreads();
      float4 total = {};
      UNROLLED(warp, kWarps) {
        const float4 four = of_warp[warp][threadIdx.x % 2][threadIdx.x / 2];
        total.x += four.x, total.y += four.y, total.z += four.z, total.w += four.w;
      }
      if (4 * threadIdx.x < place.columns) reinterpret_cast<float4*>(into)[threadIdx.x] = total;
    } else {
      UNROLLED(p, kPacks) store_pack(into, place.column(p), place.columns, false, narrow<float>(sums[s][p]));
    }
  }
}

template <class T, bool narrow_rows, int most_threads>
__global__ void __launch_bounds__(most_threads) norm_backward(const NormBackward args) {
  const Place<T, narrow_rows> place{int(args.rows), int(args.columns)};
  Stored<T> d_output{}, source{};
  RowStatistics next_statistics{0, 1};
  const auto load = [&](int row) {
    place.load(args.d_output, row, d_output), place.load(args.source, row, source);
    if (args.source && row >= 0) next_statistics = args.statistics[row];
  };
  int row = place.first_row();
  load(row);
  const uint64_t key = args.dropout.key ? *args.dropout.key : 0;
  __shared__ Table<narrow_rows> tables[3];
  const Parameter<T, narrow_rows> scales(place, args.scale, tables[0]), shifts(place, args.shift, tables[1]);
  const Parameter<T, narrow_rows, true> inverse_scales(place, args.scale, tables[2]);
  __syncthreads();

  ColumnSums sums = {};
  for (; row >= 0; row = place.next_row(row)) {
    const uint32_t drawn = place.draw(args.dropout, key, row);
    const RowStatistics statistics = next_statistics;
    Floats d[kPacks], normalised[kPacks];
    UNROLLED(p, kPacks)
      UNROLLED(i, kPack) d[p][i] = d_output(p, i);
    if (args.inverted) {
      const float bound = sqrtf(float(place.columns));
      UNROLLED(p, kPacks) {
        Floats shift, inverse_scale;
        shifts.get(p, shift), inverse_scales.get(p, inverse_scale);
        UNROLLED(i, kPack) normalised[p][i] = bounded_inverse(source(p, i), shift[i], inverse_scale[i], bound);
      }
    } else {
      UNROLLED(p, kPacks)
        UNROLLED(i, kPack) normalised[p][i] = (source(p, i) - statistics.mean) * statistics.inverse_deviation;
    }
    load(place.next_row(row));

    if (args.source) {
      float means[kPacks] = {}, slopes[kPacks] = {};
      UNROLLED(p, kPacks) {
        Floats scale;
        scales.get(p, scale);
        UNROLLED(i, kPack) {
          sums[NormBackward::kScale][p][i] += d[p][i] * normalised[p][i];
          sums[NormBackward::kShift][p][i] += d[p][i];
          d[p][i] = __fmul_rn(d[p][i], scale[i]);  // never fused into the subtraction below, which must cancel it
          means[p] += d[p][i], slopes[p] += d[p][i] * normalised[p][i];
        }
      }
      const float mean = place.row_mean(means[0] + means[1] + means[2] + means[3]);
      const float slope = place.row_mean(slopes[0] + slopes[1] + slopes[2] + slopes[3]);
      UNROLLED(p, kPacks)
        UNROLLED(i, kPack) d[p][i] = (d[p][i] - mean - normalised[p][i] * slope) * statistics.inverse_deviation;
    }
    if (args.d_bypass) {
      Stored<T> bypass{};
      place.load(args.d_bypass, row, bypass);
      UNROLLED(p, kPacks)
        UNROLLED(i, kPack) d[p][i] += bypass(p, i);
    }
    UNROLLED(p, kPacks) {
      place.store(args.d_sum, row, p, narrow<T>(d[p]));
      const uint32_t keep = place.keep_bits(drawn, p);
      UNROLLED(i, kPack)
        sums[NormBackward::kInput][p][i] += d[p][i] = keep & 1 << i ? d[p][i] * args.dropout.scale : 0.f;
      place.store(args.d_input, row, p, narrow<T>(d[p]));
    }
  }
  write_partials(place, sums, args.partials + blockIdx.x * NormBackward::kSums * args.columns);
}

}  // namespace

void NormForward::on_cuda(const Gpu& gpu) const {
  dispatch_width(type, columns, [&](auto tag, auto narrow_rows, auto most_threads, int threads) {
    const int resident = gpu.multiprocessors * std::max(1, kForwardBlocks * kWarps * 32 / threads);
    const int blocks = std::min<int64_t>(narrow_rows.value ? ceil_div(rows, kWarps) : rows, resident);
    norm_forward<typename decltype(tag)::type, narrow_rows.value, most_threads.value>
        <<<blocks, threads, 0, gpu.stream>>>(*this);
  });
  check_launch("norm_forward");
}

void NormBackward::on_cuda(const Gpu& gpu) const {
  dispatch_width(type, columns, [&](auto tag, auto narrow_rows, auto most_threads, int threads) {
    norm_backward<typename decltype(tag)::type, narrow_rows.value, most_threads.value>
        <<<parts, threads, 0, gpu.stream>>>(*this);
  });
  check_launch("norm_backward");
}

}  // namespace engine::kernels
