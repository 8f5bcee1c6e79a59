#include "kernels/optimizer.h"

#include "cpu/common.h"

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

void round_copy(const Slot& slot, const Chunk& chunk, Type type) {
  if (slot.copy)
    cpu::write(Destination{slot.copy, type}, chunk.begin, chunk.end - chunk.begin, slot.weight + chunk.begin);
}

void measure_gradients(const OptimizerStep& args) {
  for_each_chunk(args.table, [&](int64_t index, const Chunk& chunk, const Slot& slot) {
    if (!slot.gradient) return;
    uint32_t written = 0;
    for (int64_t i = chunk.begin; i < chunk.end; ++i) written |= differs_from_no_gradient(slot.gradient[i]);
    args.chunk_sums[index] = {sum_of_squares(slot.gradient + chunk.begin, chunk.end - chunk.begin), double(written)};
  });
}

// Returns the sum of the slots' first sums.
double sum_slots(const OptimizerStep& args) {
  double total = 0;
  for (int64_t s = 0; s < args.table.slot_count; ++s) {
    const Slot& slot = args.table.slots[s];
    SumPair& sums = args.steps[s].sums = {0, 0};
    for (int64_t c = 0; slot.gradient && c < ceil_div(slot.size, kChunk); ++c) {
      sums.first += args.chunk_sums[slot.first_chunk + c].first;
      sums.second += args.chunk_sums[slot.first_chunk + c].second;
    }
    total += sums.first;
  }
  return total;
}

// One loop, so that the divisions run while memory is waited for.
template <Pass pass>
void update(const OptimizerStep& args) {
  constexpr bool moves_moments = pass != Pass::lamb_weights, moves_weights = pass != Pass::lamb_moments;
  for_each_chunk(args.table, [&](int64_t index, const Chunk chunk, const Slot slot) {
    if (!args.steps[chunk.slot].updates) {
      if (moves_moments && slot.gradient)
        std::fill(slot.gradient + chunk.begin, slot.gradient + chunk.end, kNoGradient);
      return;
    }
    const Adam adam = args.adam(chunk.slot);
    const float step_size = moves_weights ? args.step_size(chunk.slot) : 0;
    float directions[kChunk];
#pragma omp simd
    for (int64_t i = chunk.begin; i < chunk.end; ++i) {
      if (moves_moments) {
        adam.absorb(slot.gradient[i], slot.mean[i], slot.variance[i]);
        slot.gradient[i] = kNoGradient;
      }
      const float direction = adam.direction(slot.weight[i], slot.mean[i], slot.variance[i]);
      if (moves_weights) {
        slot.weight[i] -= step_size * direction;
      } else {
        directions[i - chunk.begin] = direction;
      }
    }
    if (moves_weights) return round_copy(slot, chunk, args.table.copy_type);
    const int64_t count = chunk.end - chunk.begin;
    args.chunk_sums[index] = {sum_of_squares(slot.weight + chunk.begin, count), sum_of_squares(directions, count)};
  });
}

}  // namespace

void RoundCopies::on_cpu() const {
  for_each_chunk(table,
                 [&](int64_t, const Chunk& chunk, const Slot& slot) { round_copy(slot, chunk, table.copy_type); });
}

void OptimizerStep::on_cpu() const {
  measure_gradients(*this);
  decide(sum_slots(*this));
  for (int64_t slot = 0; slot < table.slot_count; ++slot) prepare(slot);
  if (rule.lamb) {
    update<Pass::lamb_moments>(*this);
    sum_slots(*this);
    update<Pass::lamb_weights>(*this);
  } else {
    update<Pass::adamw>(*this);
  }
}

}  // namespace engine::kernels
