// Scratch memory from torch's allocator, shared by the layers of one device and stream. Work on a stream runs in
// order, so one call may reuse what the call before it left.
#pragma once

#include <atomic>
#include <memory>

#include "support/context.h"

namespace engine {

class Workspace {
 public:
  // That of the device's current stream. It lives as long as somebody holds it.
  static std::shared_ptr<Workspace> current(at::Device device);

  // Frees the memory of all that are idle. Calls replayed from a CUDA graph have no use for it.
  static void release_all();

  explicit Workspace(at::Device device) : device_(device) {}

  // One call's use of a workspace, as a stack. What does not fit comes from torch's allocator, and the workspace then
  // grows for the next call. All of it does if `workspace` is null or taken, or a CUDA graph is being captured.
  class Lease final : public ops::Memory {
   public:
    Lease(Workspace* workspace, at::Device device, int64_t least_bytes);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    at::Tensor take(at::IntArrayRef shape, at::ScalarType type) override;

    // Gives back, at its end, all that was taken since its start.
    class Scope {
     public:
      explicit Scope(Lease& lease) : lease_(lease), top_(lease.top_) {}
      ~Scope() { lease_.top_ = top_; }

     private:
      Lease& lease_;
      int64_t top_;
    };

   private:
    Workspace* workspace_;
    at::Device device_;
    int64_t top_ = 0, highest_ = 0;
  };

 private:
  int64_t bytes() const { return buffer_.defined() ? buffer_.numel() : 0; }
  void reserve(int64_t bytes) noexcept;

  at::Device device_;
  at::Tensor buffer_;
  std::atomic<bool> taken_{false};
};

}  // namespace engine
