#include "kernels/qk_norm.h"

#include <vector>

#include "cpu/common.h"

namespace engine::kernels {
namespace {

float inverse_rms(const float* values, int count, float epsilon) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int i = 0; i < count; ++i) squares += values[i] * values[i];
  return 1 / std::sqrt(squares / count + epsilon);
}

// `gradient` is that of the norm's output, and becomes that of its input `x`.
void through_norm(float* gradient, const float* x, const float* scales, float* d_scales, int count, float epsilon) {
  const float inverse = inverse_rms(x, count, epsilon);
  float along = 0;
#pragma omp simd reduction(+ : along)
  for (int i = 0; i < count; ++i) {
    d_scales[i] += gradient[i] * x[i] * inverse;
    gradient[i] *= scales[i], along += gradient[i] * x[i];
  }
  along *= inverse * inverse / count;
  for (int i = 0; i < count; ++i) gradient[i] = inverse * (gradient[i] - x[i] * along);
}

}  // namespace

void NormHeads::on_cpu() const {
  const int size = shape.head_size;
  at::parallel_for(0, tokens, cpu::row_grain(shape.qk_width()), [&](int64_t begin, int64_t end) {
    std::vector<float> buffer(size), normed(size);
    for (int64_t token = begin; token < end; ++token) {
      for (int head = 0; head < shape.qk_heads(); ++head) {
        const int64_t first = token * shape.qkv_width() + head * size;
        const float* x = cpu::read({qkv, type}, first, size, buffer.data());
        if (unnormed) cpu::write({unnormed, type}, token * shape.qk_width() + head * size, size, x);
        const float inverse = inverse_rms(x, size, norm.epsilon), *scales = norm.scales + (head >= shape.heads) * size;
        for (int i = 0; i < size; ++i) normed[i] = x[i] * inverse * scales[i];
        cpu::write({qkv, type}, first, size, normed.data());
      }
    }
  });
}

void FinishQkvGradient::on_cpu() const {
  const int size = shape.head_size;
  cpu::for_each_part(tokens, parts, [&](int64_t part, int64_t begin, int64_t end) {
    std::vector<float> buffer(size), gradient(size), d_scales(2 * size);
    for (int64_t token = begin; token < end; ++token) {
      for (int head = 0; head < shape.qkv_heads(); ++head) {
        std::fill(gradient.begin(), gradient.end(), 0.f);
        for (int share = 0; share < shares_of(head); ++share) {
          const float* own = cpu::read({shares, type}, first_share(token, head) + share * size, size, buffer.data());
          for (int i = 0; i < size; ++i) gradient[i] += own[i];
        }
        if (norm.scales && head < shape.qk_heads()) {
          const float* x = cpu::read({unnormed, type}, token * shape.qk_width() + head * size, size, buffer.data());
          const int side = (head >= shape.heads) * size;
          through_norm(gradient.data(), x, norm.scales + side, d_scales.data() + side, size, norm.epsilon);
        }
        cpu::write({d_qkv, type}, token * shape.qkv_width() + head * size, size, gradient.data());
      }
    }
    if (partials) std::copy(d_scales.begin(), d_scales.end(), partials + part * 2 * size);
  });
}

}  // namespace engine::kernels
