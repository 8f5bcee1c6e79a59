// The general attention: fp32 arithmetic on tiles of 64 x 64, for any type, head size and bias. A block owns 64 rows
// and 64 of the head's columns of one result, so nothing is summed across blocks and the order of sums is fixed.
#include "cuda/attention_relative.cuh"

namespace engine::kernels {
namespace {

using namespace general;

template <class T>
__global__ void __launch_bounds__(kThreads, 2) attention_forward(const __grid_constant__ AttentionForward args) {
  __shared__ __align__(16) Tile tiles[2];
  const Block<T> block(args.problem, tiles);
  if (block.first_row >= block.span.length) return;
  const int query = block.first_row + patch_row();
  const Range keys = block.others(false);

  Patch output = {};
  float top[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}, total[4] = {};
  for (int first = keys.begin; first < keys.end; first += kSide) {
    Patch p, factors;
    score_dots(block, p, false, first);
    block.dropout_factors(factors, query, first + patch_column());
    FOR_PATCH(i, j) p[i][j] = block.score(p[i][j], query + i, first + patch_column() + j);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float new_top = fmaxf(top[i], warp_max<16>(fmaxf(fmaxf(p[i][0], p[i][1]), fmaxf(p[i][2], p[i][3]))));
      const float less = new_top == -INFINITY ? 0.f : new_top, decay = expf(top[i] - less);
      top[i] = new_top, total[i] *= decay;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float weight = expf(p[i][j] - less);
        total[i] += weight, output[i][j] *= decay, p[i][j] = weight * factors[i][j];
      }
    }
    block.add_weighted(output, p, block.v(), first);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    total[i] = warp_sum<16>(total[i]);
    if (block.first_column + patch_column() == 0 && query + i < block.span.length) {
      args.log_sum_exp[block.statistic(query + i)] = total[i] == 0 ? INFINITY : top[i] + logf(total[i]);
    }
  }
  FOR_PATCH(i, j) output[i][j] = total[i] == 0 ? 0.f : output[i][j] / total[i];
  block.template store<Fp8Format::e4m3>(output, args.output, args.rounded);
}

// dO . O, with a warp for each token and head.
__global__ void __launch_bounds__(kThreads) attention_row_dots(const __grid_constant__ AttentionBackward args) {
  const AttentionProblem& problem = args.problem;
  const int64_t row = int64_t(blockIdx.x) * (kThreads / 32) + threadIdx.x / 32, token = row / problem.heads;
  if (token >= problem.sequences.tokens) return;
  const float* output = static_cast<const float*>(args.output) + row * problem.head_size;
  const float* d_output = static_cast<const float*>(args.d_output) + row * problem.head_size;
  float sum = 0;
  for (int i = threadIdx.x % 32; i < problem.head_size; i += 32) sum += output[i] * d_output[i];
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) args.row_dots[row % problem.heads * problem.sequences.tokens + token] = sum;
}

// The same as P . dP. Where one key has nearly all of a query's weight, a half-precision O is too coarse to cancel it.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    attention_exact_row_dots(const __grid_constant__ AttentionBackward args) {
  __shared__ __align__(16) Tile tiles[2];
  const Block<T> block(args.problem, tiles);
  const int length = block.span.length, query = block.first_row + patch_row();
  if (block.first_row >= length || block.first_column > 0) return;
  const Range keys = block.others(false);
  float sums[4] = {};
  for (int first = keys.begin; first < keys.end; first += kSide) {
    Patch dots, d_p, factors;
    score_dots(block, dots, false, first);
    block.dots(d_p, block.rows(args.d_output), block.v(), first);
    block.dropout_factors(factors, query, first + patch_column());
    FOR_PATCH(i, j) {
      const float score = block.score(dots[i][j], query + i, first + patch_column() + j);
      sums[i] +=
          expf(score - args.log_sum_exp[block.statistic(min(query + i, length - 1))]) * (d_p[i][j] * factors[i][j]);
    }
  }
  UNROLLED(i, 4) {
    const float sum = warp_sum<16>(sums[i]);
    if (patch_column() == 0 && query + i < length) args.row_dots[block.statistic(query + i)] = sum;
  }
}

// The weights that dropout left and the scaled dS, of the block's rows with the others from `first` on.
template <class T>
__device__ __forceinline__ void differentiate(const AttentionBackward& args, const Block<T>& block, bool of_keys,
                                              int first, Patch& p, Patch& d_s, float* d_scores = nullptr) {
  const AttentionProblem& problem = args.problem;
  const int length = block.span.length, own = block.first_row + patch_row(), other = first + patch_column();
  const Rows<T> v = block.v(), d_output = block.rows(args.d_output);
  Patch factors;
  score_dots(block, p, of_keys, first);
  block.dots(d_s, of_keys ? v : d_output, of_keys ? d_output : v, first);
  block.dropout_factors(factors, of_keys ? other : own, of_keys ? own : other);
  FOR_PATCH(i, j) {
    const int query = of_keys ? other + j : own + i, key = of_keys ? own + i : other + j;
    const int64_t statistic = block.statistic(min(query, length - 1));
    const float probability = expf(block.score(p[i][j], query, key) - args.log_sum_exp[statistic]);
    const float factor = of_keys ? factors[j][i] : factors[i][j];
    const float gradient = block.is_masked(query) ? 0.f : probability * (d_s[i][j] * factor - args.row_dots[statistic]);
    if (d_scores && query < length && key < length) {
      const int64_t side = problem.sequences.max_length, plane = int64_t(block.sequence) * problem.heads + block.head;
      d_scores[(plane * side + query) * side + key] = gradient;
    }
    p[i][j] = probability * factor, d_s[i][j] = gradient * problem.scale;
  }
}

