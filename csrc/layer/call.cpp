#include "layer/call.h"

namespace engine {
namespace {

void check_input(const Tensor& x, at::ScalarType type, const LayerConfig& config, bool packed) {
  const int64_t hidden = config.hidden_size;
  ops::check_device(x.device());
  ops::check_plain(x, "the input");
  TORCH_CHECK_TYPE(type == at::kFloat || type == at::kHalf || type == at::kBFloat16,
                   "the layer computes in torch.float32, torch.float16 or torch.bfloat16; got ", ops::name_of(type));
  TORCH_INTERNAL_ASSERT(x.scalar_type() == (config.pre_layer_norm && config.fp32_residual ? at::kFloat : type));
  TORCH_CHECK_VALUE(x.dim() == (packed ? 2 : 3) && x.size(-1) == hidden, "the input must be ",
                    packed ? "[tokens, hidden] with cu_seqlens" : "[batch, seq, hidden]", ", and hidden_size is ",
                    hidden, "; got ", x.sizes());
  TORCH_CHECK_VALUE(x.numel() / hidden < (1 << 30), "a call takes fewer than 2^30 tokens; got ", x.sizes());
}

void check_bias(const Tensor& bias, const ops::Batch& batch, int64_t heads, at::Device device) {
  ops::check_plain(bias, "attention_mask");
  const int64_t whole[] = {batch.sequences, heads, batch.max_length, batch.max_length};
  bool fits = bias.dim() == 4;
  for (int dim = 0; fits && dim < 4; ++dim) fits = bias.size(dim) == 1 || bias.size(dim) == whole[dim];
  TORCH_CHECK_VALUE(fits, "attention_mask must broadcast to ", at::IntArrayRef(whole), "; got ", bias.sizes());
  TORCH_CHECK_VALUE(bias.device() == device, "attention_mask must be on ", device, ", as the input is; got ",
                    bias.device());
}

void check_vector(const Tensor& vector, const char* name, int64_t size, at::ScalarType type, at::Device device) {
  if (!vector.defined()) return;
  ops::check_plain(vector, name);
  TORCH_CHECK_VALUE(
      vector.sizes() == at::IntArrayRef(size) && vector.scalar_type() == type && vector.device() == device, name,
      " must be [", size, "] of ", ops::name_of(type), " on ", device, "; got ", vector.sizes(), " of ",
      ops::name_of(vector.scalar_type()), " on ", vector.device());
}

// False for a symbolic size, which is never 0 or 1.
bool is_exactly(const c10::SymInt& size, int64_t value) { return size.maybe_as_int() == value; }

}  // namespace

ops::Batch Call::checked_batch(const LayerConfig& config) const {
  check_input(x, type, config, cu_seqlens.defined());
  const kernels::AttentionShape shape = config.attention_shape();
  TORCH_INTERNAL_ASSERT(!fp8 || (type != at::kFloat && x.numel() && (x.is_cpu() || ops::uses_hopper(x.device())) &&
                                 (config.hidden_size | config.intermediate_size | shape.q_width() | shape.kv_width()) %
                                         kernels::kFp8Multiple ==
                                     0));
  check_vector(positions, "positions", x.numel() / config.hidden_size, at::kInt, x.device());
  check_vector(frequencies, "frequencies", shape.head_size / 2, at::kFloat, x.device());
  if (rows.defined()) {
    check_vector(rows, "rows", rows.numel(), at::kLong, x.device());
    TORCH_CHECK_VALUE(cu_seqlens.defined() && x.numel() && rows.numel() && rows.is_contiguous(),
                      "rows must be contiguous, and pick at least one token of a packed batch");
  }
  const Band band = Band::of(causal, config.window);
  const Tensor places = positions.defined() ? positions.contiguous() : positions;
  if (!cu_seqlens.defined()) {
    ops::Batch batch{x.size(0), x.size(1), {}, {}, band, places};
    if (!bias.defined()) return batch;
    check_bias(bias, batch, config.heads, x.device());
    batch.bias = bias.stride(3) > 1 ? bias.detach().contiguous() : bias;  // kernels read a query's keys in one piece
    return batch;
  }
  TORCH_CHECK_VALUE(!bias.defined(), "a packed batch takes no attention_mask: cu_seqlens says which keys a query sees");
  TORCH_CHECK_VALUE(cu_seqlens.dim() == 1 && cu_seqlens.numel() > (x.size(0) > 0) &&
                        cu_seqlens.scalar_type() == at::kInt && cu_seqlens.device() == x.device(),
                    "cu_seqlens must be [sequences + 1] of torch.int32 on ", x.device(), "; got ", cu_seqlens.sizes(),
                    " of ", ops::name_of(cu_seqlens.scalar_type()), " on ", cu_seqlens.device());
  TORCH_CHECK_VALUE(max_seqlen >= (x.size(0) > 0), "max_seqlen must be positive; got ", max_seqlen);
  return {cu_seqlens.numel() - 1, std::min(max_seqlen, x.size(0)), cu_seqlens.contiguous(), {}, band, places};
}

ops::AttentionChoice Call::choose_attention(const LayerConfig& config) const {
  using Kind = ops::AttentionKind;
  Kind kind{
      x.device(),           type,       config.attention_shape(),        is_exactly(x.sym_numel(), 0),
      cu_seqlens.defined(), Kind::none, Band::of(causal, config.window), config.max_relative_positions.has_value()};
  if (bias.defined())
    kind.bias = bias_is_learned ? Kind::learned : is_exactly(bias.sym_size(2), 1) ? Kind::per_key : Kind::general;
  return ops::choose_attention(kind);
}

}  // namespace engine
