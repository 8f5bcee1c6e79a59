// The update of all of a model's parameters at once: measure the gradients, decide on the step, and apply each rule's
// passes. The arithmetic is here and in rules/, so both back ends share it.
//
// A gradient buffer rests at -0.0. Adding any number but -0.0 changes those bits, so a buffer that still holds
// nothing else got no gradient on any device, and its parameter is left alone, as torch does for `grad is None`.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels/fp8_weights.h"

namespace engine::kernels {

constexpr int64_t kChunk = kFp8Part;  // the elements that one block, or one CPU task, takes at a time
constexpr float kNoGradient = -0.f;

HOST_DEVICE uint32_t differs_from_no_gradient(float gradient) {
  uint32_t bits;
  memcpy(&bits, &gradient, sizeof bits);
  return bits ^ 0x80000000u;
}

enum class Rule { adamw, lamb, muon };

// One parameter, or one of the matrices that are stacked in it.
struct Slot {
  float* weight;           // null for a frozen one that is in half precision, and so is its own `copy`
  float *gradient, *mean;  // null for a frozen one
  float* variance;         // null too where the rule keeps none
  uint16_t* direction;     // bf16, for a rule that works on it between two passes; else null
  void* copy;              // the weight in half precision, or null
  uint8_t* fp8_bytes;      // that copy in e4m3, or null
  Fp8Range* fp8_range;     // of the product's whole matrix
  Fp8Extent* fp8_parts;    // one for each chunk
  int64_t* updates;        // how often it was updated; null in all but the first matrix of a parameter
  int64_t size, first_chunk;
  double peak_rate;
  float weight_decay, direction_gain;
  Rule rule;
  bool aligned;      // all its tensors start on 16 bytes
  bool overwritten;  // a backward can overwrite its gradient
};

// Of gradients: the sum of squares, and more than 0 where any was written. Of a pass: see `Element`.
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

struct UpdateSettings {
  double peak_rate;  // the one that is reported; each slot has its own
  double beta1, beta2, eps;
  bool bias_correction;
  double lowest_trust, highest_trust;
  double momentum;
  double clipping;  // 0: none
  bool dynamic_loss_scale;
};

// What lives on the device from step to step. `Scalars` in engine/runtime/reports.py lists the same fields.
struct OptimizerScalars {
  double step, schedule_factor;
  double loss_scale, nominal_weight;  // a backward multiplies by loss_scale * weight / nominal_weight
  double steps_at_this_scale, skipped_steps, skipped_in_a_row;
  double rate, loss, gradient_norm, skipped, gradient_factor;  // of the last step
};

// Summed over a step's micro-batches and devices.
struct StepTotals {
  float weight, weighted_loss;
};

// Sets each copy to its weight, rounded. As after an update, RoundWeights must follow for those in FP8.
struct RoundCopies {
  SlotTable table;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

// What every kernel of an update is given.
struct Update {
  static constexpr double kStepsBeforeGrowth = 1000, kHighestLossScale = 0x1p32;

  SlotTable table;
  UpdateSettings settings;
  OptimizerScalars* scalars;
  StepTotals* totals;   // cleared for the next step
  SumPair* chunk_sums;  // [chunks], scratch
  SlotStep* steps;      // [slots], scratch
  bool leaves_stale;    // the next backward will overwrite the gradients that it can, so a GPU does not clear those

  // Whether the step is taken, and what multiplies its gradients. `squares` is the sum over all of them, still scaled.
  HOST_DEVICE void decide(double squares) const {
    OptimizerScalars& s = *scalars;
    const double weight = totals->weight;
    const bool empty = weight == 0;
    const double unscale = empty ? 0 : s.nominal_weight / (s.loss_scale * weight);
    s.loss = empty ? 0 : totals->weighted_loss / weight;
    s.gradient_norm = empty ? 0 : sqrt(squares) * unscale;
    s.gradient_factor = unscale * (settings.clipping > 0 ? fmin(1., settings.clipping / (s.gradient_norm + 1e-6)) : 1.);
    const bool overflowed = !std::isfinite(s.gradient_norm), failed = overflowed || !std::isfinite(s.loss);
    s.step += 1;
    s.rate = settings.peak_rate * s.schedule_factor;
    s.skipped = empty || failed;
    s.skipped_steps += s.skipped;
    *totals = {0, 0};
    if (empty) return;

    s.skipped_in_a_row = failed ? s.skipped_in_a_row + 1 : 0;
    // A power of two, so that it changes no rounding. It follows a weight that outgrows it, lest fp16 overflow.
    if (std::isfinite(weight)) s.nominal_weight = fmax(s.nominal_weight, exp2(floor(log2(weight))));
    if (settings.dynamic_loss_scale && (overflowed || ++s.steps_at_this_scale >= kStepsBeforeGrowth)) {
      s.loss_scale = overflowed ? fmax(s.loss_scale / 2, 1.) : fmin(s.loss_scale * 2, kHighestLossScale);
      s.steps_at_this_scale = 0;
    }
  }

  // After `decide`, while the slot's sums are still those of its gradient.
  HOST_DEVICE void prepare(int64_t slot) const {
    SlotStep& step = steps[slot];
    step.updates = !scalars->skipped && step.sums.second > 0;
    if (!step.updates || !table.slots[slot].updates) return;
    const double count = ++*table.slots[slot].updates;
    step.mean_correction = settings.bias_correction ? 1 / (1 - pow(settings.beta1, count)) : 1;
    step.deviation_correction = settings.bias_correction ? 1 / sqrt(1 - pow(settings.beta2, count)) : 1;
  }

  HOST_DEVICE double rate(int64_t slot) const { return table.slots[slot].peak_rate * scalars->schedule_factor; }
};

// Leaves the sums of each slot's gradient, taken in a fixed order.
struct MeasureGradients {
  Update update;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

// `Update::decide`, and `Update::prepare` for each slot.
struct DecideStep {
  Update update;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

// One element of each of a slot's tensors.
struct Element {
  float weight, gradient, mean, variance;
  uint16_t direction;
  float first, second;  // the squares of each are added up into the slot's sums
};

// The fields of an Element. Reading the gradient clears it, and writing the weight rounds its copy.
enum Field : unsigned { kWeight = 1, kGradient = 2, kMean = 4, kVariance = 8, kDirection = 16, kSums = 32 };

// One pass over the slots of a rule. A `Pass` has the constants `kRule`, `kReads` and `kWrites`, is made from an Update
// and a slot's index, and is called with each Element of the slots that the step updates.
template <class Pass>
struct ApplyPass {
  Update update;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

// AdamW's pass over some chunks of slots that have no FP8 copy. In the background it keeps to a share of the
// multiprocessors that suffices to fill the memory bus, and leaves the others to another stream.
struct ApplyAdamWTo {
  Update update;
  int64_t first_chunk, end_chunk;
  bool in_background;

  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels
