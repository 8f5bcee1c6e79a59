// LAMB, in two passes, since a weight's step needs the norm of its whole direction.
#pragma once

#include "kernels/rules/adamw.h"

namespace engine::kernels {

struct LambMoments {
  static constexpr Rule kRule = Rule::lamb;
  static constexpr unsigned kReads = kWeight | kGradient | kMean | kVariance, kWrites = kMean | kVariance | kSums;

  Adam adam;

  HOST_DEVICE LambMoments(const Update& update, int64_t slot) : adam(update, slot) {}
  HOST_DEVICE void operator()(Element& e) const {
    adam.absorb(e);
    e.first = e.weight, e.second = adam.direction(e);
  }
};

struct LambWeights {
  static constexpr Rule kRule = Rule::lamb;
  static constexpr unsigned kReads = kWeight | kMean | kVariance, kWrites = kWeight;

  Adam adam;
  float step_size;

  HOST_DEVICE LambWeights(const Update& update, int64_t slot) : adam(update, slot), step_size(update.rate(slot)) {
    const SumPair sums = update.steps[slot].sums;
    if (sums.first == 0 || sums.second == 0) return;
    const float trust = sqrtf(float(sums.first)) / sqrtf(float(sums.second));
    step_size = update.rate(slot) * fminf(fmaxf(trust, update.settings.lowest_trust), update.settings.highest_trust);
  }
  HOST_DEVICE void operator()(Element& e) const { e.weight -= step_size * adam.direction(e); }
};

}  // namespace engine::kernels
