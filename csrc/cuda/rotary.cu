// A block takes some tokens and up to 64 pairs of every head. It works out their angles once, for all the heads.
#include "cuda/common.cuh"
#include "cuda/unrolled.cuh"
#include "kernels/rotary.h"

namespace engine::kernels {
namespace {

using namespace cuda;

constexpr int kThreads = 256, kTokens = 16, kPairs = 64;

template <class T>
__global__ void __launch_bounds__(kThreads) rotate(const __grid_constant__ Rotate args, bool aligned) {
  __shared__ float frequencies[kPairs], positions[kTokens];
  __shared__ Pack<float> cosines[kTokens][kPairs / kPack], sines[kTokens][kPairs / kPack];
  const int half = args.rotary.head_size / 2, first_pair = blockIdx.y * kPairs, pairs = min(kPairs, half - first_pair);
  const int first_token = blockIdx.x * kTokens, tokens = min(kTokens, args.sequences.tokens - first_token);
  const int packs = ceil_div(pairs, kPack);

  if (const int pair = threadIdx.x; pair < kPairs) {
    frequencies[pair] = pair < pairs ? args.rotary.frequency(first_pair + pair) : 0;
  }
  if (const int token = kThreads - 1 - threadIdx.x; token < tokens) {
    positions[token] = args.rotary.position(args.sequences, first_token + token) * (args.backward ? -1.f : 1.f);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < tokens * packs * kPack; i += kThreads) {
    const int token = i / kPack / packs, pack = i / kPack % packs, within = i % kPack;
    sincosf(positions[token] * frequencies[pack * kPack + within], &sines[token][pack].at[within],
            &cosines[token][pack].at[within]);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < tokens * 2 * args.heads * packs; i += kThreads) {
    const int pack = i % packs, head = i / packs % (2 * args.heads), token = i / packs / (2 * args.heads);
    T* first =
        static_cast<T*>(args.qkv) + (int64_t(first_token + token) * 3 * args.heads + head) * 2 * half + first_pair;
    const Pack<T> a = load_pack(first, pack * kPack, pairs, aligned);
    const Pack<T> b = load_pack(first + half, pack * kPack, pairs, aligned);
    const Pack<float> cosine = cosines[token][pack], sine = sines[token][pack];
    float turned[2][kPack];
    UNROLLED(j, kPack) {
      turned[0][j] = float(a.at[j]) * cosine.at[j] - float(b.at[j]) * sine.at[j];
      turned[1][j] = float(b.at[j]) * cosine.at[j] + float(a.at[j]) * sine.at[j];
    }
    UNROLLED(side, 2) store_pack(first + side * half, pack * kPack, pairs, aligned, narrow<T>(turned[side]));
  }
}

}  // namespace

void Rotate::on_cuda(const Gpu& gpu) const {
  const dim3 blocks(ceil_div(sequences.tokens, kTokens), ceil_div(rotary.head_size / 2, kPairs));
  const bool aligned = rotary.head_size % (2 * kPack) == 0 && is_aligned(qkv);
  dispatch_up_to_fp32(type, [&](auto tag) {
    rotate<typename decltype(tag)::type><<<blocks, kThreads, 0, gpu.stream>>>(*this, aligned);
  });
  check_launch("rotate");
}

}  // namespace engine::kernels
