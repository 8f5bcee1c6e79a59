// At head size 64 the softmax and the dropout take longer than the products, so the aim is to keep every scheduler
// issuing. A block has two teams that work apart, or one for heads above 64. In each, one warp loads, and two
// warpgroups take 64 queries each through the keys, 64 at a time.
#include "cuda/sm90/attention_dropout.cuh"
#include "cuda/sm90/attention_results.cuh"

namespace engine::sm90 {
namespace {

constexpr int kGroups = 2, kRunLength = kGroups * kSide;
constexpr int kQueryStages = 2, kKeyStages = 4;

struct Parameters {
  TileSource qkv;
  kernels::AttentionForward args;
  Work work;
};

template <int strips>
struct TeamTiles {
  Tile q[kQueryStages][kGroups][strips], k[kKeyStages][strips], v[kKeyStages][strips], staging[kGroups];
};
struct TeamState {
  float2 bias[kKeyStages][kSide / 2];
  Item items[kQueryStages];
  Ring<kQueryStages> queries;
  Ring<kKeyStages> keys;
};
template <int strips>
struct Shared {
  static constexpr int kTeams = 2 / strips, kThreads = 128 * (1 + kTeams * kGroups);

  TeamTiles<strips> tiles[kTeams];
  TeamState state[kTeams];
};

// The keys of the tiles that `count` queries from `first` on visit.
__device__ Range keys_seen(const kernels::AttentionProblem& problem, const Item& item, int first, int count) {
  return problem.band.keys_of(first, count, item.length).aligned(kSide);
}

template <int strips>
__device__ __forceinline__ void load(const Parameters& p, TeamTiles<strips>& tiles, TeamState& state) {
  const kernels::AttentionProblem& problem = p.args.problem;
  Turn<kQueryStages> queries;
  Turn<kKeyStages> keys;
  for (;; ++queries) {
    state.queries.wait_empty(queries);
    const Item item = p.work.next(Shared<strips>::kTeams * gridDim.x);
    if (lane() == 0) state.items[queries.slot()] = item;
    const int groups = min(kGroups, (item.length - item.first_row + kSide - 1) / kSide);
    state.queries.full(queries).arrive_expecting(groups * strips * sizeof(Tile));
    if (item.length == 0) return;
    for (int group = 0; group < groups; ++group) {
      p.qkv.load(tiles.q[queries.slot()][group], item.span(), item.first_row + group * kSide, item.head,
                 state.queries.full(queries));
    }
    const Range loaded = keys_seen(problem, item, item.first_row, kRunLength);
    const int key_head = problem.key_head(item.head);
    for (int key = loaded.begin; key < loaded.end; key += kSide, ++keys) {
      state.keys.wait_empty(keys);
      Barrier& full = state.keys.full(keys);
      if (problem.bias.values.data) {
#pragma unroll 1
        for (int i = lane(); i < kSide; i += 32) (&state.bias[keys.slot()]->x)[i] = key_bias(problem, item, key + i);
      }
      full.arrive_expecting(2 * strips * sizeof(Tile));
      p.qkv.load(tiles.k[keys.slot()], item.span(), key, key_head, full);
      p.qkv.load(tiles.v[keys.slot()], item.span(), key, key_head + problem.kv_heads, full);
    }
  }
}

// The running softmax of a thread's two rows, in powers of two. A row's reference is not its largest score: it moves
// only when a weight comes out too large, which after the first keys is rare. So the usual step finds no maximum.
class Softmax {
 public:
  float reference[2] = {-INFINITY, -INFINITY}, total[2] = {0, 0};

  template <class T, int strips>
  __device__ __forceinline__ Operand weights_of(const Accumulator& scores, Strips<strips>& output, float scale) {
    constexpr float kLargestSum = 4096;  // within the range of fp16
    Operand weights;
    float sums[2];
    for (bool moves = unset_;; moves = true) {
      if (moves) move_reference(scores, output, scale);
      const float less[2] = {finite_reference(0), finite_reference(1)};
      UNROLLED(pair, 16) {
        const int half = Accumulator::half(2 * pair);
        const float low = exp2_fast(fmaf(scores.at[2 * pair], scale, -less[half]));
        const float high = exp2_fast(fmaf(scores.at[2 * pair + 1], scale, -less[half]));
        sums[half] = pair < 2 ? low + high : sums[half] + (low + high);
        weights.at[pair] = pair_of<T>(low, high);
      }
      if (!__any_sync(cuda::kWholeWarp, sums[0] + sums[1] > kLargestSum) || moves) break;
    }
    total[0] += sums[0], total[1] += sums[1];
    return weights;
  }

