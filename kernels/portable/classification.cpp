#include "kernels/classification.h"

#include "kernels/portable/launch.h"

namespace weft::kernels {
namespace {

using namespace portable;

template <class T>
struct Tanh {
  Matrix<T> values;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t col) const {
    T& value = *values.at(row, col);
    value = round_to<T>(tanhf(to_float(value)));
  }
};

template <class T>
struct TanhBackward {
  Matrix<T> out;
  Matrix<T> gradient;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t col) const {
    const float y = to_float(*out.at(row, col));
    T& value = *gradient.at(row, col);
    value = round_to<T>(to_float(value) * (1 - y * y));
  }
};

template <class T>
struct MarkCorrect {
  Matrix<T> logits;
  int64_t classes;
  const int32_t* labels;
  float* hits;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t) const {
    const T* values = logits.at(row, 0);
    int64_t best = 0;
    for (int64_t col = 1; col < classes; ++col) {
      if (to_float(values[col]) > to_float(values[best])) best = col;
    }
    hits[row] = best == labels[row] ? 1.0F : 0.0F;
  }
};

}  // namespace

void tanh_forward(Stream& stream, const Tensor& in_place) {
  if (in_place.size() == 0) return;
  const Launch launch(stream, "tanh_forward", {2 * in_place.bytes(), 8 * in_place.size()});
  if (launch.dry()) return;
  with_float_type(in_place.dtype, [&]<class T>(T) {
    launch_packs<1>(stream, "tanh_forward", {in_place.rows, in_place.cols}, Tanh<T>{in_place});
  });
}

void tanh_backward(Stream& stream, const Tensor& out, const Tensor& gradient) {
  if (out.size() == 0) return;
  expect(gradient && absent_or_like(gradient, out), "a gradient like tanh's result");
  const Launch launch(stream, "tanh_backward", {3 * out.bytes(), 3 * out.size()});
  if (launch.dry()) return;
  with_float_type(out.dtype, [&]<class T>(T) {
    launch_packs<1>(stream, "tanh_backward", {out.rows, out.cols}, TanhBackward<T>{out, gradient});
  });
}

void mark_correct(Stream& stream, const Tensor& logits, const Tensor& labels, const Tensor& hits) {
  if (logits.size() == 0) return;
  expect(labels && absent_or_vector(labels, DType::i32, logits.rows) && hits &&
             absent_or_vector(hits, DType::fp32, logits.rows),
         "an i32 label and an fp32 hit for each row");
  const Launch launch(stream, "mark_correct", {bytes_of({logits, labels, hits}), logits.size()});
  if (launch.dry()) return;
  with_float_type(logits.dtype, [&]<class T>(T) {
    launch_packs<1>(stream, "mark_correct", {logits.rows, 1},
                    MarkCorrect<T>{logits, logits.cols, labels.as<int32_t>(), hits.as<float>()});
  });
}

}  // namespace weft::kernels
