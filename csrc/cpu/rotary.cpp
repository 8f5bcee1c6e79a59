#include "kernels/rotary.h"

#include <vector>

#include "cpu/common.h"

namespace engine::kernels {

void Rotate::on_cpu() const {
  const int pairs = rotary.head_size / 2;
  std::vector<float> frequencies(pairs);
  for (int pair = 0; pair < pairs; ++pair) frequencies[pair] = rotary.frequency(pair);
  cpu::dispatch(type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    at::parallel_for(0, sequences.tokens, cpu::row_grain(shape.qk_width()), [&](int64_t begin, int64_t end) {
      std::vector<float> cosines(pairs), sines(pairs);
      for (int64_t token = begin; token < end; ++token) {
        const float position = rotary.position(sequences, token) * (backward ? -1.f : 1.f);
        for (int pair = 0; pair < pairs; ++pair) {
          const float angle = position * frequencies[pair];
          cosines[pair] = std::cos(angle), sines[pair] = std::sin(angle);
        }
        for (int head = 0; head < shape.qk_heads(); ++head) {
          T* first = static_cast<T*>(qkv) + shape.qkv_width() * token + head * rotary.head_size;
          T* second = first + pairs;
#pragma omp simd
          for (int pair = 0; pair < pairs; ++pair) {
            const float a = float(first[pair]), b = float(second[pair]);
            first[pair] = T(a * cosines[pair] - b * sines[pair]);
            second[pair] = T(b * cosines[pair] + a * sines[pair]);
          }
        }
      }
    });
  });
}

}  // namespace engine::kernels
