// A block takes some tokens and up to 64 pairs of every head. It works out their angles once, for all the heads.
#include "cuda/fp8.cuh"
#include "kernels/rotary.h"

namespace engine::kernels {
namespace {

using namespace cuda;

constexpr int kThreads = 256, kTokens = 16, kPairs = 64;

template <class T, bool rounds>
__global__ void __launch_bounds__(kThreads) rotate(const __grid_constant__ Rotate args, bool aligned) {
  __shared__ float frequencies[kPairs], positions[kTokens], scales[kTokens];
  __shared__ Pack<float> cosines[kTokens][kPairs / kPack], sines[kTokens][kPairs / kPack];
  const int half = args.rotary.head_size / 2, first_pair = blockIdx.y * kPairs, pairs = min(kPairs, half - first_pair);
  const int first_token = blockIdx.x * kTokens, tokens = min(kTokens, args.sequences.tokens - first_token);
  const int packs = ceil_div(pairs, kPack);

  if (const int pair = threadIdx.x; pair < kPairs) {
    frequencies[pair] = pair < pairs ? args.rotary.frequency(first_pair + pair) : 0;
  }
  if (const int token = kThreads - 1 - threadIdx.x; token < tokens) {
    positions[token] = args.rotary.position(args.sequences, first_token + token) * (args.backward ? -1.f : 1.f);
    if (rounds) scales[token] = estimated_scale(args.rounded, first_token + token);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < tokens * packs * kPack; i += kThreads) {
    const int token = i / kPack / packs, pack = i / kPack % packs, within = i % kPack;
    sincosf(positions[token] * frequencies[pack * kPack + within], &sines[token][pack].at[within],
            &cosines[token][pack].at[within]);
  }
  __syncthreads();
  const int heads = rounds ? args.shape.qkv_heads() : args.shape.qk_heads();  // those of V are only rounded
  for (int i = threadIdx.x; i < tokens * heads * packs; i += kThreads) {
    const int pack = i % packs, head = i / packs % heads, token = i / packs / heads, pair = pack * kPack;
    const int64_t start = (int64_t(first_token + token) * args.shape.qkv_heads() + head) * 2 * half + first_pair;
    T* first = static_cast<T*>(args.qkv) + start;
    Pack<T> sides[2];
    UNROLLED(side, 2) sides[side] = load_pack(first + side * half, pair, pairs, aligned);
    if (!rounds || head < args.shape.qk_heads()) {
      const Pack<float> cosine = cosines[token][pack], sine = sines[token][pack];
      float turned[2][kPack];
      UNROLLED(j, kPack) {
        const float a = float(sides[0].at[j]), b = float(sides[1].at[j]);
        turned[0][j] = a * cosine.at[j] - b * sine.at[j];
        turned[1][j] = b * cosine.at[j] + a * sine.at[j];
      }
      UNROLLED(side, 2) {
        sides[side] = narrow<T>(turned[side]);
        store_pack(first + side * half, pair, pairs, aligned, sides[side]);
      }
    }
    if constexpr (rounds) {
      UNROLLED(side, 2)
        store_rounded(sides[side], pairs - pair, aligned, args.rounded, first_token + token, scales[token],
                      start + side * half + pair);
    }
  }
}

}  // namespace

void Rotate::on_cuda(const Gpu& gpu) const {
  const dim3 blocks(ceil_div(sequences.tokens, kTokens), ceil_div(rotary.head_size / 2, kPairs));
  const bool aligned = rotary.head_size % (2 * kPack) == 0 && is_aligned(qkv);
  dispatch_up_to_fp32(type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto kernel = rounded.bytes ? rotate<T, sizeof(T) == 2> : rotate<T, false>;
    kernel<<<blocks, kThreads, 0, gpu.stream>>>(*this, aligned);
  });
  check_launch("rotate");
}

}  // namespace engine::kernels
