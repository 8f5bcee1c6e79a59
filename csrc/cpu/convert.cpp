#include "kernels/convert.h"

#include "cpu/common.h"

namespace engine::kernels {

void Convert::on_cpu() const {
  constexpr int64_t kChunk = 2048;
  for (int p = 0; p < count; ++p) {
    const Piece& piece = pieces[p];
    const int64_t columns = piece.is_contiguous() ? piece.count : piece.columns;
    at::parallel_for(0, piece.count, 16 * kChunk, [&](int64_t begin, int64_t end) {
      float buffer[kChunk];
      for (int64_t at = begin, size; at < end; at += size) {
        const int64_t row = at / columns, column = at % columns;
        size = std::min({kChunk, end - at, columns - column});
        const float* read = cpu::read(piece.from, row * piece.from_stride + column, size, buffer);
        if (piece.scale != 1) {
          for (int64_t i = 0; i < size; ++i) buffer[i] = read[i] * piece.scale;
          read = buffer;
        }
        cpu::write(piece.to, row * piece.to_stride + column, size, read);
      }
    });
  }
}

}  // namespace engine::kernels