 private:
  __device__ float finite_reference(int half) const { return reference[half] == -INFINITY ? 0.f : reference[half]; }

  template <int strips>
  __device__ __forceinline__ void move_reference(const Accumulator& scores, Strips<strips>& output, float scale) {
    float top[2] = {scores.at[0], scores.at[2]}, decay[2];
    UNROLLED(i, 32) top[Accumulator::half(i)] = fmaxf(top[Accumulator::half(i)], scores.at[i]);
    UNROLLED(half, 2) {
      const float before = reference[half];
      reference[half] = fmaxf(before, cuda::warp_max<4>(top[half]) * scale);
      decay[half] = exp2_fast(before - finite_reference(half));
      total[half] *= decay[half];
    }
    UNROLLED(s, strips)
      UNROLLED(i, 32) output.strip[s].at[i] *= decay[Accumulator::half(i)];
    unset_ = __any_sync(cuda::kWholeWarp, fminf(reference[0], reference[1]) == -INFINITY);
  }

  bool unset_ = true;  // some row of the warp has seen only masked keys
};

// `query` and `key` are the warp's first.
__device__ __forceinline__ void mask_scores(Accumulator& scores, const kernels::AttentionProblem& problem,
                                            const float2* bias, int length, int query, int key) {
  if (problem.bias.values.data) {
    UNROLLED(i, 32) {
      const float2 pair = bias[Accumulator::column(i) / 2 + lane() % 4];
      scores.at[i] += i % 2 ? pair.y : pair.x;
    }
  }
  hide_outside(problem.band, key - query, scores);
  if (key + kSide <= length) return;
  UNROLLED(i, 32) {
    if (Accumulator::column(i) >= length - key - lane() % 4 * 2) scores.at[i] = -INFINITY;
  }
}

template <class T, bool drops, int strips>
__device__ __forceinline__ void attend(const Parameters& p, TeamTiles<strips>& tiles, TeamState& state, int group,
                                       int warp) {
  const kernels::AttentionProblem& problem = p.args.problem;
  const uint64_t seed = drops ? *problem.dropout.key : 0;
  Turn<kKeyStages> keys;
  for (Turn<kQueryStages> queries;; ++queries) {
    state.queries.wait_full(queries);
    const Item item = uniform(state.items[queries.slot()]);
    if (item.length == 0) return;
    const int first_query = item.first_row + group * kSide, query = first_query + warp * 16;
    const Range loaded = keys_seen(problem, item, item.first_row, kRunLength);
    const auto pass_over = [&](int key, int end) {
#pragma unroll 1
      for (; key < end; key += kSide, ++keys) state.keys.wait_full(keys), state.keys.release(keys);
    };
    if (first_query >= item.length) {
      state.queries.release(queries);
      pass_over(loaded.begin, loaded.end);
      continue;
    }

    const Range own = keys_seen(problem, item, first_query, kSide);
    pass_over(loaded.begin, own.begin);
    // A tile that ends by here needs no mask.
    const int unmasked =
        problem.bias.values.data || problem.band.has_window() ? 0 : min(query + problem.band.right, item.length);
    Accumulator scores;
    Strips<strips> output;
    Softmax softmax;
    QueryRowsMask mask;
    // The mask is drawn before the products start, since drawing it while they run takes 5% to 20% longer in all.
    const auto begin_tile = [&](int key) {
      if constexpr (drops) mask.draw(problem.dropout, seed, item, query, key);
      state.keys.wait_full(keys);
      begin_products();
    };
    const auto start_scores = [&] {
      row_dots<T>(scores, tiles.q[queries.slot()][group], tiles.k[keys.slot()]);
      commit_products();
    };
    begin_tile(own.begin);
    start_scores();
    output.clear();
    wait_products(scores);
    for (int key = own.begin;;) {
      if (key + kSide > unmasked) mask_scores(scores, problem, state.bias[keys.slot()], item.length, query, key);
      Operand weights = softmax.weights_of<T>(scores, output, problem.scale * kLog2e);
      if constexpr (drops) mask.apply(weights);
      weights.pin(), output.pin();
      const Turn<kKeyStages> used = keys;
      ++keys, key += kSide;
      if (key >= own.end) {
        begin_products();
        add_product<T>(output, weights, tiles.v[used.slot()]);
        commit_products();
        state.queries.release(queries);
        wait_products(output);
        state.keys.release(used);
        pass_over(key, loaded.end);
        break;
      }
      begin_tile(key);
      add_product<T>(output, weights, tiles.v[used.slot()]);
      start_scores();
      wait_products(scores, output);
      state.keys.release(used);
    }

    const OwnRows own_rows(p.args.rounded, item, query);
    float share[2];
    UNROLLED(half, 2) {
      const float total = cuda::warp_sum<4>(softmax.total[half]);
      const int row = query + lane() / 4 + 8 * half;
      share[half] = total == 0 ? 0.f : __fdividef(problem.dropout.scale, total);
      if (lane() % 4 == 0 && row < item.length) {
        p.args.log_sum_exp[int64_t(item.head) * problem.sequences.tokens + item.first_token + row] =
            total == 0 ? INFINITY : (softmax.reference[half] + __log2f(total)) * (1 / kLog2e);
      }
    }
    const Window<T, Fp8Format::e4m3> rows{p.args.output,
                                          own_rows,
                                          problem.q_width(),
                                          item.first_token + query,
                                          item.head * problem.head_size,
                                          item.length - query,
                                          problem.head_size};
    UNROLLED(s, strips)
      write_rows(rounded<T>(output.strip[s], share[0], share[1]), tiles.staging[group], warp, s, rows);
  }
}

template <class T, bool drops, int strips>
__global__ void __launch_bounds__(Shared<strips>::kThreads, 1)
    hopper_attention_forward(const __grid_constant__ Parameters p) {
  extern __shared__ Tile memory[];
  auto& shared = *reinterpret_cast<Shared<strips>*>(memory);
  constexpr int kTeams = Shared<strips>::kTeams;
  if (threadIdx.x < kTeams) {
    shared.state[threadIdx.x].queries.init(1, 4 * kGroups);
    shared.state[threadIdx.x].keys.init(1, 4 * kGroups);
    publish_shared();
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<32>();
    if (warp < kTeams) load(p, shared.tiles[warp], shared.state[warp]);
  } else {
    grow_registers<strips == 1 ? 112 : 232>();
    const int group = warp / 4 - 1, team = group / kGroups;
    attend<T, drops>(p, shared.tiles[team], shared.state[team], group % kGroups, warp % 4);
  }
}

Work work_of(const kernels::HopperAttentionForward& call) {
  const kernels::AttentionProblem& problem = call.args.problem;
  return {problem.sequences, problem.heads, kRunLength,
          problem.sequences.offsets ? static_cast<Plan*>(call.scratch) : nullptr};
}

}  // namespace
}  // namespace engine::sm90

namespace engine::kernels {

int64_t HopperAttentionForward::scratch_bytes() const {
  return args.problem.sequences.offsets ? sm90::work_of(*this).plan_bytes() : 0;
}

void HopperAttentionForward::on_cuda(const Gpu& gpu) const {
  using namespace sm90;
  const AttentionProblem& problem = args.problem;
  Parameters parameters{qkv_tiles(problem), args, work_of(*this)};
  if (parameters.work.plan) {
    make_plan(parameters.work, {}, {}, gpu);
  } else {
    parameters.work.counter = cuda::WorkCounter(gpu);
  }
  const int blocks = std::min<int64_t>(parameters.work.most_runs() * problem.heads, gpu.multiprocessors);
  dispatch_kernel(problem, [&](auto tag, auto drops, auto strips) {
    using Memory = Shared<strips.value>;
    constexpr auto kernel = hopper_attention_forward<typename decltype(tag)::type, drops.value, strips.value>;
    launch<Memory, kernel>(blocks, Memory::kThreads, parameters, gpu);
  });
}

}  // namespace engine::kernels
