#include "ops/optimizer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <map>

#include "ops/fp8.h"

namespace engine::ops {
namespace {

// Null for no tensor.
template <class T>
T* checked(const std::optional<Tensor>& tensor, at::ScalarType type, int64_t size, at::Device device) {
  if (!tensor) return nullptr;
  TORCH_CHECK_VALUE(
      tensor->scalar_type() == type && tensor->numel() == size && tensor->device() == device && tensor->is_contiguous(),
      "the optimizer needs ", size, " contiguous ", name_of(type), " on ", device, "; got ", tensor->sizes(), " ",
      name_of(tensor->scalar_type()), " on ", tensor->device());
  return pointer<T>(*tensor);
}

template <class T>
Tensor upload(const std::vector<T>& items, at::Device device) {
  Tensor bytes = at::empty({int64_t(items.size() * sizeof(T))}, at::kByte);
  std::copy(items.begin(), items.end(), pointer<T>(bytes));
  return bytes.to(device);
}

template <class T>
Tensor scratch(int64_t count, at::Device device) {
  return at::zeros({count * int64_t(sizeof(T))}, at::TensorOptions(device).dtype(at::kByte));
}

kernels::Slot slot_of(const OptimizedParameter& given, int64_t first_chunk, at::ScalarType half, at::Device device) {
  const bool has_state = given.rule == kernels::Rule::muon ? bool(given.direction) : given.variance && given.updates;
  TORCH_CHECK_VALUE(!given.gradient || (given.weight && given.mean && has_state),
                    "a parameter with a gradient needs its rule's state");
  kernels::Slot slot{};
  slot.size = (given.weight ? given.weight : given.copy).value().numel();
  slot.first_chunk = first_chunk;
  slot.weight = checked<float>(given.weight, at::kFloat, slot.size, device);
  slot.gradient = checked<float>(given.gradient, at::kFloat, slot.size, device);
  slot.mean = checked<float>(given.mean, at::kFloat, slot.size, device);
  slot.variance = checked<float>(given.variance, at::kFloat, slot.size, device);
  slot.direction = checked<uint16_t>(given.direction, at::kBFloat16, slot.size, device);
  slot.copy = checked<void>(given.copy, half, slot.size, device);
  slot.fp8_bytes = checked<uint8_t>(given.fp8_bytes, at::kByte, slot.size, device);
  slot.fp8_range = checked<kernels::Fp8Range>(given.fp8_range, at::kFloat, 4, device);
  TORCH_INTERNAL_ASSERT(!slot.fp8_bytes || (slot.copy && slot.fp8_range && slot.size % kernels::kFp8Span == 0));
  slot.updates = checked<int64_t>(given.updates, at::kLong, 1, device);
  slot.rule = given.rule;
  slot.peak_rate = given.peak_rate;
  slot.weight_decay = given.weight_decay;
  slot.direction_gain = given.direction_gain;
  slot.overwritten = given.overwritten;
  slot.aligned = is_aligned(slot.weight) && is_aligned(slot.gradient) && is_aligned(slot.mean) &&
                 is_aligned(slot.variance) && is_aligned(slot.direction) && is_aligned(slot.copy);
  return slot;
}

}  // namespace

Optimizer::Optimizer(std::vector<OptimizedParameter> parameters, const kernels::UpdateSettings& settings,
                     Tensor scalars, Tensor totals)
    : parameters_(std::move(parameters)), scalars_(std::move(scalars)), totals_(std::move(totals)) {
  using namespace kernels;
  const at::Device device = scalars_.device();
  check_device(device);
  at::ScalarType half = at::kBFloat16;
  for (const auto& parameter : parameters_) {
    if (parameter.copy && parameter.copy->scalar_type() == at::kHalf) half = at::kHalf;
  }
  std::vector<Slot> slots;
  std::vector<int32_t> slot_of_chunk;
  first_chunks_ = {0};
  for (const auto& parameter : parameters_) {
    slots.push_back(slot_of(parameter, slot_of_chunk.size(), half, device));
    slot_of_chunk.insert(slot_of_chunk.end(), ceil_div(slots.back().size, kChunk), int32_t(slots.size() - 1));
    first_chunks_.push_back(slot_of_chunk.size());
  }
  TORCH_CHECK_VALUE(!slot_of_chunk.empty(), "the optimizer needs a parameter with elements; got none");
  plan_fp8_copies(slots);
  slots_ = upload(slots, device);
  slot_of_chunk_ = upload(slot_of_chunk, device);
  chunk_sums_ = scratch<SumPair>(slot_of_chunk.size(), device);
  slot_steps_ = scratch<SlotStep>(slots.size(), device);
  const SlotTable table{pointer<Slot>(slots_), pointer<int32_t>(slot_of_chunk_), int64_t(slots.size()),
                        int64_t(slot_of_chunk.size()), half == at::kHalf ? Type::fp16 : Type::bf16};
  update_ = {table,
             settings,
             checked<OptimizerScalars>(scalars_, at::kDouble, sizeof(OptimizerScalars) / sizeof(double), device),
             checked<StepTotals>(totals_, at::kFloat, sizeof(StepTotals) / sizeof(float), device),
             pointer<SumPair>(chunk_sums_),
             pointer<SlotStep>(slot_steps_)};
}

// The parts of all that share a range lie together, and the first of them settles it.
void Optimizer::plan_fp8_copies(std::vector<kernels::Slot>& slots) {
  using namespace kernels;
  std::map<Fp8Range*, std::vector<size_t>> sharers;
  int64_t count = 0;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (slots[i].fp8_bytes) sharers[slots[i].fp8_range].push_back(i), count += ceil_div(slots[i].size, kChunk);
  }
  fp8_parts_ = scratch<Fp8Extent>(count, scalars_.device());
  Fp8Extent* next = pointer<Fp8Extent>(fp8_parts_);
  for (const auto& [range, indices] : sharers) {
    const size_t first = fp8_copies_.size();
    for (const size_t i : indices) {
      Slot& slot = slots[i];
      slot.fp8_parts = std::exchange(next, next + ceil_div(slot.size, kChunk));
      fp8_copies_.push_back(
          {slot.copy, slot.fp8_bytes, range, slot.fp8_parts, slot.size, int(parameters_[i].copy->size(1)), 0});
    }
    fp8_copies_[first].part_count = next - fp8_copies_[first].parts;
  }
}

void Optimizer::apply_adamw_to(size_t first, size_t end, bool in_background) const {
  TORCH_CHECK_VALUE(scalars_.is_cuda() && fp8_copies_.empty(), "AdamW runs in parts on a GPU only, and not in FP8");
  const kernels::ApplyAdamWTo kernel{update_, first_chunks_.at(first), first_chunks_.at(end), in_background};
  if (kernel.first_chunk >= kernel.end_chunk) return;
#ifdef WITH_CUDA
  const c10::DeviceGuard guard(scalars_.device());
  kernel.on_cuda(gpu_of(scalars_.device()));
#endif
}

void Optimizer::finish() const {
  const c10::DeviceGuard guard(scalars_.device());
  round_weights(fp8_copies_, update_.table.copy_type, true, scalars_.device());
}

}  // namespace engine::ops
