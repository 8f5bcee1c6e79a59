#include "cuda/sm90/attention_backward_feed.cuh"
#include "cuda/sm90/attention_backward_keys.cuh"
#include "cuda/sm90/attention_backward_queries.cuh"

namespace engine::sm90::backward {
namespace {

// Without `rounds` it has no code for FP8, which slows it down even where it does not run.
template <class T, bool drops, int strips, bool rounds>
__global__ void __launch_bounds__(Sizes<strips>::kThreads, 1)
    hopper_attention_backward(const __grid_constant__ Parameters p) {
  extern __shared__ Tile memory[];
  auto& shared = *reinterpret_cast<Shared<strips>*>(memory);
  constexpr int kOwners = 4 * Sizes<strips>::kKeyGroups;
  if (threadIdx.x == 0) {
    shared.items.init(1, 8 + kOwners);
    shared.keys.init(1, kOwners + 4);
    shared.queries.init(1 + 4, kOwners);  // the loads, and the masks
    shared.scores.init(kOwners, 4);
    shared.residents.init(kStatisticsWarps, 4);
    publish_shared();
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<strips == 1 ? 32 : 64>();
    Feeder<T, drops, strips>(p, shared, warp).run();
  } else if (warp < 8) {
    shrink_registers<strips == 1 ? 96 : 128>();
    sum_query_gradients<T, rounds>(p, shared, warp % 4);
  } else {
    grow_registers<strips == 1 ? 192 : 256>();
    KeyOwner<T, drops, strips, rounds>(p, shared, warp / 4 - 2, warp % 4).run();
  }
}

// The scratch memory holds the plan, the relays' counts and the relays, each only where it is needed.
struct Layout {
  explicit Layout(const kernels::AttentionProblem& problem)
      : work{problem.sequences, problem.heads, problem.head_size > kSide ? Sizes<2>::kRunLength : Sizes<1>::kRunLength,
             nullptr} {
    const bool relayed = problem.sequences.max_length > work.run_length;
    relays_per_head = relayed ? problem.sequences.tokens / 16 + problem.sequences.count : 0;
    const int64_t relays = relays_per_head * ceil_div(problem.head_size, kSide) * problem.heads;
    plan_bytes = relayed || problem.sequences.offsets ? work.plan_bytes() : 0;
    count_bytes = round_up(relays * sizeof(int), 128);
    relay_bytes = relays * sizeof(Relay);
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

int64_t HopperShortAttentionBackward::scratch_bytes() const {
  const Layout layout(args.problem);
  return layout.plan_bytes + layout.count_bytes + layout.relay_bytes;
}

int64_t HopperShortAttentionBackward::bias_parts() const { return Layout(args.problem).work.most_runs(); }

void HopperShortAttentionBackward::on_cuda(const Gpu& gpu) const {
  const AttentionProblem& problem = args.problem;
  Layout layout(problem);
  char* counts = static_cast<char*>(scratch) + layout.plan_bytes;
  if (layout.plan_bytes) {
    layout.work.plan = static_cast<Plan*>(scratch);
    const int64_t partial_bytes = bias_partials ? bias_parts() * 3 * problem.q_width() * sizeof(float) : 0;
    make_plan(layout.work, {counts, layout.count_bytes}, {bias_partials, partial_bytes}, gpu);
  } else {
    layout.work.counter = cuda::WorkCounter(gpu);
  }
  const Parameters parameters{GradientParameters::of(*this, layout.work),
                              tiles_of(problem, args.output),
                              bias_partials,
                              reinterpret_cast<Relay*>(counts + layout.count_bytes),
                              reinterpret_cast<int*>(counts),
                              layout.relays_per_head};
  const int blocks = std::min<int64_t>(layout.work.most_runs() * problem.heads, gpu.multiprocessors);
  dispatch_kernel(problem, [&](auto tag, auto drops, auto strips) {
    cuda::dispatch_flag(args.rounded.bytes, [&](auto rounds) {
      constexpr auto kernel =
          hopper_attention_backward<typename decltype(tag)::type, drops.value, strips.value, rounds.value>;
      launch<Shared<strips.value>, kernel>(blocks, Sizes<strips.value>::kThreads, parameters, gpu);
    });
  });
}

}  // namespace engine::kernels
