// A few neighbouring lanes hold one head of one token, in `packs` packs each. A block takes a share of the tokens.
#include "cuda/fp8.cuh"
#include "kernels/qk_norm.h"

namespace engine::kernels {
namespace {

using namespace cuda;

constexpr int kThreads = 256, kMostPacks = QkNorm::kMostHeadSize / (32 * kPack);

template <class T, int packs>
struct HeadLanes {
  using Values = float[packs][kPack];

  int lanes, size;
  bool aligned;

  // A head without a norm may be wider than the lanes hold. Then several blocks share it.
  __device__ int column(int pack) const { return ((blockIdx.y * packs + pack) * lanes + threadIdx.x % lanes) * kPack; }

  __device__ Pack<T> load(const void* tensor, int64_t first, int pack, bool there) const {
    return load_pack(static_cast<const T*>(tensor) + first, column(pack), there ? size : 0, aligned);
  }
  __device__ void store(void* tensor, int64_t first, int pack, const Pack<T>& values) const {
    store_pack(static_cast<T*>(tensor) + first, column(pack), size, aligned, values);
  }
  __device__ Pack<float> scales(const float* of_head, int pack) const {
    return load_pack(of_head, column(pack), size, aligned);
  }

  __device__ float mean_product(const Values& a, const Values& b) const {
    float sum = 0;
    UNROLLED(p, packs)
      UNROLLED(i, kPack) sum = fmaf(a[p][i], b[p][i], sum);
    for (int distance = lanes / 2; distance; distance /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    return __fdividef(sum, size);
  }

  // Calls `body(token, head, there)` in every thread equally often, since it shuffles.
  template <class Body>
  __device__ void for_each_head(int64_t tokens, int heads, const Body& body) const {
    const int64_t first = tokens * blockIdx.x / gridDim.x;
    const int count = (tokens * (blockIdx.x + 1) / gridDim.x - first) * heads, own = threadIdx.x / lanes;
    for (int start = 0; start < count; start += kThreads / lanes) {
      body(first + (start + own) / heads, (start + own) % heads, start + own < count);
    }
  }
};

template <class T, int packs>
__global__ void __launch_bounds__(kThreads)
    norm_heads(const __grid_constant__ NormHeads args, HeadLanes<T, packs> own) {
  const AttentionShape& shape = args.shape;
  own.for_each_head(args.tokens, shape.qk_heads(), [&](int64_t token, int head, bool there) {
    const int64_t first = token * shape.qkv_width() + head * own.size;
    float x[packs][kPack];
    UNROLLED(p, packs) {
      const Pack<T> given = own.load(args.qkv, first, p, there);
      if (there && args.unnormed) own.store(args.unnormed, token * shape.qk_width() + head * own.size, p, given);
      UNROLLED(i, kPack) x[p][i] = float(given.at[i]);
    }
    const float inverse = rsqrtf(own.mean_product(x, x) + args.norm.epsilon);
    UNROLLED(p, packs) {
      const Pack<float> scales = own.scales(args.norm.scales + (head >= shape.heads) * own.size, p);
      UNROLLED(i, kPack) x[p][i] = x[p][i] * inverse * scales.at[i];
      if (there) own.store(args.qkv, first, p, narrow<T>(x[p]));
    }
  });
}

// Adds up the threads' sums for one side, in a fixed order.
template <class T, int packs>
__device__ void write_partials(const HeadLanes<T, packs>& own, const float (&sums)[packs][kPack], float* into) {
  __shared__ float shared[kThreads * kPack];
  UNROLLED(p, packs) {
    __syncthreads();
    UNROLLED(i, kPack) shared[threadIdx.x * kPack + i] = sums[p][i];
    __syncthreads();
    const int width = own.lanes * kPack, column = p * width + threadIdx.x;
    if (threadIdx.x >= width || column >= own.size) continue;
    float total = 0;
    for (int i = threadIdx.x; i < kThreads * kPack; i += width) total += shared[i];
    into[column] = total;
  }
}

template <class T, int packs>
__global__ void __launch_bounds__(kThreads, packs == 1 ? 4 : 1)
    finish_qkv_gradient(const __grid_constant__ FinishQkvGradient args, HeadLanes<T, packs> own) {
  const AttentionShape& shape = args.shape;
  float d_scales[2][packs][kPack] = {};
  own.for_each_head(args.tokens, shape.qkv_heads(), [&](int64_t token, int head, bool there) {
    const bool normed = there && args.norm.scales && head < shape.qk_heads(), of_k = head >= shape.heads;
    const int64_t shares = args.first_share(token, head);
    const int count = there ? args.shares_of(head) : 0;
    const float fp8_scale = there ? estimated_scale(args.rounded, token) : 0;
    float x[packs][kPack], gradient[packs][kPack];
    UNROLLED(p, packs) {
      const Pack<T> given = own.load(args.unnormed, token * shape.qk_width() + head * own.size, p, normed);
      const Pack<T> first = own.load(args.shares, shares, p, count > 0);
      const Pack<T> second = own.load(args.shares, shares + own.size, p, count > 1);
      UNROLLED(i, kPack) x[p][i] = float(given.at[i]), gradient[p][i] = float(first.at[i]) + float(second.at[i]);
      for (int share = 2; share < count; ++share) {
        const Pack<T> further = own.load(args.shares, shares + share * own.size, p, true);
        UNROLLED(i, kPack) gradient[p][i] += float(further.at[i]);
      }
    }
    if (__any_sync(kWholeWarp, normed)) {
      const float mean_square = own.mean_product(x, x), inverse = normed ? rsqrtf(mean_square + args.norm.epsilon) : 1;
      UNROLLED(p, packs) {
        const Pack<float> scales = own.scales(args.norm.scales + of_k * own.size, p);
        UNROLLED(i, kPack) {
          x[p][i] *= inverse;
          if (normed && of_k) d_scales[1][p][i] += gradient[p][i] * x[p][i];
          if (normed && !of_k) d_scales[0][p][i] += gradient[p][i] * x[p][i];
          if (normed) gradient[p][i] *= scales.at[i];
        }
      }
      const float along = own.mean_product(gradient, x);
      UNROLLED(p, packs)
        UNROLLED(i, kPack) gradient[p][i] = inverse * (gradient[p][i] - x[p][i] * along);
    }
    const int64_t first = token * shape.qkv_width() + head * own.size;
    UNROLLED(p, packs) {
      if (!there || own.column(p) >= own.size) continue;
      const Pack<T> result = narrow<T>(gradient[p]);
      own.store(args.d_qkv, first, p, result);
      if constexpr (sizeof(T) == 2) {
        const int column = own.column(p);
        store_rounded(result, own.size - column, own.aligned, args.rounded, token, fp8_scale, first + column);
      }
    }
  });
  if (!args.partials) return;
  UNROLLED(side, 2) write_partials(own, d_scales[side], args.partials + (2 * blockIdx.x + side) * own.size);
}

// Calls `launch(HeadLanes, how many blocks share a head)`. Tensors start on 16 bytes.
template <class Launch>
void dispatch_lanes(Type type, int size, const Launch& launch) {
  int lanes = 1;
  while (lanes < 32 && lanes * kPack < size) lanes *= 2;
  dispatch_up_to_fp32(type, [&](auto tag) {
    dispatch_flag(lanes * kPack < size, [&](auto wide) {
      constexpr int packs = wide.value ? kMostPacks : 1;
      launch(HeadLanes<typename decltype(tag)::type, packs>{lanes, size, size % kPack == 0},
             ceil_div(size, packs * lanes * kPack));
    });
  });
}

}  // namespace

void NormHeads::on_cuda(const Gpu& gpu) const {
  dispatch_lanes(type, shape.head_size,
                 [&](auto own, int) { norm_heads<<<ceil_div(tokens, 2), kThreads, 0, gpu.stream>>>(*this, own); });
  check_launch("norm_heads");
}

void FinishQkvGradient::on_cuda(const Gpu& gpu) const {
  dispatch_lanes(type, shape.head_size, [&](auto own, int strips) {
    finish_qkv_gradient<<<dim3(parts, strips), kThreads, 0, gpu.stream>>>(*this, own);
  });
  check_launch("finish_qkv_gradient");
}

}  // namespace engine::kernels
