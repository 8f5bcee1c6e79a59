// A second stream, for work that may run beside that of torch's current one. It also serves within a graph's capture.
#pragma once

#include <c10/core/Stream.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ArrayRef.h>

#include <functional>
#include <optional>

namespace engine::ops {

// Whether torch's current stream on `device` is being captured in a CUDA graph.
bool is_capturing(c10::Device device);

// The caller holds a device guard, and keeps the operands of the work alive and unchanged until `join`.
class SideStream {
 public:
  explicit SideStream(c10::Device device) : device_(device) {}
  SideStream(const SideStream&) = delete;
  ~SideStream();

  // Calls `work` with the side stream as the current one, which first waits for all that the current one holds so far.
  // On the CPU it is a plain call.
  template <class Work>
  void run(Work&& work) {
    const c10::OptionalStreamGuard guard(fork());
    work();
  }

  // Makes the current stream wait for that work.
  void join();

 private:
  std::optional<c10::Stream> fork();

  const c10::Device device_;
  bool forked_ = false;
};

// Calls each of `works` with a stream of its own as the current one, and makes the current stream wait for them all.
void side_by_side(c10::Device device, c10::ArrayRef<std::function<void()>> works);

}  // namespace engine::ops
