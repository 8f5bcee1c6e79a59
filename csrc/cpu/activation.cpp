#include "kernels/activation.h"

#include "cpu/common.h"

namespace engine::kernels {
namespace {

// A piece of one row. Results go through buffers of this size, which stay in the first-level cache and cannot alias
// an input, so every loop vectorises.
constexpr int64_t kPiece = 512;

template <class Real>
struct Piece {
  Type type;
  int64_t row, column, count;

  const Real* read(const Matrix& matrix, Real* buffer) const {
    return cpu::read(Values{matrix.data, type}, row * matrix.stride + column, count, buffer);
  }
  void write(const Matrix& matrix, const Real* from) const {
    if (matrix.data) cpu::write(Destination{matrix.data, type}, row * matrix.stride + column, count, from);
  }

  // `from` after the dropout, which rounds it first as a pass of its own would find it.
  const Real* dropped(const Dropout& dropout, const Real* from, Real* buffer) const {
    if (!dropout.key) return from;
    cpu::dispatch(type, [&](auto tag) {
      using T = typename decltype(tag)::type;
      for (int64_t first = 0; first < count; first += 32) {
        const uint32_t keep = hidden_keep_word(dropout, *dropout.key, row, (column + first) / 32);
        for (int64_t i = first; i < std::min(first + 32, count); ++i) {
          buffer[i] = keep >> i % 32 & 1 ? Real(T(cpu::Wide<T>(from[i]))) * dropout.scale : 0;
        }
      }
    });
    return buffer;
  }
};

template <class Real, class Kernel, class Body>
void for_each_piece(const Kernel& kernel, int64_t begin, int64_t end, const Body& body) {
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t column = 0; column < kernel.columns; column += kPiece) {
      body(Piece<Real>{kernel.type, row, column, std::min(kPiece, kernel.columns - column)});
    }
  }
}

// `slopes` may be null. Flattened, since a loop with a call left in it does not vectorise.
template <class Real>
__attribute__((flatten)) void evaluate(Activation activation, const Real* x, int64_t count, Real* values,
                                       Real* slopes) {
  with_curve<Real, Family::all>(activation, [=](auto curve) {
    if (slopes) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        const math::Point<Real> point = curve(x[i]);
        values[i] = point.value, slopes[i] = point.slope;
      }
    } else {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) values[i] = curve(x[i]).value;
    }
  });
}

template <class Real>
void multiply(const Real* a, const Real* b, int64_t count, Real* product) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) product[i] = a[i] * b[i];
}

template <class Real>
void add_to(Real* sums, const Real* terms, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
}

template <class Real>
void forward(const Activate& kernel, int64_t begin, int64_t end) {
  Real buffer[kPiece], values[kPiece], slopes[kPiece];
  for_each_piece<Real>(kernel, begin, end, [&](const Piece<Real>& piece) {
    evaluate(kernel.activation, piece.read(kernel.input, buffer), piece.count, values,
             kernel.slope.data ? slopes : nullptr);
    if (kernel.up.data) multiply(values, piece.read(kernel.up, buffer), piece.count, values);
    piece.write(kernel.output, piece.dropped(kernel.dropout, values, values));
    piece.write(kernel.slope, slopes);
  });
}

template <class Real>
void backward(const ActivateBackward& kernel, int64_t part, int64_t begin, int64_t end) {
  const int64_t width = is_gated(kernel.activation) ? 2 * kernel.columns : kernel.columns;
  Real* sums = kernel.partials ? static_cast<Real*>(kernel.partials) + part * width : nullptr;
  if (sums) std::fill_n(sums, width, Real(0));
  Real buffer[kPiece], values[kPiece], d_input[kPiece], d_up[kPiece];
  for_each_piece<Real>(kernel, begin, end, [&](const Piece<Real>& piece) {
    const Real* input = piece.read(kernel.input, buffer);
    kernel.input_is_slope ? void(std::copy_n(input, piece.count, d_input))
                          : evaluate(kernel.activation, input, piece.count, values, d_input);
    const Real* d_output = piece.dropped(kernel.dropout, piece.read(kernel.d_output, buffer), buffer);
    multiply(d_input, d_output, piece.count, d_input);
    if (kernel.up.data) {
      multiply(values, d_output, piece.count, d_up);
      const Real* up = piece.read(kernel.up, buffer);
      multiply(d_input, up, piece.count, d_input);
      multiply(values, up, piece.count, values);
      if (sums) add_to(sums + kernel.columns + piece.column, d_up, piece.count);
    }
    if (sums) add_to(sums + piece.column, d_input, piece.count);
    piece.write(kernel.d_input, d_input);
    piece.write(kernel.d_up, d_up);
    if (kernel.output.data) piece.write(kernel.output, piece.dropped(kernel.dropout, values, values));
  });
}

}  // namespace

void Activate::on_cpu() const {
  const auto run = type == Type::fp64 ? forward<double> : forward<float>;
  at::parallel_for(0, rows, cpu::row_grain(columns), [&](int64_t begin, int64_t end) { run(*this, begin, end); });
}

void ActivateBackward::on_cpu() const {
  const auto run = type == Type::fp64 ? backward<double> : backward<float>;
  cpu::for_each_part(rows, parts, [&](int64_t part, int64_t begin, int64_t end) { run(*this, part, begin, end); });
}

}  // namespace engine::kernels
