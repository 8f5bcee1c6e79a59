// At head size 64 the softmax and the dropout take longer than the products, so the aim is to keep every scheduler
// issuing. A block has two teams that work apart. In each, one warp loads, and two warpgroups take 64 queries each
// through the keys, 64 at a time. A warp draws its mask while the tensor cores compute its scores.
#include "cuda/sm90/attention_dropout.cuh"

namespace engine::sm90 {
namespace {

constexpr int kTeams = 2, kGroups = 2, kRunLength = kGroups * kSide;
constexpr int kThreads = 128 * (1 + kTeams * kGroups);
constexpr int kQueryStages = 2, kKeyStages = 4;

struct Parameters {
  TileSource qkv;
  kernels::AttentionForward args;
  Work work;
};

struct TeamTiles {
  Tile q[kQueryStages][kGroups], k[kKeyStages], v[kKeyStages], staging[kGroups];
};
struct TeamState {
  float2 bias[kKeyStages][kSide / 2];
  Item items[kQueryStages];
  Ring<kQueryStages> queries;
  Ring<kKeyStages> keys;
};
struct Shared {
  TeamTiles tiles[kTeams];
  TeamState state[kTeams];
};

__device__ int keys_seen(const kernels::AttentionProblem& problem, const Item& item) {
  return problem.causal ? min(item.length, item.first_query + kRunLength) : item.length;
}

__device__ __forceinline__ void load(const Parameters& p, TeamTiles& tiles, TeamState& state, int team) {
  const kernels::AttentionProblem& problem = p.args.problem;
  const int hidden = problem.heads * kSide;
  Turn<kQueryStages> queries;
  Turn<kKeyStages> keys;
  for (int index = team * gridDim.x + blockIdx.x;; index += kTeams * gridDim.x, ++queries) {
    state.queries.wait_empty(queries);
    const Item item = p.work.next(index);
    if (lane() == 0) state.items[queries.slot] = item;
    const int groups = min(kGroups, (item.length - item.first_query + kSide - 1) / kSide), column = item.head * kSide;
    state.queries.full(queries).arrive_expecting(groups * sizeof(Tile));
    if (item.length == 0) return;
    for (int group = 0; group < groups; ++group) {
      p.qkv.load(tiles.q[queries.slot][group], item.first_token + item.first_query + group * kSide, column,
                 state.queries.full(queries));
    }
    for (int key = 0, end = keys_seen(problem, item); key < end; key += kSide, ++keys) {
      state.keys.wait_empty(keys);
      Barrier& full = state.keys.full(keys);
      if (problem.bias.values.data) {
#pragma unroll 1
        for (int i = lane(); i < kSide; i += 32) (&state.bias[keys.slot]->x)[i] = key_bias(problem, item, key + i);
      }
      full.arrive_expecting(2 * sizeof(Tile));
      p.qkv.load(tiles.k[keys.slot], item.first_token + key, hidden + column, full);
      p.qkv.load(tiles.v[keys.slot], item.first_token + key, 2 * hidden + column, full);
    }
  }
}

// The running softmax of a thread's two rows, in powers of two.
struct Softmax {
  // A row's reference moves only when a score passes it by this much, which after the first keys is rare. Weights then
  // stay below 2^8, and the usual step needs neither shuffles nor a rescaling of the output.
  static constexpr float kSlack = 8;

  float reference[2] = {-INFINITY, -INFINITY}, total[2] = {0, 0};

  __device__ float finite_reference(int half) const { return reference[half] == -INFINITY ? 0.f : reference[half]; }

