#include "kernels/head_parts.h"

#include "kernels/portable/launch.h"

namespace weft::kernels {
namespace {

using namespace portable;

/// Its column index counts rotated pairs rather than elements.
template <class T, bool Interleaved>
struct RotatePart {
  Matrix<T> heads;
  Matrix<float> table;
  const int32_t* positions;
  Divider by_head;
  int64_t head_size;
  int64_t pairs;
  float sign;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t pair) const {
    const int32_t position = positions[row];
    const Divider::Result at = by_head(pair);
    const float* cosines = table.at(position < 0 ? 0 : position, at.remainder);
    const Floats<W> cos = load<W>(cosines);
    const Floats<W> sin = load<W>(cosines + pairs);
    T* first = heads.at(row, at.quotient * head_size + (Interleaved ? 2 : 1) * at.remainder);
    T* second = first + (Interleaved ? W : pairs);
    Floats<W> packs[2] = {load<W>(first), load<W>(second)};
    WEFT_UNROLL
    for (int i = 0; i < W; ++i) {
      float& x = Interleaved ? packs[2 * i / W][2 * i % W] : packs[0][i];
      float& y = Interleaved ? packs[(2 * i + 1) / W][(2 * i + 1) % W] : packs[1][i];
      const float turned = x * cos[i] - y * (sign * sin[i]);
      y = y * cos[i] + x * (sign * sin[i]);
      x = turned;
    }
    store(first, packs[0]);
    store(second, packs[1]);
  }
};

template <class T>
struct HeadParts {
  Matrix<T> own;
  Matrix<T> shared;
  Matrix<T> joined;
  int64_t own_size;
  int64_t head_size;
  int64_t heads;
};

template <class T>
struct JoinHeads {
  HeadParts<T> parts;
  Divider by_head;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    const Divider::Result at = by_head(col);
    const T* from = at.remainder < parts.own_size
                        ? parts.own.at(row, at.quotient * parts.own_size + at.remainder)
                        : parts.shared.at(row, at.remainder - parts.own_size);
    store(parts.joined.at(row, col), load<W>(from));
  }
};

/// Its columns are those of `shared`, followed by those of `own`.
template <class T>
struct SplitHeads {
  HeadParts<T> parts;
  Divider by_own;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    const int64_t own_col = col - (parts.head_size - parts.own_size);
    if (own_col >= 0) {
      const Divider::Result at = by_own(own_col);
      store(parts.own.at(row, own_col),
            load<W>(parts.joined.at(row, at.quotient * parts.head_size + at.remainder)));
      return;
    }
    Floats<W> sum = repeated<W>(0);
    for (int64_t head = 0; head < parts.heads; ++head) {
      sum += load<W>(parts.joined.at(row, head * parts.head_size + parts.own_size + col));
    }
    store(parts.shared.at(row, col), sum);
  }
};

/// Calls `body` with the typed tensors, and with whether both parts consist of whole packs.
template <class Body>
void with_parts(Stream& stream, const char* label, const JoinedHeads& tensors, const Body& body) {
  const Tensor& own = tensors.own;
  const Tensor& shared = tensors.shared;
  const Tensor& joined = tensors.joined;
  if (joined.size() == 0) return;
  const int64_t heads = (joined.cols - own.cols) / shared.cols;
  expect(heads > 0 && own.cols % heads == 0 && own.cols + heads * shared.cols == joined.cols &&
             own.rows == joined.rows && shared.rows == joined.rows && own.dtype == joined.dtype &&
             shared.dtype == joined.dtype,
         "heads that consist of their own part and the shared one");
  const Launch launch(stream, label, {bytes_of({own, shared, joined}), 0});
  if (launch.dry()) return;
  with_float_type(joined.dtype, [&]<class T>(T) {
    const int64_t own_size = own.cols / heads;
    body(HeadParts<T>{own, shared, joined, own_size, own_size + shared.cols, heads},
         own_size % wide<T> == 0 && shared.cols % wide<T> == 0 &&
             aligned<wide<T>>({own, shared, joined}));
  });
}

template <class T, bool Interleaved>
void launch_rotation(Stream& stream, float sign, const Tensor& table, const Tensor& positions,
                     const RotaryPart& part, const Tensor& heads) {
  const int64_t pairs = table.cols / 2;
  const Tensor turned = heads.col_range(part.first, heads.cols - part.first);
  for_each_pack<wide<T>>(
      stream, "rotate_part", {heads.rows, heads.cols / part.head_size * pairs},
      pairs % wide<T> == 0 && part.head_size % wide<T> == 0 && aligned<wide<T>>({turned, table}),
      RotatePart<T, Interleaved>{turned, table, positions.as<int32_t>(), Divider(pairs),
                                 part.head_size, pairs, sign});
}

}  // namespace

void rotate_part(Stream& stream, Rotation direction, const Tensor& table, const Tensor& positions,
                 const RotaryPart& part, const Tensor& heads) {
  if (table.cols == part.head_size && !part.interleaved) {
    return rotate(stream, direction, table, positions, heads);
  }
  if (heads.size() == 0) return;
  expect(table.dtype == DType::fp32 && table.cols > 0 && table.cols % 2 == 0 &&
             part.first + table.cols <= part.head_size && heads.cols % part.head_size == 0,
         "whole heads, and an fp32 table for an even part of them");
  expect(positions && absent_or_vector(positions, DType::i32, heads.rows),
         "an i32 position for each row");
  const int64_t elements = heads.size() / part.head_size * table.cols;
  const Launch launch(stream, "rotate_part", {2 * elements * size_of(heads.dtype), 3 * elements});
  if (launch.dry()) return;
  const float sign = direction == Rotation::forward ? 1 : -1;
  with_float_type(heads.dtype, [&]<class T>(T) {
    if (part.interleaved) {
      return launch_rotation<T, true>(stream, sign, table, positions, part, heads);
    }
    launch_rotation<T, false>(stream, sign, table, positions, part, heads);
  });
}

void join_heads(Stream& stream, const JoinedHeads& heads) {
  with_parts(stream, "join_heads", heads, [&]<class T>(const HeadParts<T>& parts, bool packs_fit) {
    for_each_pack<wide<T>>(stream, "join_heads", {heads.joined.rows, heads.joined.cols}, packs_fit,
                           JoinHeads<T>{parts, Divider(parts.head_size)});
  });
}

void join_heads_backward(Stream& stream, const JoinedHeads& gradients) {
  const char* label = "join_heads_backward";
  const Area area{gradients.own.rows, gradients.shared.cols + gradients.own.cols};
  with_parts(stream, label, gradients, [&]<class T>(const HeadParts<T>& parts, bool packs_fit) {
    for_each_pack<wide<T>>(stream, label, area, packs_fit,
                           SplitHeads<T>{parts, Divider(parts.own_size)});
  });
}

}  // namespace weft::kernels
