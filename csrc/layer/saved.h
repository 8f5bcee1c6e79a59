// What one forward keeps for its backward. The caller holds it, with the input, the output and the weights.
#pragma once

#include "layer/call.h"
#include "ops/linear.h"
#include "ops/norm.h"

namespace engine {

// The shape and type of one saved tensor.
struct Slot {
  static constexpr int64_t kTokens = -1, kPaddedTokens = -2;

  std::vector<int64_t> shape;
  at::ScalarType type;
  bool on_host = false;
};

// Matrices are transposed, as backward's products take them.
struct Fp8Saved {
  struct OfStep {
    Tensor rows;          // of the linear op's input
    Tensor input;         // [in, padded tokens]
    ops::Fp8Copy weight;  // [in, out]
  };

  std::array<OfStep, kSteps> of;

  // Whether `input` is kept, in place of its values. An adapter needs those, and a memory flag keeps as little as it
  // can.
  static bool has_input(const LayerConfig& config, const Call& call, Step step);
};

struct Saved {
  // Without what the caller holds: the sum under pre-LN, the output under post-LN. normalize_invertible drops the
  // other.
  ops::Normed outer_norm;
  ops::Qkv qkv;
  ops::Attended attended;
  ops::Normed attention_norm;      // has no sum under normalize_invertible
  ops::Activated activated;        // has no output where backward recomputes it
  std::array<Tensor, kSteps> low;  // what the adapters of each linear op made of its input
  Fp8Saved fp8;

  // Lets go of what the caller holds, what backward recomputes, and what it reads in FP8.
  void drop_unneeded(const LayerConfig& config);

  // A list of fixed length, for save_for_backward.
  void move_onto(std::vector<Tensor>& list);
  static Saved from(at::ArrayRef<Tensor> list);

  // What that list will hold, for torch.compile.
  static std::vector<std::optional<Slot>> layout(const LayerConfig& config, const Call& call);

 private:
  c10::SmallVector<Tensor*, 36> all();
};

}  // namespace engine
