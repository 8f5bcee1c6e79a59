#include "cuda/sm90/attention_grouped.cuh"

namespace engine::sm90::grouped {
namespace {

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

// It also leaves the statistics of its rows for the kernel of the keys. O passes before the first step.
template <class T>
struct QueryGradients {
  static __device__ __forceinline__ void load(const Parameters& p, TeamTiles& tiles, TeamState& state) {
    const kernels::AttentionProblem& problem = p.args.problem;
    for (Loader loader(p, tiles, state);;) {
      const Item item = loader.next_item();
      const float* given = p.args.log_sum_exp + int64_t(item.head) * problem.sequences.tokens + item.first_token;
      float log_sum_exp[2];
      UNROLLED(half, 2) {
        const int query = item.first_row + 32 * half + lane();
        log_sum_exp[half] = query < item.length ? given[query] * kLog2e : INFINITY;
      }
      loader.await_room();
      UNROLLED(half, 2) state.statistics[0].log_sum_exp[32 * half + lane()] = log_sum_exp[half];
      if (!loader.begin(item, item.head, p.d_output, item.head)) return;
      loader.pass(p.output, item, item.first_row, item.head);
      const Range keys = p.keys_of(item);
      const int key_head = problem.key_head(item.head);
#pragma unroll 1
      for (int key = keys.begin; key < keys.end; key += kSide) {
        loader.pass(p.qkv, item, key, key_head + problem.kv_heads);
        loader.pass(p.qkv, item, key, key_head);
      }
      loader.end(item, item.head);
    }
  }

  // Those of a thread's two queries.
  struct RowStatistics {
    float log_sum_exp[2], row_dot[2];
  };

  static __device__ __forceinline__ RowStatistics find_statistics(Worker& worker, const Item& item) {
    const auto output = worker.take();
    const float2 dots = matching_dots<T>(worker[output], worker.tiles.of_d_weights, worker.warp);
    Statistics& kept = worker.p.statistics[worker.p.place_of(item, item.head)];
    RowStatistics own;
    UNROLLED(half, 2) {
      const int query = 16 * worker.warp + lane_anew() / 4 + 8 * half;
      own.log_sum_exp[half] = worker.state.statistics[0].log_sum_exp[query];
      own.row_dot[half] = __shfl_sync(cuda::kWholeWarp, half ? dots.y : dots.x, lane() / 8, 4);
      if (lane() % 4 == 0) kept.log_sum_exp[query] = own.log_sum_exp[half], kept.row_dot[query] = own.row_dot[half];
    }
    worker.release(output);
    return own;
  }

  __device__ __forceinline__ void operator()(Worker& worker, const Item& item) const {
    const Parameters& p = worker.p;
    const kernels::AttentionProblem& problem = p.args.problem;
    const int query = item.first_row + 16 * worker.warp;
    const Positions positions = p.positions_of(item, query);
    const RowStatistics own = find_statistics(worker, item);
    // In registers, they leave their place to those of the next item.
    const Operands<kStrips> q = held<true>(worker.tiles.of_scores, worker.warp),
                            d_output = held<true>(worker.tiles.of_d_weights, worker.warp);
    worker.release_own();
    const Range keys = p.keys_of(item);
    Strips<kStrips> d_q;
    d_q.clear();
#pragma unroll 1
    for (int key = keys.begin; key < keys.end; key += kSide) {
      const auto v = worker.take(), k = worker.take();
      Accumulator scores, d_weights;
      start_scores<T>(scores, q, worker[k], d_weights, d_output, worker[v]);
      wait_products<1>(scores);
      add_key_biases(scores, problem, item, key);
      hide_outside(problem.band, key - query, scores);
      UNROLLED(i, 32)
        scores.at[i] = exp2_fast(fmaf(scores.at[i], problem.scale * kLog2e, -own.log_sum_exp[Accumulator::half(i)]));
      worker.hold(scores, k);
      wait_products(d_weights);
      worker.release(v);
      UNROLLED(i, 32) d_weights.at[i] = scores.at[i] * (d_weights.at[i] - own.row_dot[Accumulator::half(i)]);
      Operand d_scores = rounded<T>(d_weights);
      d_scores.pin(), d_q.pin();
      begin_products();
      add_product<T>(d_q, d_scores, worker[k]);
      commit_products();
      wait_products(d_q, d_scores);
      worker.release(k);
    }
    RowWriter<T> writer(worker, item);
    writer.write_turned(d_q, positions, 0);
    writer.finish(0);
  }
};

// Its item's head counts among those of K.
template <class T>
struct KeyGradients {
  static __device__ __forceinline__ void load(const Parameters& p, TeamTiles& tiles, TeamState& state) {
    const kernels::AttentionProblem& problem = p.args.problem;
    unsigned step = 0;
    for (Loader loader(p, tiles, state);;) {
      Item item = loader.next_item();
      // The plan starts with a sequence's last rows, and it is the first keys that a causal attention sees most.
      item.first_row = (item.length - 1) / kSide * kSide - item.first_row;
      const int key_head = problem.heads + item.head;
      loader.await_room();
      if (!loader.begin(item, key_head, p.qkv, key_head + problem.kv_heads)) return;
      const Range queries = p.queries_of(item);
#pragma unroll 1
      for (int head = item.head * problem.group_size(); head < (item.head + 1) * problem.group_size(); ++head) {
#pragma unroll 1
        for (int query = queries.begin; query < queries.end; query += kSide, ++step) {
          loader.pass(p.d_output, item, query, head);
          Barrier& full = loader.pass(p.qkv, item, query, head, sizeof(Statistics));
          const Run run{item.sequence, item.first_token, item.length, query};
          copy_in(state.statistics[step % 2], p.statistics[p.place_of(run, head)], full);
        }
      }
      loader.end(item, key_head);
    }
  }

