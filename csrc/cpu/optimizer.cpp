#include "kernels/optimizer.h"

#include "cpu/common.h"
#include "kernels/rules/passes.h"

namespace engine::kernels {
namespace {

template <class Body>
void for_each_chunk(const SlotTable& table, const Body& body) {
  at::parallel_for(0, table.chunk_count, 4, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const Chunk chunk = table.chunk(index);
      body(index, chunk, table.slots[chunk.slot]);
    }
  });
}

// One sum for each vector lane, since the compiler may not reorder a single one.
float sum_of_squares(const float* values, int64_t count) {
  constexpr int kLanes = 32;
  float lanes[kLanes] = {}, sum = 0;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += values[i + lane] * values[i + lane];
  }
  for (; i < count; ++i) sum += values[i] * values[i];
  for (float lane : lanes) sum += lane;
  return sum;
}

void round_copies(const SlotTable& table, const Chunk& chunk, const Slot& slot) {
  const int64_t count = chunk.end - chunk.begin;
  if (slot.weight && slot.copy) cpu::write({slot.copy, table.copy_type}, chunk.begin, count, slot.weight + chunk.begin);
  if (!slot.fp8_bytes) return;
  slot.fp8_parts[chunk.begin / kChunk] =
      round_part_on_cpu({slot.copy, table.copy_type}, chunk.begin, chunk.end, slot.fp8_bytes, slot.fp8_range->scale);
}

void sum_slots(const Update& args) {
  for (int64_t s = 0; s < args.table.slot_count; ++s) {
    const Slot& slot = args.table.slots[s];
    SumPair& sums = args.steps[s].sums = {0, 0};
    for (int64_t c = 0; slot.gradient && c < ceil_div(slot.size, kChunk); ++c) {
      sums.first += args.chunk_sums[slot.first_chunk + c].first;
      sums.second += args.chunk_sums[slot.first_chunk + c].second;
    }
  }
}

// A function of its own, since a struct that is declared in a simd loop is not kept in registers.
template <class Pass>
HOST_DEVICE void apply_to_element(const Pass& pass, const Slot& slot, int64_t i, float& first, float& second) {
  Element element{};
  if (Pass::kReads & kWeight) element.weight = slot.weight[i];
  if (Pass::kReads & kGradient) element.gradient = slot.gradient[i], slot.gradient[i] = kNoGradient;
  if (Pass::kReads & kMean) element.mean = slot.mean[i];
  if (Pass::kReads & kVariance) element.variance = slot.variance[i];
  if (Pass::kReads & kDirection) element.direction = slot.direction[i];
  pass(element);
  if (Pass::kWrites & kWeight) slot.weight[i] = element.weight;
  if (Pass::kWrites & kMean) slot.mean[i] = element.mean;
  if (Pass::kWrites & kVariance) slot.variance[i] = element.variance;
  if (Pass::kWrites & kDirection) slot.direction[i] = element.direction;
  if (Pass::kWrites & kSums) first = element.first, second = element.second;
}

}  // namespace

void RoundCopies::on_cpu() const {
  for_each_chunk(table, [&](int64_t, const Chunk& chunk, const Slot& slot) { round_copies(table, chunk, slot); });
}

void MeasureGradients::on_cpu() const {
  for_each_chunk(update.table, [&](int64_t index, const Chunk& chunk, const Slot& slot) {
    if (!slot.gradient) return;
    uint32_t written = 0;
    for (int64_t i = chunk.begin; i < chunk.end; ++i) written |= differs_from_no_gradient(slot.gradient[i]);
    update.chunk_sums[index] = {sum_of_squares(slot.gradient + chunk.begin, chunk.end - chunk.begin), double(written)};
  });
  sum_slots(update);
}

void DecideStep::on_cpu() const {
  double squares = 0;
  for (int64_t slot = 0; slot < update.table.slot_count; ++slot) squares += update.steps[slot].sums.first;
  update.decide(squares);
  for (int64_t slot = 0; slot < update.table.slot_count; ++slot) update.prepare(slot);
}

// One loop, so that the divisions run while memory is waited for.
template <class Pass>
void ApplyPass<Pass>::on_cpu() const {
  for_each_chunk(update.table, [&](int64_t index, const Chunk chunk, const Slot slot) {
    if (slot.rule != Pass::kRule || !slot.gradient) return;
    if (!update.steps[chunk.slot].updates) {
      if (Pass::kReads & kGradient) std::fill(slot.gradient + chunk.begin, slot.gradient + chunk.end, kNoGradient);
      return;
    }
    const Pass pass(update, chunk.slot);
    const int64_t count = chunk.end - chunk.begin;
    float first[kChunk], second[kChunk];
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) apply_to_element(pass, slot, chunk.begin + i, first[i], second[i]);
    if (Pass::kWrites & kWeight) round_copies(update.table, chunk, slot);
    if (Pass::kWrites & kSums) {
      update.chunk_sums[index] = {sum_of_squares(first, count), sum_of_squares(second, count)};
    }
  });
  if (Pass::kWrites & kSums) sum_slots(update);
}

#define INSTANTIATE(Pass) template void ApplyPass<Pass>::on_cpu() const;
FOR_EACH_OPTIMIZER_PASS(INSTANTIATE)

}  // namespace engine::kernels
