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
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Real, float>) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
  }
#endif
  return x < 0 ? Real(0) : x;
}

// For x <= 0.
HOST_DEVICE float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  // Adding 1.5 * 2^23 rounds to a whole number, which the low bits then hold. The limit gives 0.
  constexpr float kRounder = 12582912.f;
  x = x < -127.f ? -127.f : x;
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

HOST_DEVICE double power_of_two(double x) { return exp2(x); }

template <class Real>
HOST_DEVICE Real reciprocal(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) return __fdividef(1.f, x);
#endif
  return 1 / x;
}

// 1 / (1 + exp(-x)).
template <Accuracy accuracy, class Real>
HOST_DEVICE Point<Real> logistic(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (accuracy == Accuracy::half) {
    asm("tanh.approx.f32 %0, %1;" : "=f"(x) : "f"(0.5f * x));
    const float value = 0.5f * x + 0.5f;
    return {value, value - value * value};
  }
#endif
  // Both the value and 1 less it come without a subtraction, which would lose the tails.
  const Real decay = power_of_two(Real(-1.4426950408889634) * std::abs(x)), upper = reciprocal(1 + decay);
  return {x < 0 ? decay * upper : upper, decay * upper * upper};
}

// x Phi(x), with Phi the normal distribution function.
template <Accuracy>
HOST_DEVICE Point<double> gelu(double x) {
  const double below = 0.5 * erfc(-0.7071067811865476 * x);
  return {x * below, below + x * 0.3989422804014327 * exp(-0.5 * x * x)};
}
// The polynomials are minimax fits of log2 Phi(-|x|), which put the value within 2e-8 (`half`: 7e-7) at a third of the
// cost of erf. They fall without bound as |x| grows, so they need no clamp.
template <Accuracy accuracy>
HOST_DEVICE Point<float> gelu(float x) {
  const float a = std::abs(x);
  const float tail = power_of_two(
      accuracy == Accuracy::half
          ? polynomial(a, -1.f, -1.15107016f, -0.459368185f, -0.0523880645f, 0.0073006795f, -0.000502870765f)
          : polynomial(a, -1.f, -1.15110604f, -0.459198281f, -0.0525336155f, 0.00712686899f, -0.000191706782f,
                       -0.000161292379f, 3.37374866e-05f, -2.33491954e-06f));
  const float below = x > 0 ? 1.f - tail : tail, density = power_of_two(-0.72134752f * x * x - 1.32574806f);
  return {x * below, below + x * density};
}

}  // namespace engine::math
