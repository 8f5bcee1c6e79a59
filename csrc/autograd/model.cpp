#include "autograd/model.h"

#include "autograd/function.h"
#include "ops/cross_entropy.h"
#include "ops/embedding.h"

namespace engine::ops {
namespace {

struct Embed : torch::autograd::Function<Embed> {
  static Tensor forward(AutogradContext* context, at::TensorList tables, const std::vector<Tensor>* ids,
                        at::ScalarType type, Destinations& destinations) {
    const Entered call(tables.at(0));
    variable_list saved(tables.begin(), tables.end()), contiguous;
    for (const Tensor& table : tables) contiguous.push_back(table.contiguous());
    for (const Tensor& one : *ids) saved.push_back(one.contiguous());
    const Tensor output = embedding(contiguous, at::TensorList(saved).slice(tables.size()), type, call);
    context->save_for_backward(std::move(saved));
    Kept<Destinations>::put(context, std::move(destinations));
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& d_output) {
    const variable_list saved = context->get_saved_variables();
    const GradientPlaces places(Kept<Destinations>::in(context));
    const size_t tables = saved.size() / 2;
    variable_list results(tables + 3), ids, sums;
    {
      const Entered call(d_output[0]);
      for (size_t i = 0; i < tables; ++i) {
        if (!context->needs_input_grad(i)) continue;
        const Gradient place = places.of(i, saved[i], results[i]);
        ids.push_back(dense(saved[tables + i])), sums.push_back(place.accumulate ? place.into : place.into.zero_());
      }
      embedding_gradient(dense(d_output[0]), ids, sums, call);
    }
    FirstOrderOnly::mark(results, saved, d_output[0]);
    return results;
  }
};

struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  struct State {
    int64_t classes;
    Destinations destinations;
  };
  enum { kInput, kWeight, kBias, kCopy, kLabels, kLogits, kOfRows, kTotal };

  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                               const std::optional<Tensor>& bias, const std::vector<Tensor>* copies,
                               const Tensor& labels, State& state) {
    const Entered call(x);
    const auto copy = [&](size_t i) { return dense(copies->at(i).to(x.scalar_type())); };
    const Linear linear{copy(0), bias ? copy(1) : Tensor()};
    const Scores scores = linear_cross_entropy(dense(x), linear, labels, state.classes, call);
    context->save_for_backward(
        {x, weight, bias.value_or(Tensor()), linear.weight, labels, scores.logits, scores.of_rows, scores.total});
    Kept<State>::put(context, std::move(state));
    variable_list totals;
    for (int i = 0; i < 3; ++i) totals.push_back(part_of(scores.total, i * sizeof(float), {}, at::kFloat));
    context->mark_non_differentiable({totals[1], totals[2]});
    context->set_materialize_grads(false);
    return totals;
  }

  static variable_list backward(AutogradContext* context, const variable_list& d_totals) {
    const State& state = Kept<State>::in(context);
    const variable_list saved = context->get_saved_variables();
    const GradientPlaces places(state.destinations);
    variable_list results(6);
    if (!d_totals[0].defined()) return results;
    mark_edited(saved[kLogits]);  // the gradient takes their memory, so autograd must refuse a second backward
    {
      const Entered call(saved[kInput]);
      const auto place = [&](int i) {
        return saved[i].defined() && context->needs_input_grad(i) ? places.of(i - kWeight, saved[i], results[i])
                                                                  : Gradient{};
      };
      results[kInput] = linear_cross_entropy_gradient(
          d_totals[0], dense(saved[kInput]), dense(saved[kCopy]), saved[kLabels], state.classes,
          {saved[kLogits], saved[kOfRows], saved[kTotal]}, place(kWeight), place(kBias), call);
    }
    FirstOrderOnly::mark(results, saved, d_totals[0]);
    return results;
  }
};

}  // namespace

Tensor differentiable_embedding(const std::vector<Tensor>& tables, const std::vector<Tensor>& ids, at::ScalarType type,
                                Destinations destinations) {
  return Embed::apply(at::TensorList(tables), &ids, type, destinations);
}

std::vector<Tensor> differentiable_cross_entropy(const Tensor& x, const Tensor& weight,
                                                 const std::optional<Tensor>& bias, const std::vector<Tensor>& copies,
                                                 const Tensor& labels, int64_t classes, Destinations destinations) {
  CrossEntropy::State state{classes, std::move(destinations)};
  return CrossEntropy::apply(x, weight, bias, &copies, labels.contiguous(), state);
}

}  // namespace engine::ops
