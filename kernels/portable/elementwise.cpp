#include "kernels/elementwise.h"

#include "kernels/portable/launch.h"
#include "kernels/portable/philox.h"

namespace weft::kernels {
namespace {

using namespace portable;

template <class T>
struct Fill {
  Matrix<T> out;
  float value;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    store(out.at(row, col), repeated<W>(value));
  }
};

struct ClearBytes {
  Matrix<unsigned char> out;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t col) const { *out.at(row, col) = 0; }
};

template <class From, class To>
struct Copy {
  template <int W>
  using Input = Packed<From, W>;

  Matrix<From> from;
  Matrix<To> to;

  template <int W>
  WEFT_INLINE Input<W> read(Width<W>, int64_t row, int64_t col) const {
    return Input<W>::read(from.at(row, col));
  }

  template <int W>
  WEFT_INLINE void write(Width<W>, int64_t row, int64_t col, const Input<W>& in) const {
    store(to.at(row, col), in.unpack());
  }
};

template <class From, class To>
struct Add {
  Matrix<From> from;
  Matrix<To> to;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    Floats<W> sum = load<W>(to.at(row, col));
    sum += load<W>(from.at(row, col));
    store(to.at(row, col), sum);
  }
};

template <class T, class Sum>
struct AddBranch {
  template <int W>
  struct Input {
    Packed<T, W> branch;
    Packed<Sum, W> residual;
  };

  Matrix<T> branch;
  Parameters<T> bias;
  Matrix<Sum> residual;
  DropoutMask mask;
  TokenPlaces places;
  Matrix<Sum> out;

  template <int W>
  WEFT_INLINE Input<W> read(Width<W>, int64_t row, int64_t col) const {
    Input<W> in{Packed<T, W>::read(branch.at(row, col))};
    if (residual) in.residual = Packed<Sum, W>::read(residual.at(row, col));
    return in;
  }

  template <int W>
  WEFT_INLINE void write(Width<W>, int64_t row, int64_t col, const Input<W>& in) const {
    // The mask is computed first, because that work can overlap the pending loads.
    const Floats<W> factors = mask ? mask.factors<W>(places(row), col) : repeated<W>(1);
    Floats<W> sum = in.branch.unpack();
    if (bias) sum += bias.template get<W>(0, col);
    each_element<W>([&](int i) { sum[i] *= factors[i]; });
    if (residual) sum += in.residual.unpack();
    store(out.at(row, col), sum);
  }
};

/// Runs a Copy or an Add, with the pack width of the larger element type.
template <template <class, class> class Kernel, class From, class To>
void combine(Stream& stream, const char* label, Tensor from, Tensor to) {
  constexpr int width = std::min(wide<From>, wide<To>);
  if (from.contiguous() && to.contiguous()) {
    from = from.flat();
    to = to.flat();
  }
  for_each_pack<width>(stream, label, {to.rows, to.cols}, aligned<width>({from, to}),
                       Kernel<From, To>{from, to});
}

template <class T, class Sum>
void launch_add_branch(Stream& stream, const BranchSum& sum) {
  constexpr int width = std::min(wide<T>, wide<Sum>);
  for_each_pack<width>(
      stream, "add_branch", {sum.out.rows, sum.out.cols},
      aligned<width>({sum.branch, sum.bias, sum.residual, sum.out}),
      AddBranch<T, Sum>{sum.branch, sum.bias, sum.residual, sum.dropout, sum.rows, sum.out});
}

/// Reinterprets the tensor's memory as `dtype`, whose size must divide the tensor's element size.
Tensor viewed_as(DType dtype, const Tensor& tensor) {
  const int64_t factor = size_of(tensor.dtype) / size_of(dtype);
  return {tensor.data, dtype, tensor.rows, tensor.cols * factor, tensor.stride * factor};
}

}  // namespace

void fill(Stream& stream, float value, const Tensor& out) {
  if (out.size() == 0) return;
  const Launch launch(stream, "fill", {out.bytes(), 0});
  if (launch.dry()) return;
  Tensor area = out.contiguous() ? out.flat() : out;
  if (value == 0 && area.dtype == DType::u8) {
    return launch_packs<1>(stream, "fill", {area.rows, area.cols}, ClearBytes{area});
  }
  if (value == 0 && (area.dtype == DType::fp64 || area.dtype == DType::i32)) {
    area = viewed_as(DType::fp32, area);
    value = 0;  // Turns -0 into +0, whose bits are all zero.
  }
  with_float_type(area.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, "fill", {area.rows, area.cols}, aligned<wide<T>>({area}),
                           Fill<T>{area, value});
  });
}

void copy(Stream& stream, const Tensor& from, const Tensor& to) {
  expect(same_shape(from, to), "a copy between tensors of one shape");
  expect(from.dtype == to.dtype || from.dtype == DType::fp32 || to.dtype == DType::fp32,
         "a copy within one type, or from or to fp32");
  if (to.size() == 0) return;
  const Launch launch(stream, "copy", {bytes_of({from, to}), 0});
  if (launch.dry()) return;
  with_float_type(from.dtype == DType::fp32 ? to.dtype : from.dtype, [&]<class T>(T) {
    if (from.dtype == to.dtype) return combine<Copy, T, T>(stream, "copy", from, to);
    if (to.dtype == DType::fp32) return combine<Copy, T, float>(stream, "copy", from, to);
    combine<Copy, float, T>(stream, "copy", from, to);
  });
}

void add(Stream& stream, const Tensor& from, const Tensor& to) {
  expect(same_shape(from, to) && (to.dtype == from.dtype || to.dtype == DType::fp32),
         "a sum of the same shape, in fp32 or in the same type");
  if (to.size() == 0) return;
  const Launch launch(stream, "add", {bytes_of({from, to, to}), to.size()});
  if (launch.dry()) return;
  with_float_type(from.dtype, [&]<class T>(T) {
    if (from.dtype == to.dtype) return combine<Add, T, T>(stream, "add", from, to);
    combine<Add, T, float>(stream, "add", from, to);
  });
}

void add_branch(Stream& stream, const BranchSum& sum) {
  const Tensor& out = sum.out;
  if (out.size() == 0) return;
  expect(same_shape(sum.branch, out) && absent_or_like(sum.residual, out),
         "a branch and a residual like their sum");
  expect(absent_or_vector(sum.bias, DType::fp32, out.cols) ||
             absent_or_vector(sum.bias, sum.branch.dtype, out.cols),
         "a bias for each column, in fp32 or in the branch's type");
  expect(absent_or_vector(sum.rows.samples, DType::i32, out.rows) &&
             sum.rows.positions.bytes() == sum.rows.samples.bytes(),
         "an i32 sample and position for each row");
  const Launch launch(stream, "add_branch",
                      {bytes_of({sum.branch, sum.bias, sum.residual, out}), 3 * out.size()});
  if (launch.dry()) return;
  if (out.dtype != sum.branch.dtype && sum.branch.dtype == DType::fp32) {
    return with_float_type(out.dtype,
                           [&]<class T>(T) { launch_add_branch<float, T>(stream, sum); });
  }
  with_float_types(sum.branch.dtype, out.dtype,
                   [&]<class T, class Sum>(T, Sum) { launch_add_branch<T, Sum>(stream, sum); });
}

}  // namespace weft::kernels
