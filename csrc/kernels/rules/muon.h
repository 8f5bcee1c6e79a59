// Muon's three passes, which round where torch.optim.Muon does. Between the second and the third,
// engine/runtime/optimizers/muon.py orthogonalizes the directions.
#pragma once

#include "kernels/optimizer.h"

namespace engine::kernels {

// To the nearest, ties to even. No NaN comes here: a step that has one is skipped.
HOST_DEVICE uint16_t to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

HOST_DEVICE float from_bf16(uint16_t half) {
  const uint32_t bits = uint32_t(half) << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Nesterov's momentum.
struct MuonMomentum {
  static constexpr Rule kRule = Rule::muon;
  static constexpr unsigned kReads = kGradient | kMean, kWrites = kMean | kDirection | kSums;

  float gradient_factor, share;

  HOST_DEVICE MuonMomentum(const Update& update, int64_t)
      : gradient_factor(update.scalars->gradient_factor), share(1 - update.settings.momentum) {}
  HOST_DEVICE void operator()(Element& e) const {
    const float gradient = e.gradient * gradient_factor;
    e.mean += share * (gradient - e.mean);
    e.direction = to_bf16(e.mean + share * (gradient - e.mean));
    e.first = from_bf16(e.direction);
  }
};

// Brings the singular values to at most 1, from where the iteration converges.
struct MuonNormalize {
  static constexpr Rule kRule = Rule::muon;
  static constexpr unsigned kReads = kDirection, kWrites = kDirection;

  float inverse_norm;

  HOST_DEVICE MuonNormalize(const Update& update, int64_t slot)
      : inverse_norm(1 / from_bf16(to_bf16(fmaxf(sqrtf(float(update.steps[slot].sums.first)), 1e-7f)))) {}
  HOST_DEVICE void operator()(Element& e) const { e.direction = to_bf16(from_bf16(e.direction) * inverse_norm); }
};

struct MuonWeights {
  static constexpr Rule kRule = Rule::muon;
  static constexpr unsigned kReads = kWeight | kDirection, kWrites = kWeight;

  float rate, gain, decay;

  HOST_DEVICE MuonWeights(const Update& update, int64_t slot)
      : rate(update.rate(slot)),
        gain(update.table.slots[slot].direction_gain),
        decay(update.table.slots[slot].weight_decay) {}
  HOST_DEVICE void operator()(Element& e) const {
    e.weight -= rate * (gain * from_bf16(e.direction) + decay * e.weight);
  }
};

}  // namespace engine::kernels
