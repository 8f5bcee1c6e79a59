#include "cuda/sm90/attention_grouped.cuh"

namespace engine::sm90::grouped {
namespace {

// Its length is 0 where the batch has fewer runs than the grid has room for.
__device__ __forceinline__ Item item_of_block(const Plan& plan, int heads) {
  const int run = blockIdx.x / heads;
  return uniform(Item{run < plan.runs ? plan.list[run] : Run{}, int(blockIdx.x % heads)});
}

// Those of a thread's two queries.
struct RowStatistics {
  float log_sum_exp[2], row_dot[2];
};

// Waits for the block's own rows, and leaves their statistics for the kernel of the keys too.
template <class T>
__device__ __forceinline__ RowStatistics find_statistics(const Parameters& p, Shared& shared, const Item& item,
                                                         int warp) {
  const float* given = p.args.log_sum_exp + int64_t(item.head) * p.args.problem.sequences.tokens + item.first_token;
  const int first = 16 * warp + lane() / 4;
  RowStatistics own;
  UNROLLED(half, 2) {
    const int query = item.first_row + first + 8 * half;
    own.log_sum_exp[half] = query < item.length ? given[query] * kLog2e : INFINITY;
  }
  shared.own_full.wait(0);
  const float2 dots = matching_dots<T>(shared.output, shared.own.of_d_weights, warp);
  Statistics& kept = p.statistics[p.place_of(item, item.head)];
  UNROLLED(half, 2) {
    own.row_dot[half] = __shfl_sync(cuda::kWholeWarp, half ? dots.y : dots.x, lane() / 8, 4);
    if (lane() % 4 != 0) continue;
    kept.log_sum_exp[first + 8 * half] = own.log_sum_exp[half];
    kept.row_dot[first + 8 * half] = own.row_dot[half];
  }
  return own;
}

// Adds the biases of the tile's keys, which hides those past the end too.
__device__ __forceinline__ void add_key_biases(Accumulator& scores, const kernels::AttentionProblem& problem,
                                               const Item& item, int key) {
  if (!problem.bias.values.data && key + kSide <= item.length) return;
  const float biases[] = {key_bias(problem, item, key + lane()), key_bias(problem, item, key + 32 + lane())};
  UNROLLED(i, 32) {
    if (Accumulator::half(i)) continue;
    const float bias = __shfl_sync(cuda::kWholeWarp, biases[i / 16], Accumulator::column(i) % 32 + lane() % 4 * 2);
    scores.at[i] += bias, scores.at[i + 2] += bias;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) hopper_query_gradients(const __grid_constant__ Parameters p) {
  extern __shared__ Tile memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const kernels::AttentionProblem& problem = p.args.problem;
  const Item item = item_of_block(*p.work.plan, problem.heads);
  if (item.length == 0) return;
  shared.init();
  const Range keys = problem.band.keys_of(item.first_row, kSide, item.length).aligned(kSide);
  const int warp = warp_index(), steps = (keys.size() + kSide - 1) / kSide, key_head = problem.key_head(item.head);
  const auto load = [&](int step, Factors& into, Barrier& full) {
    full.arrive_expecting(sizeof(Factors));
    p.qkv.load(into.of_scores, item.span(), keys.begin + step * kSide, key_head, full);
    p.qkv.load(into.of_d_weights, item.span(), keys.begin + step * kSide, key_head + problem.kv_heads, full);
  };
  if (warp == 0) {
    shared.own_full.arrive_expecting(sizeof(Factors) + sizeof(Rows));
    p.qkv.load(shared.own.of_scores, item.span(), item.first_row, item.head, shared.own_full);
    p.d_output.load(shared.own.of_d_weights, item.span(), item.first_row, item.head, shared.own_full);
    p.output.load(shared.output, item.span(), item.first_row, item.head, shared.own_full);
    UNROLLED(step, kStages) request(p, shared, item, item.head, step, steps, load);
  }
  const RowStatistics own = find_statistics<T>(p, shared, item, warp);

  Strips<kStrips> d_q;
  d_q.clear();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int key = keys.begin + step * kSide;
    const Factors& passing = shared.await(step);
    Accumulator scores, d_weights;
    start_scores<T>(scores, d_weights, shared.own, passing);
    wait_products<1>(scores);
    add_key_biases(scores, problem, item, key);
    hide_outside(problem.band, key - item.first_row - 16 * warp, scores);
    UNROLLED(i, 32)
      scores.at[i] = exp2_fast(fmaf(scores.at[i], problem.scale * kLog2e, -own.log_sum_exp[Accumulator::half(i)]));
    // This returns at once, but it keeps ptxas from moving the exponentials behind the wait for dP.
    scores.pin(), shared.await(step);
    wait_products(d_weights);
    UNROLLED(i, 32) d_weights.at[i] = scores.at[i] * (d_weights.at[i] - own.row_dot[Accumulator::half(i)]);
    Operand d_scores = rounded<T>(d_weights);
    d_scores.pin(), d_q.pin();
    begin_products();
    add_product<T>(d_q, d_scores, passing.of_scores);
    commit_products();
    wait_products(d_q, d_scores);
    __syncthreads();
    if (warp == 0) request(p, shared, item, item.head, step + kStages, steps, load);
  }
  RowWriter<T>(p, shared, item, warp).finish(d_q, 0, steps);
}

// Its item's head counts among those of K.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) hopper_key_gradients(const __grid_constant__ Parameters p) {
  extern __shared__ Tile memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const kernels::AttentionProblem& problem = p.args.problem;
  Item item = item_of_block(*p.work.plan, problem.kv_heads);
  if (item.length == 0) return;
  shared.init();
  // The plan starts with a sequence's last rows, and it is the first keys that a causal attention sees most.
  item.first_row = (item.length - 1) / kSide * kSide - item.first_row;
  const Range queries = problem.band.queries_of(item.first_row, kSide, item.length).aligned(kSide);
  const int warp = warp_index(), tiles = (queries.size() + kSide - 1) / kSide, steps = tiles * problem.group_size();
  const int key = item.first_row + 16 * warp, key_head = problem.heads + item.head;
  const int first_head = item.head * problem.group_size();
  const auto load = [&](int step, Factors& into, Barrier& full) {
    const Run run{item.sequence, item.first_token, item.length, queries.begin + step % tiles * kSide};
    const int head = first_head + step / tiles;
    full.arrive_expecting(sizeof(Factors) + sizeof(Statistics));
    p.qkv.load(into.of_scores, run.span(), run.first_row, head, full);
    p.d_output.load(into.of_d_weights, run.span(), run.first_row, head, full);
    copy_in(shared.statistics[step % kStages], p.statistics[p.place_of(run, head)], full);
  };
  if (warp == 0) {
    shared.own_full.arrive_expecting(sizeof(Factors));
    p.qkv.load(shared.own.of_scores, item.span(), item.first_row, key_head, shared.own_full);
    p.qkv.load(shared.own.of_d_weights, item.span(), item.first_row, key_head + problem.kv_heads, shared.own_full);
    UNROLLED(step, kStages) request(p, shared, item, key_head, step, steps, load);
  }
  Strips<kStrips> d_k, d_v;
  d_k.clear(), d_v.clear();
  shared.own_full.wait(0);

#pragma unroll 1
  for (int step = 0, head = first_head; step < steps; ++head) {
    const KeyBias bias(problem, {item, head}, key);
#pragma unroll 1
    for (int query = queries.begin; query < queries.end; query += kSide, ++step) {
      const Factors& passing = shared.await(step);
      const Statistics& statistics = shared.statistics[step % kStages];
      const ByQuery::Own log_sum_exp = statistics.log_sum_exp.own();
      Accumulator scores, d_weights;
      start_scores<T>(scores, d_weights, shared.own, passing);
      wait_products<1>(scores);
      bias.add_to(scores);
      hide_outside(problem.band.transposed(), query - key, scores);
      exponentiate(scores, problem.scale, log_sum_exp);
      const ByQuery::Own row_dot = statistics.row_dot.own();
      scores.pin(), shared.await(step);
      wait_products(d_weights);
      UNROLLED(i, 32) d_weights.at[i] = scores.at[i] * (d_weights.at[i] - row_dot.of_element(i));
      Operand weights = rounded<T>(scores), d_scores = rounded<T>(d_weights);
      weights.pin(), d_scores.pin(), d_k.pin(), d_v.pin();
      begin_products();
      add_product<T>(d_v, weights, passing.of_d_weights);
      add_product<T>(d_k, d_scores, passing.of_scores);
      commit_products();
      wait_products(d_k, d_v, weights, d_scores);
      __syncthreads();
      if (warp == 0) request(p, shared, item, key_head, step + kStages, steps, load);
    }
  }
  const RowWriter<T> writer(p, shared, item, warp);
  writer.write(d_v, key_head + problem.kv_heads, 1);
  writer.finish(d_k, 1, steps);
}

Work work_of(const kernels::AttentionProblem& problem, void* scratch = nullptr) {
  return {problem.sequences, problem.heads, kSide, static_cast<Plan*>(scratch)};
}

}  // namespace
}  // namespace engine::sm90::grouped