  __device__ __forceinline__ void exponentiate(Accumulator& scores, Accumulator& output, float scale) {
    float top[2] = {scores.at[0], scores.at[2]};
    UNROLLED(i, 32) top[Accumulator::half(i)] = fmaxf(top[Accumulator::half(i)], scores.at[i]);
    if (__any_sync(cuda::kWholeWarp,
                   top[0] * scale > reference[0] + kSlack || top[1] * scale > reference[1] + kSlack)) {
      float decay[2];
      UNROLLED(half, 2) {
        const float before = reference[half];
        reference[half] = fmaxf(before, cuda::warp_max<4>(top[half]) * scale);
        decay[half] = exp2_fast(before - finite_reference(half));
        total[half] *= decay[half];
      }
      UNROLLED(i, 32) output.at[i] *= decay[Accumulator::half(i)];
    }
    const float less[2] = {finite_reference(0), finite_reference(1)};
    UNROLLED(i, 32) {
      scores.at[i] = exp2_fast(fmaf(scores.at[i], scale, -less[Accumulator::half(i)]));
      total[Accumulator::half(i)] += scores.at[i];
    }
  }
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
  if (key + kSide <= (problem.causal ? min(query, length) : length)) return;
  UNROLLED(half, 2) {
    const int visible =
        (problem.causal ? min(query + lane() / 4 + 8 * half + 1, length) : length) - key - lane() % 4 * 2;
    UNROLLED(i, 32) {
      if (Accumulator::half(i) == half && Accumulator::column(i) >= visible) scores.at[i] = -INFINITY;
    }
  }
}

template <class T, bool drops>
__device__ __forceinline__ void attend(const Parameters& p, TeamTiles& tiles, TeamState& state, int group, int warp) {
  const kernels::AttentionProblem& problem = p.args.problem;
  const uint64_t seed = drops ? *problem.dropout.key : 0;
  Turn<kKeyStages> keys;
  for (Turn<kQueryStages> queries;; ++queries) {
    state.queries.wait_full(queries);
    const Item item = state.items[queries.slot];
    if (item.length == 0) return;
    const int end = keys_seen(problem, item), query = item.first_query + group * kSide + warp * 16;
    if (item.first_query + group * kSide >= item.length) {
      state.queries.release(queries);
      for (int key = 0; key < end; key += kSide, ++keys) state.keys.wait_full(keys), state.keys.release(keys);
      continue;
    }

    Accumulator scores, output;
    Softmax softmax;
    QueryRowsMask mask;
    const auto start_scores = [&](int key) {
      row_dots<T>(scores, tiles.q[queries.slot][group], tiles.k[keys.slot]);
      commit_products();
      if constexpr (drops) mask.draw(problem.dropout, seed, item, query, key), mask.pin();
    };
    state.keys.wait_full(keys);
    begin_products();
    start_scores(0);
    output.clear();
    wait_products(scores);
    for (int key = 0;;) {
      mask_scores(scores, problem, state.bias[keys.slot], item.length, query, key);
      softmax.exponentiate(scores, output, problem.scale * kLog2e);
      Operand weights = rounded<T>(scores);
      if constexpr (drops) mask.apply(weights);
      weights.pin(), output.pin();
      const Turn<kKeyStages> used = keys;
      ++keys, key += kSide;
      if (key >= end) {
        begin_products();
        add_product<T>(output, weights, tiles.v[used.slot]);
        commit_products();
        state.queries.release(queries);
        wait_products(output);
        state.keys.release(used);
        break;
      }
      state.keys.wait_full(keys);
      begin_products();
      add_product<T>(output, weights, tiles.v[used.slot]);
      start_scores(key);
      wait_products(scores, output);
      state.keys.release(used);
    }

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
    T* first = static_cast<T*>(p.args.output) + (item.first_token + query) * problem.hidden() + item.head * kSide;
    write_rows(rounded<T>(output, share[0], share[1]), tiles.staging[group], warp, first, problem.hidden(),
               item.length - query);
  }
}

template <class T, bool drops>
__global__ void __launch_bounds__(kThreads, 1) hopper_attention_forward(const __grid_constant__ Parameters p) {
  extern __shared__ Tile memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kTeams) {
    shared.state[threadIdx.x].queries.init(1, 4 * kGroups);
    shared.state[threadIdx.x].keys.init(1, 4 * kGroups);
    publish_shared();
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<32>();
    if (warp < kTeams) load(p, shared.tiles[warp], shared.state[warp], warp);
  } else {
    grow_registers<112>();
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
  const Parameters parameters{TileSource(problem.qkv, problem.sequences.tokens, 3 * problem.hidden()), args,
                              work_of(*this)};
  if (parameters.work.plan) make_plan(parameters.work, {}, {}, gpu);
  const int blocks = std::min<int64_t>(parameters.work.most_runs() * problem.heads, gpu.multiprocessors);
  cuda::dispatch_half(problem.type, [&](auto tag) {
    cuda::dispatch_flag(problem.dropout.key, [&](auto drops) {
      launch<Shared>(hopper_attention_forward<typename decltype(tag)::type, drops.value>, blocks, kThreads, parameters,
                     gpu);
    });
  });
}

}  // namespace engine::kernels
