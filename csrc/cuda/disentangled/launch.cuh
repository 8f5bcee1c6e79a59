#pragma once

#include "cuda/disentangled/backward.cuh"
#include "cuda/disentangled/forward.cuh"
#include "cuda/launch.cuh"

namespace engine::disentangled {

template <class Shared, auto kernel, class Arguments>
void launch(const Arguments& args, int parts, const Gpu& gpu) {
  reserve_shared_memory<kernel>(sizeof(Shared), gpu);
  kernel<<<dim3(args.problem.heads, parts), kThreads, sizeof(Shared), gpu.stream>>>(args);
  check_launch("a disentangled attention kernel");
}

template <template <class> class Products>
void run(const kernels::AttentionForward& args, const Gpu& gpu) {
  dispatch_half(args.problem.type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch<ForwardShared<T>, disentangled_forward<Products<T>>>(args, kernels::disentangled_parts(args.problem, 3, gpu),
                                                                gpu);
  });
}

template <template <class> class Products>
void run(const kernels::AttentionBackward& args, const Gpu& gpu) {
  dispatch_half(args.problem.type, [&](auto tag) {
    using Own = Products<typename decltype(tag)::type>;
    launch<BackwardShared<Own>, disentangled_backward<Own, false>>(args, args.relative_parts, gpu);
    launch<BackwardShared<Own>, disentangled_backward<Own, true>>(args, args.relative_parts, gpu);
  });
}

}  // namespace engine::disentangled
