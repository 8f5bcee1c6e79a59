#include "ops/optimizer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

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

}  // namespace

Optimizer::Optimizer(std::vector<OptimizedParameter> parameters) : parameters_(std::move(parameters)) {
  TORCH_CHECK_VALUE(!parameters_.empty(), "the optimizer needs a parameter; got none");
  const at::Device device = parameters_[0].weight.device();
  check_device(device);
  for (const auto& parameter : parameters_) {
    if (parameter.copy && parameter.copy->scalar_type() == at::kHalf) copy_type_ = Type::fp16;
  }
  std::vector<kernels::Slot> slots;
  std::vector<int32_t> slot_of_chunk;
  for (const auto& [weight, gradient, mean, variance, copy, decays] : parameters_) {
    TORCH_CHECK_VALUE(!gradient || (mean && variance), "a parameter with a gradient needs both moments");
    kernels::Slot slot{};
    slot.size = weight.numel();
    slot.first_chunk = slot_of_chunk.size();
    slot.decays = decays;
    slot.weight = checked<float>(weight, at::kFloat, slot.size, device);
    slot.gradient = checked<float>(gradient, at::kFloat, slot.size, device);
    slot.mean = checked<float>(mean, at::kFloat, slot.size, device);
    slot.variance = checked<float>(variance, at::kFloat, slot.size, device);
    slot.copy = checked<void>(copy, copy_type_ == Type::fp16 ? at::kHalf : at::kBFloat16, slot.size, device);
    slot.aligned = is_aligned(slot.weight) && is_aligned(slot.gradient) && is_aligned(slot.mean) &&
                   is_aligned(slot.variance) && is_aligned(slot.copy);
    slot_of_chunk.insert(slot_of_chunk.end(), ceil_div(slot.size, kernels::kChunk), int32_t(slots.size()));
    slots.push_back(slot);
  }
  TORCH_CHECK_VALUE(!slot_of_chunk.empty(), "the optimizer needs a parameter with elements; all are empty");
  slots_ = upload(slots, device);
  slot_of_chunk_ = upload(slot_of_chunk, device);
  chunk_sums_ = scratch<kernels::SumPair>(slot_of_chunk.size(), device);
  slot_steps_ = scratch<kernels::SlotStep>(slots.size(), device);
}

kernels::SlotTable Optimizer::table() const {
  return {pointer<kernels::Slot>(slots_), pointer<int32_t>(slot_of_chunk_), int64_t(parameters_.size()),
          slot_of_chunk_.numel() / int64_t(sizeof(int32_t)), copy_type_};
}

void Optimizer::round_copies() const {
  c10::DeviceGuard guard(slots_.device());
  launch(kernels::RoundCopies{table()}, slots_.device());
}

void Optimizer::step(const kernels::UpdateRule& rule, const Tensor& scalars, const Tensor& totals,
                     const Tensor& updates) const {
  using namespace kernels;
  const at::Device device = slots_.device();
  c10::DeviceGuard guard(device);
  launch(
      OptimizerStep{table(), rule,
                    checked<OptimizerScalars>(scalars, at::kDouble, sizeof(OptimizerScalars) / sizeof(double), device),
                    checked<StepTotals>(totals, at::kFloat, sizeof(StepTotals) / sizeof(float), device),
                    checked<int64_t>(updates, at::kLong, parameters_.size(), device), pointer<SumPair>(chunk_sums_),
                    pointer<SlotStep>(slot_steps_)},
      device);
}

}  // namespace engine::ops
