#include "cuda/sm90/attention_long_keys.cuh"

namespace engine::sm90::long_backward {
namespace {

template <class T, bool drops, int strips>
__global__ void __launch_bounds__(Sizes<strips>::kThreads, 1)
    hopper_long_attention_backward(const __grid_constant__ Parameters p) {
  extern __shared__ Tile memory[];
  auto& shared = *reinterpret_cast<Shared<strips>*>(memory);
  constexpr int kOwners = Sizes<strips>::kOwners;
  if (threadIdx.x == 0) {
    shared.items.init(1, 5 * kOwners);
    shared.keys.init(1, 4 * kOwners);
    shared.queries.init(1, 4 * kOwners);
    shared.scores.init(4 * kOwners, 4 * strips);
    for (auto& sums : shared.sums) sums.init(4, 1);
    publish_shared();
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<strips == 1 ? 32 : 24>();
    if (warp == 3) load(p, shared);
    if (warp < kOwners) send(p, shared, warp);
  } else {
    grow_registers<strips == 1 ? 160 : 240>();
    KeyOwner<T, drops, strips>(p, shared, warp / 4 - 1, warp % 4).run();
  }
}

// For the passes before and after, whose blocks have a warp for every 16 rows of a run. Calls `body(item, row)` with
// the warp's first, in each tile that the sequence reaches.
template <class Body>
__device__ __forceinline__ void for_each_rows(const Work& work, Body&& body) {
  for (int index = blockIdx.x; index < work.plan->runs * work.heads; index += gridDim.x) {
    const Item item{work.plan->list[index / work.heads], index % work.heads};
    const int row = item.first_row + threadIdx.x / 32 * 16;
    if (row / kSide < tiles_in(item)) body(item, row);
  }
}

template <class T, int strips>
__global__ void __launch_bounds__(2 * Sizes<strips>::kRunLength)
    attention_statistics(const __grid_constant__ Parameters p) {
  const kernels::AttentionProblem& problem = p.args.problem;
  for_each_rows(p.work, [&](const Item& item, int first_row) {
    float dots[4] = {};  // eight lanes share a row
    UNROLLED(i, 4) {
      const int row = first_row + 4 * i + lane() / 8, columns = row < item.length ? problem.head_size : 0;
      const int64_t first = (item.first_token + row) * problem.q_width() + item.head * problem.head_size;
      UNROLLED(s, strips) {
        const auto pack_of = [&](const void* tensor) {
          return cuda::load_pack(static_cast<const T*>(tensor) + first, s * kSide + lane() % 8 * 8, columns, true);
        };
        const cuda::Pack<T> output = pack_of(p.args.output), d_output = pack_of(p.args.d_output);
        UNROLLED(j, cuda::kPack) dots[i] += float(output.at[j]) * float(d_output.at[j]);
      }
    }
    Statistics& into = p.statistics[p.first_tile(item) + first_row / kSide];
    UNROLLED(i, 4) {
      const float dot = cuda::warp_sum<8>(dots[i]) / problem.dropout.scale;
      if (lane() % 8 == 0) into.row_dot[first_row % kSide + 4 * i + lane() / 8] = dot;
    }
    const float* log_sum_exp = p.args.log_sum_exp + int64_t(item.head) * problem.sequences.tokens + item.first_token;
    if (const int row = first_row + lane(); lane() < 16) {
      into.log_sum_exp[row % kSide] = row < item.length ? log_sum_exp[row] * kLog2e : INFINITY;
    }
  });
}

template <class T, int strips>
__global__ void __launch_bounds__(2 * Sizes<strips>::kRunLength)
    attention_round_d_q(const __grid_constant__ Parameters p) {
  __shared__ Tile staging[Sizes<strips>::kOwners];
  const int warp = threadIdx.x / 32;
  for_each_rows(p.work, [&](const Item& item, int row) {
    const OwnRows own_rows(p.args.rounded, item, row);
    Strips<strips> d_q;
    UNROLLED(s, strips) p.d_q[(p.first_tile(item) + row / kSide) * strips + s].load(d_q.strip[s], warp % 4);
    p.write_gradient<T, 0>(item, row, d_q, own_rows, staging[warp / 4], warp % 4);
  });
}

// The scratch memory holds the plan, the counts, the statistics and the sums of dQ.
struct Layout {
  explicit Layout(const kernels::AttentionProblem& problem)
      : work{problem.sequences, problem.heads, problem.head_size > kSide ? Sizes<2>::kRunLength : Sizes<1>::kRunLength,
             nullptr},
        tiles_per_head(problem.sequences.tokens / kSide + problem.sequences.count) {
    const int64_t tiles = int64_t(tiles_per_head) * problem.heads, sums = tiles * ceil_div(problem.head_size, kSide);
    counts = work.plan_bytes();
    statistics = counts + round_up(sums * sizeof(int), 128);
    d_q = statistics + tiles * sizeof(Statistics);
    end = d_q + sums * sizeof(Sums);
  }

  Work work;
  int tiles_per_head;
  int64_t counts, statistics, d_q, end;  // in bytes from its start
};

}  // namespace
}  // namespace engine::sm90::long_backward

namespace engine::kernels {

using namespace sm90;
using namespace sm90::long_backward;

int64_t HopperLongAttentionBackward::scratch_bytes() const { return Layout(args.problem).end; }

void HopperLongAttentionBackward::on_cuda(const Gpu& gpu) const {
  Layout layout(args.problem);
  char* memory = static_cast<char*>(scratch);
  layout.work.plan = static_cast<Plan*>(scratch);
  make_plan(layout.work, {memory + layout.counts, layout.statistics - layout.counts}, {}, gpu);
  const Parameters parameters{GradientParameters::of(*this, layout.work), layout.tiles_per_head,
                              reinterpret_cast<Statistics*>(memory + layout.statistics),
                              reinterpret_cast<Sums*>(memory + layout.d_q),
                              reinterpret_cast<int*>(memory + layout.counts)};
  const auto blocks = [&](int on_each) -> int {
    return std::min<int64_t>(layout.work.most_runs() * args.problem.heads, on_each * gpu.multiprocessors);
  };
  dispatch_kernel(args.problem, [&](auto tag, auto drops, auto strips) {
    using T = typename decltype(tag)::type;
    using S = Sizes<strips.value>;
    attention_statistics<T, strips.value><<<blocks(16), 2 * S::kRunLength, 0, gpu.stream>>>(parameters);
    constexpr auto kernel = hopper_long_attention_backward<T, drops.value, strips.value>;
    launch<Shared<strips.value>, kernel>(blocks(1), S::kThreads, parameters, gpu);
    attention_round_d_q<T, strips.value><<<blocks(16), 2 * S::kRunLength, 0, gpu.stream>>>(parameters);
  });
  cuda::check_launch("attention_round_d_q");
}

}  // namespace engine::kernels
