#pragma once

#include "cuda/disentangled/backward.cuh"
#include "cuda/disentangled/forward.cuh"
#include "cuda/launch.cuh"

namespace engine::disentangled {

// How many blocks share the work of a head, if the GPU is to have so many on each multiprocessor.
inline int parts_of(const AttentionProblem& problem, int on_each, const Gpu& gpu) {
  const int64_t tiles = problem.sequences.tokens / kRows + problem.sequences.count;
  return std::clamp<int64_t>(on_each * gpu.multiprocessors / problem.heads, 1, tiles);
}

template <class Shared, auto kernel, class Call>
void launch(const Call& call, int parts, const Gpu& gpu) {
  reserve_shared_memory<kernel>(sizeof(Shared), gpu);
  kernel<<<dim3(call.args.problem.heads, parts), kThreads, sizeof(Shared), gpu.stream>>>(call);
  check_launch("a disentangled attention kernel");
}

template <template <class> class Products>
void run(const kernels::DisentangledForward& call, const Gpu& gpu) {
  dispatch_half(call.args.problem.type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch<ForwardShared<T>, disentangled_forward<Products<T>>>(call, parts_of(call.args.problem, kForwardBlocks, gpu),
                                                                gpu);
  });
}

template <template <class> class Products>
void run(const kernels::DisentangledBackward& call, const Gpu& gpu) {
  const AttentionProblem& problem = call.args.problem;
  const int parts = parts_of(problem, kBackwardBlocks, gpu);
  dispatch_half(problem.type, [&](auto tag) {
    using Own = Products<typename decltype(tag)::type>;
    launch<BackwardShared<Own>, disentangled_backward<Own, false>>(call, parts, gpu);
    launch<BackwardShared<Own>, disentangled_backward<Own, true>>(call, parts, gpu);
  });
  if (!call.args.d_relative) return;
  const dim3 blocks(8 * 2 * problem.relative.distances.blocks, problem.heads, 2);
  add_position_sums<<<blocks, kThreads, 0, gpu.stream>>>(call, parts);
  check_launch("add_position_sums");
}

}  // namespace engine::disentangled