// The block's rows are keys, which gives dK and dV, or queries, which gives dQ and the scores' gradient.
template <class T, bool of_keys>
__global__ void __launch_bounds__(kThreads, 2) attention_backward(const __grid_constant__ AttentionBackward args) {
  __shared__ __align__(16) Tile tiles[2];
  const Block<T> block(args.problem, tiles);
  if (block.first_row >= block.span.length) return;
  const Range others = block.others(of_keys);

  Patch d_own = {}, d_v = {};
  for (int first = others.begin; first < others.end; first += kSide) {
    Patch p, d_s;
    differentiate(args, block, of_keys, first, p, d_s, of_keys || block.first_column ? nullptr : args.d_scores);
    block.add_weighted(d_own, d_s, of_keys ? block.q() : block.k(), first);
    add_position_gradient(block, d_own, d_s, of_keys, first);
    if (of_keys) block.add_weighted(d_v, p, block.rows(args.d_output), first);
  }
  block.template store<Fp8Format::e5m2>(d_own, args.d_qkv, args.rounded, of_keys ? 1 : 0, 3);
  if (of_keys) block.template store<Fp8Format::e5m2>(d_v, args.d_qkv, args.rounded, 2, 3);
}

// A block owns 64 offsets and 64 columns of one partial sum of the position table's gradient. It goes through the
// diagonals of tiles that meet those offsets, in its share of the sequences.
template <class T, bool of_keys>
__global__ void __launch_bounds__(kThreads)
    attention_position_gradient(const __grid_constant__ AttentionBackward args) {
  __shared__ __align__(16) Tile tiles[2];
  const AttentionProblem& problem = args.problem;
  const Distances& distances = problem.relative.distances;
  const int number = int(blockIdx.x) - distances.blocks, strips = ceil_div(problem.head_size, kSide), part = blockIdx.z;
  Block<T> block(problem, tiles, blockIdx.y / strips, blockIdx.y % strips * kSide);
  Patch sums = {};
  for (block.sequence = part; block.sequence < problem.sequences.count; block.sequence += args.relative_parts) {
    block.span = problem.sequences[block.sequence];
    for (block.first_row = 0; block.first_row < block.span.length; block.first_row += kSide) {
      const Range others = block.others(of_keys);
      for (int first = others.begin; first < others.end; first += kSide) {
#pragma unroll 1
        for (int earlier = 0; earlier < 2; ++earlier) {
          if (distances.clamped((first - block.first_row) / kSide - earlier) != number) continue;
          Patch p, d_s;
          differentiate(args, block, of_keys, first, p, d_s);
          rearrange(block, d_s, d_s, [&](const Tile& tile, int i, int j) { return by_offset(tile, j, i, earlier); });
          block.add_weighted(sums, d_s, of_keys ? block.k() : block.q(), block.first_row);
        }
      }
    }
  }
  FOR_PATCH(i, j) {
    const int row = distances.first_row(number, of_keys) + (patch_row() + i) * (of_keys ? 1 : -1);
    const int64_t first = ((int64_t(part) * distances.rows() + row) * 2 + !of_keys) * problem.q_width();
    const int column = block.first_column + patch_column() + j;
    if (column < problem.head_size) args.d_relative[first + block.head * problem.head_size + column] = sums[i][j];
  }
}

unsigned blocks_of(const AttentionProblem& problem) {
  const int64_t blocks = ceil_div(problem.head_size, kSide) * ceil_div(problem.sequences.max_length, kSide) *
                         problem.heads * problem.sequences.count;
  if (blocks > INT32_MAX) throw std::invalid_argument("too many sequences for this max_seqlen; split the batch");
  return blocks;
}

}  // namespace

void AttentionForward::on_cuda(const Gpu& gpu) const {
  dispatch_up_to_fp32(problem.type, [&](auto tag) {
    attention_forward<typename decltype(tag)::type><<<blocks_of(problem), kThreads, 0, gpu.stream>>>(*this);
  });
  check_launch("attention_forward");
}

void AttentionBackward::on_cuda(const Gpu& gpu) const {
  dispatch_up_to_fp32(problem.type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (std::is_same_v<T, float>) {
      const int64_t rows = int64_t(problem.sequences.tokens) * problem.heads;
      attention_row_dots<<<ceil_div(rows, kThreads / 32), kThreads, 0, gpu.stream>>>(*this);
    } else {
      attention_exact_row_dots<T><<<blocks_of(problem), kThreads, 0, gpu.stream>>>(*this);
    }
    attention_backward<T, true><<<blocks_of(problem), kThreads, 0, gpu.stream>>>(*this);
    attention_backward<T, false><<<blocks_of(problem), kThreads, 0, gpu.stream>>>(*this);
    if (!d_relative) return;
    const dim3 blocks(2 * problem.relative.distances.blocks, problem.heads * ceil_div(problem.head_size, kSide),
                      relative_parts);
    attention_position_gradient<T, true><<<blocks, kThreads, 0, gpu.stream>>>(*this);
    attention_position_gradient<T, false><<<blocks, kThreads, 0, gpu.stream>>>(*this);
  });
  check_launch("attention_backward");
}

}  // namespace engine::kernels
