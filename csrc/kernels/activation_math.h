// The functions that activations are made of. None branches or calls a library in fp32, so that a CPU compiler
// vectorises a loop over them and a GEMM's epilogue can afford them.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels/types.h"

namespace engine::math {

// A function and its derivative at one place. The compiler drops whichever a caller leaves unused.
template <class Real>
struct Point {
  Real value, slope;
};

// `full` is as accurate as the arithmetic's type. `half` takes fewer instructions, and is for fp32 results that are
// about to be rounded to 16 bits.
enum class Accuracy { full, half };

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
HOST_DEVICE float polynomial(float x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return c0;
  } else {
    return polynomial(x, rest...) * x + c0;
  }
}

// max(x, 0), which keeps a NaN.
template <class Real>
HOST_DEVICE Real positive_part(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
  }
#endif
  return x < 0 ? Real(0) : x;
}

HOST_DEVICE float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  // Adding 1.5 * 2^23 rounds to a whole number, which the low bits then hold. The limits give 0 and infinity.
  constexpr float kRounder = 12582912.f;
  x = x < -127.f ? -127.f : x;
  x = x > 128.f ? 128.f : x;
  float scale = x + kRounder;
  const float fraction = x - (scale - kRounder);
  uint32_t bits;
  std::memcpy(&bits, &scale, sizeof bits);
  bits = (bits + 127) << 23;
  std::memcpy(&scale, &bits, sizeof bits);
  return scale * polynomial(fraction, 1.f, 0.693147203f, 0.240226479f, 0.0555033246f, 0.00961843735f, 0.0013398879f,
                            0.000153533747f);
#endif
}

// 1 / (1 + exp(-x)).
template <Accuracy>
HOST_DEVICE double logistic(double x) {
  return 1 / (1 + exp(-x));
}
template <Accuracy accuracy>
HOST_DEVICE float logistic(float x) {
  constexpr float kLog2E = 1.44269504f;
#ifdef __CUDA_ARCH__
  if constexpr (accuracy == Accuracy::half) {
    asm("tanh.approx.f32 %0, %1;" : "=f"(x) : "f"(0.5f * x));
    return 0.5f * x + 0.5f;
  }
  return __fdividef(1.f, 1.f + power_of_two(-kLog2E * x));
#else
  return 1.f / (1.f + power_of_two(-kLog2E * x));
#endif
}

// x Phi(x), with Phi the normal distribution function.
template <Accuracy>
HOST_DEVICE Point<double> gelu(double x) {
  const double below = 0.5 * erfc(-0.7071067811865476 * x);
  return {x * below, below + x * 0.3989422804014327 * exp(-0.5 * x * x)};
}
// With a = |x|, the polynomials are minimax fits of log2 Phi(-a) and of gelu'(-a) / Phi(-a). They put the value within
// 2e-8 and the slope within 6e-8 (`half`: 7e-7 and 4e-5), for one exponential where erf and the density take two.
template <Accuracy accuracy>
HOST_DEVICE Point<float> gelu(float x) {
  constexpr float kTailIsZero = 14.f;
  const float a = fabsf(x) < kTailIsZero ? fabsf(x) : kTailIsZero;
  float log_tail, ratio;
  if constexpr (accuracy == Accuracy::half) {
    log_tail = polynomial(a, -1.f, -1.15107016f, -0.459368185f, -0.0523880645f, 0.0073006795f, -0.000502870765f);
    ratio = polynomial(a, 1.f, -0.796416516f, -0.645255348f, -0.0947827546f, 0.0115122877f);
  } else {
    log_tail = polynomial(a, -1.f, -1.15110604f, -0.459198281f, -0.0525336155f, 0.00712686899f, -0.000191706782f,
                          -0.000161292379f, 3.37374866e-05f, -2.33491954e-06f);
    ratio = polynomial(a, 1.f, -0.797888957f, -0.636551492f, -0.109350979f, 0.0199286709f, -0.000796204834f,
                       -0.000616586055f, 0.000152596368f, -1.20628853e-05f);
  }
  const float tail = power_of_two(log_tail);
  return {positive_part(x) - a * tail, 0.5f + copysignf(0.5f - tail * ratio, x)};
}

}  // namespace engine::math
