#include "cuda/sm90/attention_backward_feed.cuh"
#include "cuda/sm90/attention_backward_keys.cuh"
#include "cuda/sm90/attention_backward_queries.cuh"

namespace engine::sm90::backward {
namespace {

template <class T, bool drops>
__global__ void __launch_bounds__(kThreads, 1) hopper_attention_backward(const __grid_constant__ Parameters p) {
  extern __shared__ Tile memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.items.init(1, kThreads / 32);
    shared.keys.init(1, 4 * kKeyGroups + 4);
    shared.queries.init(1 + 4, 4 * kKeyGroups);  // the loads, and the masks
    shared.scores.init(4 * kKeyGroups, 4);
    shared.residents.init(kStatisticsWarps, 4);
    publish_shared();
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<32>();
    Feeder<T, drops>(p, shared, warp).run();
  } else if (warp < 8) {
    shrink_registers<96>();
    sum_query_gradients<T>(p, shared, warp % 4);
  } else {
    grow_registers<192>();
    KeyOwner<T, drops>(p, shared, warp / 4 - 2, warp % 4).run();
  }
}

// The scratch memory holds the plan, the relays' counts and the relays, each only where it is needed.
struct Layout {
  explicit Layout(const kernels::AttentionProblem& problem)
      : work{problem.sequences, problem.heads, kRunLength, nullptr} {
    const bool relayed = problem.sequences.max_length > kRunLength;
    relays_per_head = relayed ? problem.sequences.tokens / 16 + problem.sequences.count : 0;
    plan_bytes = relayed || problem.sequences.offsets ? work.plan_bytes() : 0;
    count_bytes = round_up(int64_t(relays_per_head) * problem.heads * sizeof(int), 128);
    relay_bytes = int64_t(relays_per_head) * problem.heads * sizeof(Relay);
  }

  Work work;
  int relays_per_head;
  int64_t plan_bytes, count_bytes, relay_bytes;
};

}  // namespace
}  // namespace engine::sm90::backward

namespace engine::kernels {

using namespace sm90;
using namespace sm90::backward;

int64_t HopperAttentionBackward::scratch_bytes() const {
  const Layout layout(args.problem);
  return layout.plan_bytes + layout.count_bytes + layout.relay_bytes;
}

int64_t HopperAttentionBackward::bias_parts() const { return Layout(args.problem).work.most_runs(); }

void HopperAttentionBackward::on_cuda(const Gpu& gpu) const {
  const AttentionProblem& problem = args.problem;
  const auto tiles_of = [&](const void* tensor, int parts) {
    return TileSource(tensor, problem.sequences.tokens, parts * problem.heads, problem.head_size);
  };
  Layout layout(problem);
  char* counts = static_cast<char*>(scratch) + layout.plan_bytes;
  if (layout.plan_bytes) {
    layout.work.plan = static_cast<Plan*>(scratch);
    make_plan(layout.work, {counts, layout.count_bytes},
              {bias_partials, bias_parts() * 3 * problem.hidden() * int64_t(sizeof(float))}, gpu);
  }
  const Parameters parameters{tiles_of(problem.qkv, 3),
                              tiles_of(args.output, 1),
                              tiles_of(args.d_output, 1),
                              args,
                              layout.work,
                              bias_partials,
                              reinterpret_cast<Relay*>(counts + layout.count_bytes),
                              reinterpret_cast<int*>(counts),
                              layout.relays_per_head};
  const int blocks = std::min<int64_t>(layout.work.most_runs() * problem.heads, gpu.multiprocessors);
  cuda::dispatch_half(problem.type, [&](auto tag) {
    cuda::dispatch_flag(problem.dropout.key, [&](auto drops) {
      launch<Shared, hopper_attention_backward<typename decltype(tag)::type, drops.value>>(blocks, kThreads, parameters,
                                                                                           gpu);
    });
  });
}

}  // namespace engine::kernels