namespace engine::kernels {

using namespace sm90;
using namespace sm90::grouped;

int64_t HopperGroupedAttentionBackward::parts() const { return work_of(args.problem).most_runs() * args.problem.heads; }

// It holds the plan and the statistics.
int64_t HopperGroupedAttentionBackward::scratch_bytes() const {
  return work_of(args.problem).plan_bytes() + parts() * sizeof(Statistics);
}

void HopperGroupedAttentionBackward::on_cuda(const Gpu& gpu) const {
  const AttentionProblem& problem = args.problem;
  const Work work = work_of(problem, scratch);
  const int64_t partial_bytes = scale_partials ? parts() * 2 * problem.head_size * sizeof(float) : 0;
  make_plan(work, {scale_partials, partial_bytes}, {}, gpu);
  const Parameters parameters{
      GradientParameters::of(*this, work),
      tiles_of(problem, args.output),
      TileSource(unnormed ? unnormed : problem.qkv, problem.sequences.tokens, problem.qk_heads(), problem.head_size),
      norm,
      reinterpret_cast<Statistics*>(static_cast<char*>(scratch) + work.plan_bytes()),
      scale_partials};
  cuda::dispatch_half(problem.type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch<Shared, hopper_query_gradients<T>>(parts(), kThreads, parameters, gpu);
    launch<Shared, hopper_key_gradients<T>>(work.most_runs() * problem.kv_heads, kThreads, parameters, gpu);
  });
}

}  // namespace engine::kernels