  __device__ __forceinline__ void operator()(Worker& worker, const Item& item) {
    const Parameters& p = worker.p;
    const kernels::AttentionProblem& problem = p.args.problem;
    const int key = item.first_row + 16 * worker.warp;
    const Positions positions = p.positions_of(item, key);
    const Range queries = p.queries_of(item);
    Strips<kStrips> d_k, d_v;
    d_k.clear(), d_v.clear();
#pragma unroll 1
    for (int head = item.head * problem.group_size(); head < (item.head + 1) * problem.group_size(); ++head) {
      const KeyBias bias(problem, {item, head}, key);
#pragma unroll 1
      for (int query = queries.begin; query < queries.end; query += kSide, ++step) {
        const auto d_output = worker.take(), q = worker.take();
        const Statistics& statistics = worker.state.statistics[step % 2];
        Accumulator scores, d_weights;
        start_scores<T>(scores, worker.tiles.of_scores, worker[q], d_weights, worker.tiles.of_d_weights,
                        worker[d_output]);
        const ByQuery::Own log_sum_exp = statistics.log_sum_exp.own();
        wait_products<1>(scores);
        bias.add_to(scores);
        hide_outside(problem.band.transposed(), query - key, scores);
        exponentiate(scores, problem.scale, log_sum_exp);
        const ByQuery::Own row_dot = statistics.row_dot.own();
        worker.hold(scores, q);
        wait_products(d_weights);
        UNROLLED(i, 32) d_weights.at[i] = scores.at[i] * (d_weights.at[i] - row_dot.of_element(i));
        Operand weights = rounded<T>(scores), d_scores = rounded<T>(d_weights);
        weights.pin(), d_scores.pin(), d_k.pin(), d_v.pin();
        begin_products();
        add_product<T>(d_v, weights, worker[d_output]);
        add_product<T>(d_k, d_scores, worker[q]);
        commit_products();
        wait_products(d_k, d_v, weights, d_scores);
        worker.release(d_output), worker.release(q);
      }
    }
    worker.release_own();
    RowWriter<T> writer(worker, item);
    writer.write_turned(d_k, positions, 1);
    writer.write(d_v, problem.heads + problem.kv_heads + item.head, 1);
    writer.finish(1);
  }

  unsigned step = 0;  // counted over all items
};

template <class Gradients>
__global__ void __launch_bounds__(kThreads, 1) hopper_grouped_gradients(const __grid_constant__ Parameters p) {
  extern __shared__ Tile memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kTeams) {
    shared.state[threadIdx.x].own.init(1, 4);
    shared.state[threadIdx.x].passing.init(1, 4);
    publish_shared();
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<24>();
    if (warp < kTeams) Gradients::load(p, shared.tiles[warp], shared.state[warp]);
  } else {
    grow_registers<240>();
    const int team = warp / 4 - 1;
    Worker worker{p, shared.tiles[team], shared.state[team], team, warp % 4};
    Gradients gradients;
    for (Item item; (item = worker.await_item()).length;) gradients(worker, item);
  }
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
  Parameters parameters{
      GradientParameters::of(*this, work),
      tiles_of(problem, args.output),
      TileSource(unnormed ? unnormed : problem.qkv, problem.sequences.tokens, problem.qk_heads(), problem.head_size),
      norm,
      reinterpret_cast<Statistics*>(static_cast<char*>(scratch) + work.plan_bytes()),
      scale_partials};
  cuda::dispatch_half(problem.type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto blocks = [&] {
      return std::min<int64_t>(work.most_runs() * parameters.work.heads, gpu.multiprocessors);
    };
    launch<Shared, hopper_grouped_gradients<QueryGradients<T>>>(blocks(), kThreads, parameters, gpu);
    parameters.work.heads = problem.kv_heads, parameters.work.round = 1;
    launch<Shared, hopper_grouped_gradients<KeyGradients<T>>>(blocks(), kThreads, parameters, gpu);
  });
}

}  // namespace engine::kernels
