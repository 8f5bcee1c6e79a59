// Which cuBLASLt algorithm a product takes, and the cache of those choices.
#ifdef WITH_CUDA
#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>

#include "support/blas.h"
#include "support/gemm.h"
#include "support/matmul.h"

namespace engine::ops {

using cuda::Algorithm;
using cuda::Matmul;
using cuda::Problem;

class Blas {
 public:
  struct Key {
    Problem bucket;
    bool timed;  // timed choices differ from run to run, so they serve only those who ask for them

    bool operator<(const Key& other) const {
      return timed != other.timed ? timed < other.timed : bucket.fields() < other.bucket.fields();
    }
  };

  std::optional<Algorithm> find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = plans_.find(key);
    if (found == plans_.end()) return std::nullopt;
    found->second.last_use = ++clock_;
    return found->second.algorithm;
  }

  // Of two threads that plan the same bucket, both take the first one's algorithm.
  Algorithm keep(const Key& key, const Algorithm& algorithm) {
    const std::lock_guard lock(mutex_);
    if (plans_.size() >= kMostPlans) {
      const auto older = [](const auto& a, const auto& b) { return a.second.last_use < b.second.last_use; };
      plans_.erase(std::min_element(plans_.begin(), plans_.end(), older));
    }
    return plans_.try_emplace(key, Plan{algorithm, ++clock_}).first->second.algorithm;
  }

 private:
  static constexpr size_t kMostPlans = 2048;

  struct Plan {
    Algorithm algorithm;
    uint64_t last_use;
  };

  std::mutex mutex_;
  std::map<Key, Plan> plans_;
  uint64_t clock_ = 0;
};

std::shared_ptr<Blas> blas_of(at::Device device) {
  if (!device.is_cuda()) return nullptr;
  static std::vector<std::shared_ptr<Blas>> all = [] {
    std::vector<std::shared_ptr<Blas>> made(c10::cuda::device_count());
    std::generate(made.begin(), made.end(), [] { return std::make_shared<Blas>(); });
    return made;
  }();
  return all.at(device.has_index() ? device.index() : c10::cuda::current_device());
}

namespace {

// The token count rounded up to four significant bits. Plans are made for that count, whichever member comes first.
// In full precision each count stands alone: there a neighbour's way to split the sums can triple the error.
Problem bucket_of(Problem problem) {
  if (problem.full_precision()) return problem;
  int64_t step = 1;
  while (problem.tokens > 16 * step) step *= 2;
  problem.tokens = round_up(problem.tokens, step);
  return problem;
}

// Trials that include cuBLASLt's split-K kernels can end in a launch failure on a GPU that other processes share.
bool splits_its_sum(const Algorithm& algorithm) {
  int32_t parts = 1;
  size_t written = 0;
  cublasLtMatmulAlgoConfigGetAttribute(&algorithm.algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &parts, sizeof parts,
                                       &written);
  return parts != 0 && parts != 1;
}

// The candidates take short turns, since the clock of a GPU at its power limit drifts. They write to a scratch output,
// so one that accumulates is left alone.
Algorithm fastest(const std::vector<Algorithm>& candidates, Matmul& matmul, const Gemm& gemm, const Context& context) {
  constexpr int kRounds = 21, kLaunches = 2;
  constexpr float kMargin = 1.04f;
  const Tensor scratch = context.temporary(gemm.output.sizes(), gemm.output.scalar_type());
  std::vector<Algorithm> usable;
  std::copy_if(candidates.begin(), candidates.end(), std::back_inserter(usable), [&](const Algorithm& candidate) {
    if (&candidate != &candidates.front() && splits_its_sum(candidate)) return false;
    return matmul.run(candidate, gemm, scratch) == CUBLAS_STATUS_SUCCESS;
  });
  if (usable.size() < 2) return usable.empty() ? candidates.front() : usable.front();

  std::vector<at::cuda::CUDAEvent> marks;
  marks.emplace_back(cudaEventDefault).record();
  for (size_t turn = 0; turn < kRounds * usable.size(); ++turn) {
    for (int i = 0; i < kLaunches; ++i) cuda::check(matmul.run(usable[turn % usable.size()], gemm, scratch), "a trial");
    marks.emplace_back(cudaEventDefault).record();
  }
  marks.back().synchronize();
  std::vector<float> medians;
  for (size_t c = 0; c < usable.size(); ++c) {
    std::vector<float> times;
    for (size_t turn = c; turn + 1 < marks.size(); turn += usable.size()) {
      times.push_back(marks[turn].elapsed_time(marks[turn + 1]));
    }
    std::sort(times.begin(), times.end());
    medians.push_back(times[kRounds / 2]);
  }
  medians.front() /= kMargin;  // a smaller lead over the first suggestion does not carry over from a trial to real work
  return usable[std::min_element(medians.begin(), medians.end()) - medians.begin()];
}

Algorithm plan(Blas& blas, const Problem& bucket, Matmul& matmul, const Gemm& gemm, const Context& context) {
  constexpr int kCandidates = 8;
  if (context.time_gemms) {
    if (const auto found = blas.find({bucket, true})) return *found;
    if (c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None) {
      return blas.keep({bucket, true}, fastest(Matmul(bucket).suggestions(kCandidates), matmul, gemm, context));
    }
  }
  if (const auto found = blas.find({bucket, false})) return *found;
  return blas.keep({bucket, false}, Matmul(bucket).suggestions(1).front());
}

}  // namespace

void Gemm::on_cuda(const Context& context) const {
  const Problem problem = Problem::of(*this);
  Matmul matmul(problem);
  Blas& blas = context.blas ? *context.blas : *blas_of(context.device);
  cublasStatus_t status = matmul.run(plan(blas, bucket_of(problem), matmul, *this, context), *this, output);
  // An algorithm may suit a bucket's round count and not this one.
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) status = matmul.run(matmul.suggestions(1).front(), *this, output);
  cuda::check(status, "a matrix product");
}

}  // namespace engine::ops
#endif
