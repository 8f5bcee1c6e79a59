#include "kernels/convert.h"

#include "cpu/common.h"

namespace engine::kernels {

void Convert::on_cpu() const {
  constexpr int64_t kChunk = 2048;
  for (int p = 0; p < count; ++p) {
    const Piece& piece = pieces[p];
    at::parallel_for(0, piece.count, 16 * kChunk, [&](int64_t begin, int64_t end) {
      float buffer[kChunk];
      for (int64_t at = begin; at < end; at += kChunk) {
        const int64_t size = std::min(kChunk, end - at);
        cpu::write(piece.to, at, size, cpu::read(piece.from, at, size, buffer));
      }
    });
  }
}

}  // namespace engine::kernels
