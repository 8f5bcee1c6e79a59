// The one table of activations, which the CPU, CUDA, the Hopper GEMM and Python all read. To add one, write its
// curve and give it a row.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "kernels/activation_math.h"

namespace engine {

// Name, curve, and whether it is gated: curve(gate) * up, from an input that holds the gate and then `up`.
#define ENGINE_ACTIVATIONS(ROW)          \
  ROW(gelu, gelu, false)                 \
  ROW(gelu_tanh, gelu_tanh, false)       \
  ROW(silu, silu, false)                 \
  ROW(relu, relu, false)                 \
  ROW(leaky_relu, leaky_relu, false)     \
  ROW(squared_relu, squared_relu, false) \
  ROW(star_relu, star_relu, false)       \
  ROW(smelu, smelu, false)               \
  ROW(glu, sigmoid, true)                \
  ROW(geglu, gelu, true)                 \
  ROW(swiglu, silu, true)

// Each curve gives its value and its slope at x.
template <class Real, math::Accuracy accuracy>
struct Curves {
  using Point = math::Point<Real>;

  static HOST_DEVICE Point gelu(Real x) { return math::gelu<accuracy>(x); }

  static HOST_DEVICE Point gelu_tanh(Real x) {
    constexpr Real linear = 1.5957691216057308, cubic = 0.044715 * 1.5957691216057308;  // 2 sqrt(2 / pi)
    const Point s = sigmoid(x * (linear + cubic * (x * x)));
    return {x * s.value, s.value + x * s.slope * (linear + 3 * cubic * (x * x))};
  }

  static HOST_DEVICE Point sigmoid(Real x) { return math::logistic<accuracy>(x); }

  static HOST_DEVICE Point silu(Real x) {
    const Point s = sigmoid(x);
    return {x * s.value, s.value + x * s.slope};
  }

  static HOST_DEVICE Point relu(Real x) { return {math::positive_part(x), Real(x <= 0 ? 0 : 1)}; }

  static HOST_DEVICE Point leaky_relu(Real x) {
    const Real slope = x > 0 ? Real(1) : Real(0.01);
    return {slope * x, slope};
  }

  static HOST_DEVICE Point squared_relu(Real x) {
    const Real r = math::positive_part(x);
    return {r * r, 2 * r};
  }

  static HOST_DEVICE Point star_relu(Real x) {
    const Real r = math::positive_part(x);
    return {Real(0.8944) * r * r - Real(0.4472), Real(2 * 0.8944) * r};
  }

  static HOST_DEVICE Point smelu(Real x) {
    const Real slope = math::positive_part(Real(0.25) * x + Real(0.5));
    return {x >= 2 ? x : 2 * slope * slope, x >= 2 ? Real(1) : slope};
  }
};

enum class Activation {
#define ROW(name, curve, has_gate) name,
  ENGINE_ACTIVATIONS(ROW)
#undef ROW
};

struct ActivationRow {
  Activation activation;
  std::string_view name;
  bool gated;
};

inline constexpr ActivationRow kActivations[] = {
#define ROW(name, curve, has_gate) {Activation::name, #name, has_gate},
    ENGINE_ACTIVATIONS(ROW)
#undef ROW
};

inline bool is_gated(Activation activation) { return kActivations[int(activation)].gated; }

inline Activation activation_named(std::string_view name) {
  for (const ActivationRow& row : kActivations) {
    if (row.name == name) return row.activation;
  }
  std::string valid;
  for (const ActivationRow& row : kActivations) valid.append(valid.empty() ? "" : ", ").append(row.name);
  throw std::invalid_argument("activation must be one of " + valid + "; got '" + std::string(name) + "'");
}

// Which rows a kernel can meet, so that it holds no code for the others.
enum class Family { plain, gated, all };

// Calls `body(curve)`, where `curve(x)` is the activation's math::Point at x. Put the loop inside `body`.
template <class Real, Family family, math::Accuracy accuracy = math::Accuracy::full, class Body>
HOST_DEVICE void with_curve(Activation activation, Body&& body) {
  switch (activation) {
#define ROW(name, curve, has_gate)                                        \
  case Activation::name:                                                  \
    if constexpr (family != (has_gate ? Family::plain : Family::gated)) { \
      body([](Real x) { return Curves<Real, accuracy>::curve(x); });      \
    }                                                                     \
    break;
    ENGINE_ACTIVATIONS(ROW)
#undef ROW
  }
}

}  // namespace engine
