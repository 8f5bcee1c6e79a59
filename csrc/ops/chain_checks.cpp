// Each message uses the argument names of the Python function that makes such a chain.
#include "ops/chain.h"

namespace engine::ops {
namespace {

// The tensor whose device, type and leading dimensions the others must share.
class Reference {
 public:
  Reference(const Tensor& tensor, const char* name) : tensor_(tensor), name_(name) {
    check_device(tensor.device());
    TORCH_CHECK_TYPE(at::isFloatingType(tensor.scalar_type()) && tensor.element_size() > 1, name,
                     " must be float64, float32, float16 or bfloat16; got ", name_of(tensor.scalar_type()));
    TORCH_CHECK_VALUE(tensor.dim() > 0, name, " must be [..., features]; got a tensor with no dimensions");
    check_kind(tensor, name);
  }

  void check_weight(const Tensor& weight, const char* name) const {
    check_kind(weight, name);
    TORCH_CHECK_VALUE(weight.dim() == 2, name, " must be [out_features, in_features]; got ", weight.sizes());
  }

  void check_bias(const Tensor& bias, const char* name, int64_t features) const {
    if (!bias.defined()) return;
    check_kind(bias, name);
    TORCH_CHECK_VALUE(bias.dim() == 1 && bias.size(0) == features, name, " must be [out_features] = [", features,
                      "]; got ", bias.sizes());
  }

  void check_rows(const Tensor& rows, const char* name, int64_t features) const {
    if (!rows.defined()) return;
    check_kind(rows, name);
    at::DimVector shape(tensor_.sizes());
    shape.back() = features;
    TORCH_CHECK_VALUE(rows.sizes().equals(shape), name, " must be [..., ", features, "] = ", at::IntArrayRef(shape),
                      ", to fit the weights; got ", rows.sizes());
  }

 private:
  void check_kind(const Tensor& other, const char* name) const {
    TORCH_CHECK_VALUE(other.device() == tensor_.device(), name, " must be on the device of ", name_, ", ",
                      tensor_.device(), "; got ", other.device());
    check_plain(other, name);
    TORCH_CHECK_TYPE(other.scalar_type() == tensor_.scalar_type(), name, " must have the type of ", name_, ", ",
                     name_of(tensor_.scalar_type()), "; got ", name_of(other.scalar_type()));
  }

  const Tensor& tensor_;
  const char* name_;
};

// Returns the number of output features.
int64_t check_inputs(const Chain& chain, const Reference& reference) {
  const bool first = chain.first_weight.defined(), second = chain.second_weight.defined();
  const bool gated = chain.activation && is_gated(*chain.activation);
  TORCH_INTERNAL_ASSERT(first ? chain.activation || !second : gated && second && chain.up.defined());
  int64_t features = 0;
  if (first) {
    reference.check_weight(chain.first_weight, second ? "weight1" : "weight");
    reference.check_rows(chain.x, "input", chain.first_weight.size(1));
    features = chain.first_weight.size(0);
    reference.check_bias(chain.first_bias, second ? "bias1" : "bias", features);
    TORCH_CHECK_VALUE(!gated || features % 2 == 0, "a gated activation needs an even out_features; got ", features);
    if (gated) features /= 2;
  }
  if (!second) return features;
  const Tensor& weight = chain.second_weight;
  reference.check_weight(weight, first ? "weight2" : "weight");
  reference.check_bias(chain.second_bias, first ? "bias2" : "bias", weight.size(0));
  if (first) {
    TORCH_CHECK_VALUE(weight.size(1) == features, "weight2 must be [out_features, ", features,
                      "], to follow weight1; got ", weight.sizes());
  } else {
    reference.check_rows(chain.x, "x", weight.size(1));
    reference.check_rows(chain.up, "y", weight.size(1));
  }
  return weight.size(0);
}

}  // namespace

void check_forward(const Chain& chain) {
  check_inputs(chain, Reference(chain.x, chain.first_weight.defined() ? "input" : "x"));
}

void check_backward(const Chain& chain, const ChainSaved& saved, const Tensor& d_output) {
  const Reference reference = chain.x.defined() ? Reference(chain.x, "input") : Reference(d_output, "d_output");
  reference.check_rows(d_output, "d_output", check_inputs(chain, reference));
  if (chain.first_weight.defined()) reference.check_rows(saved.kept, "gelu_in", chain.first_weight.size(0));
  if (chain.second_weight.defined()) reference.check_rows(saved.activated, "output1", chain.second_weight.size(1));
}

}  // namespace engine::ops
