#include "autograd/rows.h"

#include "autograd/function.h"
#include "kernels/rows.h"

namespace engine::ops {
namespace {

// Each direction is the gradient of the other.
struct MoveRows : torch::autograd::Function<MoveRows> {
  using Input = std::pair<at::DimVector, at::ScalarType>;

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& positions, at::IntArrayRef shape,
                        at::ScalarType type) {
    context->save_for_backward({positions});
    const Entered call(input);
    Kept<Input>::put(context, {at::DimVector(input.sizes()), input.scalar_type()});
    const Tensor from = dense(input), places = dense(positions), output = call.take(shape, type);
    if (output.numel() == 0) return output;
    const int64_t columns = shape.back();
    launch(kernels::MoveRows{values(from), destination({output}), from.numel() / columns, output.numel() / columns,
                             columns, pointer<int64_t>(places), output.dim() == 2},
           input.device());
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& d_output) {
    const auto& [shape, type] = Kept<Input>::in(context);
    return {apply(d_output[0], context->get_saved_variables()[0], at::IntArrayRef(shape), type), {}, {}, {}};
  }
};

void check(const Tensor& input, const Tensor& positions, at::ScalarType type) {
  for (const at::ScalarType one : {input.scalar_type(), type}) {
    TORCH_CHECK_TYPE(one == at::kFloat || one == at::kHalf || one == at::kBFloat16,
                     "hidden states must be fp32, fp16 or bf16; got ", name_of(one));
  }
  TORCH_CHECK_VALUE(
      positions.dim() == 1 && positions.scalar_type() == at::kLong && positions.device() == input.device(),
      "the packing's positions must be [tokens] of torch.int64 on ", input.device(), "; got ", positions.toString(),
      " ", positions.sizes(), " on ", positions.device());
}

}  // namespace

Tensor packed_rows(const Tensor& x, const Tensor& positions, at::ScalarType type) {
  check(x, positions, type);
  TORCH_CHECK_VALUE(x.dim() == 3, "the input must be [batch, seq, hidden]; got ", x.sizes());
  return MoveRows::apply(x, positions, at::IntArrayRef{positions.size(0), x.size(2)}, type);
}

Tensor padded_rows(const Tensor& packed, const Tensor& positions, int64_t batch, int64_t seq, at::ScalarType type) {
  check(packed, positions, type);
  TORCH_CHECK_VALUE(packed.dim() == 2 && packed.size(0) == positions.size(0), "the input must be [", positions.size(0),
                    ", hidden]; got ", packed.sizes());
  return MoveRows::apply(packed, positions, at::IntArrayRef{batch, seq, packed.size(1)}, type);
}

}  // namespace engine::ops
