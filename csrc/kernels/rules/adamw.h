// AdamW, in one pass.
#pragma once

#include "kernels/optimizer.h"

namespace engine::kernels {

// Adam's moments and direction for one slot in one step.
class Adam {
 public:
  HOST_DEVICE Adam(const Update& update, int64_t slot)
      : gradient_factor_(update.scalars->gradient_factor),
        mean_share_(1 - update.settings.beta1),
        beta2_(update.settings.beta2),
        variance_share_(1 - update.settings.beta2),
        mean_correction_(update.steps[slot].mean_correction),
        deviation_correction_(update.steps[slot].deviation_correction),
        eps_(update.settings.eps),
        decay_(update.table.slots[slot].weight_decay) {}

  HOST_DEVICE void absorb(Element& e) const {
    const float gradient = e.gradient * gradient_factor_;
    e.mean += mean_share_ * (gradient - e.mean);
    e.variance = beta2_ * e.variance + variance_share_ * gradient * gradient;
  }
  HOST_DEVICE float direction(const Element& e) const {
    return e.mean * mean_correction_ / (sqrtf(e.variance) * deviation_correction_ + eps_) + decay_ * e.weight;
  }

 private:
  float gradient_factor_, mean_share_, beta2_, variance_share_, mean_correction_, deviation_correction_, eps_, decay_;
};

struct AdamW {
  static constexpr Rule kRule = Rule::adamw;
  static constexpr unsigned kWrites = kWeight | kMean | kVariance, kReads = kWrites | kGradient;

  Adam adam;
  float rate;

  HOST_DEVICE AdamW(const Update& update, int64_t slot) : adam(update, slot), rate(update.rate(slot)) {}
  HOST_DEVICE void operator()(Element& e) const {
    adam.absorb(e);
    e.weight -= rate * adam.direction(e);
  }
};

}  // namespace engine::kernels
