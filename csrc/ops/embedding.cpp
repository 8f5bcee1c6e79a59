#include "ops/embedding.h"

#include "kernels/embedding.h"
#include "support/indices.h"

namespace engine::ops {
namespace {

void check_matrix(const Tensor& matrix, int64_t columns, at::Device device) {
  TORCH_CHECK_TYPE(type_of(matrix) != Type::fp64, "embeddings are fp32, fp16 or bf16; got torch.float64");
  TORCH_CHECK_VALUE(matrix.dim() == 2 && matrix.size(1) == columns && matrix.device() == device,
                    "embeddings must be [rows, ", columns, "] on ", device, "; got ", matrix.sizes(), " on ",
                    matrix.device());
  TORCH_CHECK_VALUE(matrix.size(0) <= INT32_MAX, "embeddings have fewer than 2^31 rows; got ", matrix.size(0));
  TORCH_CHECK_VALUE(matrix.is_contiguous() && (columns % 8 || is_aligned(matrix.data_ptr())),
                    "embeddings must be contiguous and start on 16 bytes");
}

// Checks the arguments, and fills in what the kernels of forward and backward have in common.
template <class Kernel>
Kernel describe(at::TensorList tables, at::TensorList ids, const Tensor& sums) {
  TORCH_CHECK_VALUE(tables.size() <= kernels::kMostTables && tables.size() == ids.size(), "up to ",
                    kernels::kMostTables, " tables are needed, each with its ids; got ", tables.size(), " tables and ",
                    ids.size(), " tensors of ids");
  check_matrix(sums, sums.size(-1), sums.device());
  Kernel kernel{};
  kernel.count = tables.size(), kernel.tokens = sums.size(0), kernel.columns = sums.size(1);
  for (int64_t k = 0; k < kernel.count; ++k) {
    check_matrix(tables[k], kernel.columns, sums.device());
    const int64_t rows = tables[k].size(0);
    kernel.lookups[k] = {indices(ids[k], "ids", kernel.tokens, 0, rows, sums.device()), rows};
  }
  return kernel;
}

}  // namespace

Tensor embedding(at::TensorList tables, at::TensorList ids, at::ScalarType type, const Context& context) {
  Tensor output = context.take({ids.at(0).numel(), tables.at(0).size(-1)}, type);
  auto kernel = describe<kernels::Embedding>(tables, ids, output);
  for (int64_t k = 0; k < kernel.count; ++k) kernel.tables[k] = values(tables[k]);
  kernel.output = destination({output});
  if (output.numel()) launch(kernel, context.device);
  return output;
}

void embedding_gradient(const Tensor& d_output, at::TensorList ids, at::TensorList d_tables, const Context& context) {
  auto kernel = describe<kernels::EmbeddingGradient>(d_tables, ids, d_output);
  if (!kernel.count || !d_output.numel()) return;
  for (int64_t k = 0; k < kernel.count; ++k) kernel.d_tables[k] = destination({d_tables[k], /*accumulate=*/true});
  kernel.d_output = values(d_output);
  Tensor keys, partials;
  if (context.device.is_cuda()) {
    keys = context.temporary({2, kernel.count, kernel.tokens}, at::kLong);
    partials = context.temporary({kernel.count, ceil_div(kernel.tokens, kernel.kChunk), kernel.columns}, at::kFloat);
  }
  kernel.keys = pointer<uint64_t>(keys), kernel.partials = pointer<float>(partials);
  launch(kernel, context.device);
}

}  // namespace engine::ops
