#include "cuda/norm_rows.cuh"

namespace engine::kernels {
namespace {

using namespace norm;

// The blocks of a multiprocessor. Shorter rows take fewer registers, and need more warps to keep the bus busy.
template <class P>
constexpr int kBlocks = !P::kNarrow || sizeof(typename P::T) == 4 ? 1
                        : P::kSpan == kNormShortColumns           ? 3
                                                                  : 2;

template <class P, bool fp8>
__global__ void __launch_bounds__(P::kThreads, kBlocks<P>) norm_forward(const NormForward args) {
  using T = typename P::T;
  using Sum = typename P::Sum;
  const P place{int(args.rows), int(args.columns)};
  typename P::template Stored<T> input = {};
  typename P::template Stored<Sum> residual = {};
  await_earlier_kernels();
  int row = place.first_row();
  place.load(args.input, row, input), place.load(args.residual, row, residual);
  const uint64_t key = args.dropout.key ? *args.dropout.key : 0;
  __shared__ typename P::Table tables[2];
  const Parameter<P> scales(place, args.scale, tables[0]), shifts(place, args.shift, tables[1]);
  __syncthreads();

  for (; row >= 0; row = place.next_row(row)) {
    const uint32_t drawn = place.draw(args.dropout, key, row);
    typename P::Floats x[P::kPieces];
    UNROLLED(p, P::kPieces) {
      const uint32_t keep = place.keep_bits(drawn, p);
      UNROLLED(i, P::kWidth)
        x[p][i] = keep & 1 << i ? fmaf(input[p][i], args.dropout.scale, residual[p][i]) : residual[p][i];
    }
    place.load(args.input, place.next_row(row), input), place.load(args.residual, place.next_row(row), residual);

    float totals[P::kPieces] = {}, squares[P::kPieces] = {};
    UNROLLED(p, P::kPieces) {
      const auto sum = place.template store<Sum>(args.sum, row, p, x[p]);
      UNROLLED(i, P::kWidth) totals[p] += x[p][i] = sum[i];  // the statistics are those of what backward will read
    }
    if (!args.statistics) continue;
    const float mean = args.centered ? place.row_mean(totals) : 0.f;
    UNROLLED(p, P::kPieces)
      UNROLLED(i, P::kWidth) {
        x[p][i] -= mean;
        if (place.holds(p, i)) squares[p] = fmaf(x[p][i], x[p][i], squares[p]);
      }
    const float inverse_deviation = rsqrtf(place.row_mean(squares) + args.epsilon);
    if (place.column(0) == 0) args.statistics[row] = {mean, inverse_deviation};
    UNROLLED(p, P::kPieces) {
      typename P::Floats scale, shift;
      scales.get(p, scale), shifts.get(p, shift);
      UNROLLED(i, P::kWidth) x[p][i] = fmaf(x[p][i] * inverse_deviation, scale[i], shift[i]);
      const auto output = place.template store<T>(args.output, row, p, x[p]);
      if (fp8 && args.output)
        UNROLLED(i, P::kWidth) x[p][i] = output[i];  // the very bytes that a pass over it would give
    }
    if constexpr (fp8) place.template store<Fp8Format::e4m3>(args.fp8, row, x);
  }
}

}  // namespace

void NormForward::on_cuda(const Gpu& gpu) const {
  dispatch_place(*this, [&](auto tag, int threads) {
    using P = typename decltype(tag)::type;
    const int resident = gpu.multiprocessors * std::max(1, std::max(kBlocks<P>, 2) * kWarps * 32 / threads);
    const int blocks = std::min<int64_t>(P::kNarrow ? ceil_div(rows, kWarps) : rows, resident);
    const auto kernel = fp8.bytes ? norm_forward<P, P::kWritesFp8> : norm_forward<P, false>;
    launch_early("norm_forward", kernel, blocks, threads, 0, gpu, *this);
  });
}

}  // namespace engine::kernels
