#include "autograd/norm.h"

#include "autograd/function.h"
#include "ops/norm.h"
#include "support/dropout.h"

namespace engine::ops {
namespace {

Tensor rows_of(const Tensor& x) {
  TORCH_CHECK_VALUE(x.dim() > 0 && x.size(-1) > 0, "the input must be [..., columns]; got ", x.sizes());
  return dense(x).view({-1, x.size(-1)});
}

// It is its own gradient.
struct Drop : torch::autograd::Function<Drop> {
  static Tensor forward(AutogradContext* context, const Tensor& x, double rate, const Tensor& key) {
    context->save_for_backward({key});
    Kept<double>::put(context, rate);
    const Entered call(x);
    const Dropout dropout = dropout_at(DropoutSite::embedding, rate, key, x.device());
    return dropout_add_norm(rows_of(x), {}, {}, dropout, true, call).sum.view(x.sizes());
  }

  static variable_list backward(AutogradContext* context, const variable_list& d_output) {
    return {apply(d_output[0], Kept<double>::in(context), context->get_saved_variables()[0]), {}, {}};
  }
};

struct Normalize : torch::autograd::Function<Normalize> {
  struct State {
    double epsilon;
    bool centered;
    at::ScalarType type;
    Destinations destinations;

    Norm norm(const Tensor& scale, const Tensor& shift) const {
      return {dense(scale), dense(shift), epsilon, centered};
    }
  };

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& scale,
                        const std::optional<Tensor>& given_shift, State& state) {
    const Entered call(x);
    const Tensor shift = given_shift.value_or(Tensor());
    const Normed normed = layer_norm(rows_of(x), state.norm(scale, shift), state.type, call);
    context->save_for_backward({x, scale, shift, normed.statistics});
    Kept<State>::put(context, std::move(state));
    return normed.output.view(x.sizes());
  }

  static variable_list backward(AutogradContext* context, const variable_list& d_output) {
    const State& state = Kept<State>::in(context);
    const variable_list saved = context->get_saved_variables();
    const Tensor &x = saved[0], &scale = saved[1], &shift = saved[2];
    const GradientPlaces places(state.destinations);
    variable_list results(4);
    {
      const Entered call(x);
      NormGradients gradients{{}, {}, {}, false};
      if (context->needs_input_grad(1)) gradients.scale = places.of(0, scale, results[1]);
      if (shift.defined() && context->needs_input_grad(2)) gradients.shift = places.of(1, shift, results[2]);
      results[0] = dropout_add_norm_gradient(rows_of(d_output[0]), {}, {rows_of(x), {}, dense(saved[3])},
                                             state.norm(scale, shift), {}, gradients, call)
                       .d_residual.view(x.sizes());
    }
    FirstOrderOnly::mark(results, saved, d_output[0]);
    return results;
  }
};

}  // namespace

Tensor differentiable_dropout(const Tensor& x, double rate, const Tensor& key) { return Drop::apply(x, rate, key); }

Tensor differentiable_norm(const Tensor& x, const Tensor& scale, const std::optional<Tensor>& shift, double epsilon,
                           bool centered, at::ScalarType type, Destinations destinations) {
  Normalize::State state{epsilon, centered, type, std::move(destinations)};
  return Normalize::apply(x, scale, shift, state);
}

}  // namespace engine::ops
