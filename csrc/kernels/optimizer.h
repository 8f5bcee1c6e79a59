// AdamW and LAMB over all of a model's parameters at once. The arithmetic is here, so both back ends share it.
//
// A gradient buffer rests at -0.0. Adding any number but -0.0 changes those bits, so a buffer that still holds
// nothing else got no gradient on any device, and its parameter is left alone, as torch does for `grad is None`.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels/types.h"

namespace engine::kernels {

constexpr int64_t kChunk = 8192;  // the elements that one block, or one CPU task, takes at a time
constexpr float kNoGradient = -0.f;

HOST_DEVICE uint32_t differs_from_no_gradient(float gradient) {
  uint32_t bits;
  memcpy(&bits, &gradient, sizeof bits);
  return bits ^ 0x80000000u;
}

// One parameter.
struct Slot {
  float* weight;
  float *gradient, *mean, *variance;  // null for a frozen one
  void* copy;                         // the weight in half precision, or null
  int64_t size, first_chunk;
  bool decays;
  bool aligned;  // all five start on 16 bytes
};

// Of gradients: the sum of squares, and more than 0 where any was written.
// Of LAMB's moments: the sums of squares of the weights and of their directions.
struct SumPair {
  double first, second;
};

// What the passes of one step tell each other about a slot.
struct SlotStep {
  SumPair sums;
  float mean_correction, deviation_correction;
  bool updates;
};

struct Chunk {
  int64_t slot, begin, end;
};

struct SlotTable {
  const Slot* slots;
  const int32_t* slot_of_chunk;
  int64_t slot_count, chunk_count;
  Type copy_type;

  HOST_DEVICE Chunk chunk(int64_t index) const {
    const int64_t slot = slot_of_chunk[index], size = slots[slot].size;
    const int64_t begin = (index - slots[slot].first_chunk) * kChunk;
    return {slot, begin, begin + kChunk < size ? begin + kChunk : size};
  }
};

struct UpdateRule {
  bool lamb;
  double beta1, beta2, eps, weight_decay;
  bool bias_correction;
  double lowest_trust, highest_trust;
  double clipping;  // 0: none
  bool dynamic_loss_scale;
};

// What lives on the device from step to step. `Scalars` in engine/runtime/reports.py lists the same fields.
struct OptimizerScalars {
  double step, rate;
  double loss_scale, nominal_weight;  // a backward multiplies by loss_scale * weight / nominal_weight
  double steps_at_this_scale, skipped_steps, skipped_in_a_row;
  double loss, gradient_norm, skipped, gradient_factor;  // of the last step
};

// Summed over a step's micro-batches and devices.
struct StepTotals {
  float weight, weighted_loss;
};

// One slot's arithmetic in one step.
struct Adam {
  float gradient_factor, mean_share, beta2, variance_share, mean_correction, deviation_correction, eps, decay;

  HOST_DEVICE void absorb(float gradient, float& mean, float& variance) const {
    gradient *= gradient_factor;
    mean += mean_share * (gradient - mean);
    variance = beta2 * variance + variance_share * gradient * gradient;
  }
  HOST_DEVICE float direction(float weight, float mean, float variance) const {
    return mean * mean_correction / (sqrtf(variance) * deviation_correction + eps) + decay * weight;
  }
};

// Sets each copy to its weight, rounded.
struct RoundCopies {
  SlotTable table;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

enum class Pass { adamw, lamb_moments, lamb_weights };

// A pass for the gradient's norm, in a fixed order, and one that unscales, clips, updates, rounds the copies and
// clears the gradients. LAMB's last pass is two, since a weight's step needs the norm of its whole direction.
struct OptimizerStep {
  static constexpr double kStepsBeforeGrowth = 1000, kHighestLossScale = 0x1p32;

  SlotTable table;
  UpdateRule rule;
  OptimizerScalars* scalars;
  StepTotals* totals;   // cleared for the next step
  int64_t* updates;     // [slots]: how often each was updated
  SumPair* chunk_sums;  // [chunks], scratch
  SlotStep* steps;      // [slots], scratch

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;

  // Whether the step is taken, and what multiplies its gradients. `squares` is the sum over all of them, still scaled.
  HOST_DEVICE void decide(double squares) const {
    OptimizerScalars& s = *scalars;
    const double weight = totals->weight;
    const bool empty = weight == 0;
    const double unscale = empty ? 0 : s.nominal_weight / (s.loss_scale * weight);
    s.loss = empty ? 0 : totals->weighted_loss / weight;
    s.gradient_norm = empty ? 0 : sqrt(squares) * unscale;
    s.gradient_factor = unscale * (rule.clipping > 0 ? fmin(1., rule.clipping / (s.gradient_norm + 1e-6)) : 1.);
    const bool overflowed = !std::isfinite(s.gradient_norm), failed = overflowed || !std::isfinite(s.loss);
    s.step += 1;
    s.skipped = empty || failed;
    s.skipped_steps += s.skipped;
    *totals = {0, 0};
    if (empty) return;

    s.skipped_in_a_row = failed ? s.skipped_in_a_row + 1 : 0;
    // A power of two, so that it changes no rounding. It follows a weight that outgrows it, lest fp16 overflow.
    if (std::isfinite(weight)) s.nominal_weight = fmax(s.nominal_weight, exp2(floor(log2(weight))));
    if (rule.dynamic_loss_scale && (overflowed || ++s.steps_at_this_scale >= kStepsBeforeGrowth)) {
      s.loss_scale = overflowed ? fmax(s.loss_scale / 2, 1.) : fmin(s.loss_scale * 2, kHighestLossScale);
      s.steps_at_this_scale = 0;
    }
  }

  // After `decide`, while the slot's sums are still those of its gradient.
  HOST_DEVICE void prepare(int64_t slot) const {
    SlotStep& step = steps[slot];
    step.updates = !scalars->skipped && step.sums.second > 0;
    if (!step.updates) return;
    const double count = ++updates[slot];
    step.mean_correction = rule.bias_correction ? 1 / (1 - pow(rule.beta1, count)) : 1;
    step.deviation_correction = rule.bias_correction ? 1 / sqrt(1 - pow(rule.beta2, count)) : 1;
  }

  HOST_DEVICE Adam adam(int64_t slot) const {
    return {float(scalars->gradient_factor),
            float(1 - rule.beta1),
            float(rule.beta2),
            float(1 - rule.beta2),
            steps[slot].mean_correction,
            steps[slot].deviation_correction,
            float(rule.eps),
            table.slots[slot].decays ? float(rule.weight_decay) : 0.f};
  }

  // What multiplies the slot's direction. For LAMB, its sums must be those of the moments' pass.
  HOST_DEVICE float step_size(int64_t slot) const {
    const SumPair sums = steps[slot].sums;
    if (!rule.lamb || sums.first == 0 || sums.second == 0) return scalars->rate;
    const float trust = sqrtf(float(sums.first)) / sqrtf(float(sums.second));
    return scalars->rate * fminf(fmaxf(trust, rule.lowest_trust), rule.highest_trust);
  }
};

}  // namespace engine::kernels
