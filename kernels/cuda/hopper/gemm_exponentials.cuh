// The epilogue of kernels/exponentials.h.
#pragma once

#include "kernels/cuda/hopper/piece_reader.cuh"

namespace weft::hopper {

class ExponentialEpilogue {
 public:
  explicit ExponentialEpilogue(const kernels::Exponentials& exponentials)
      : states_(exponentials.states.as<Row>()),
        sums_(exponentials.sums),
        redone_(exponentials.redone.as<int32_t>()),
        classes_(narrow(exponentials.classes)),
        all_rows_(narrow(exponentials.all_rows)) {}

  WEFT_DEVICE explicit operator bool() const { return states_ != nullptr; }

  WEFT_DEVICE void run(const Work& work, const RoundedPiece& piece, Tile& staging,
                       const portable::Matrix<portable::Bf16>& matrix, int features) const {
    const Reader reader(work, features);
    Cursor<T> out = reader.packs_in(matrix);
    Cursor<Row> states(states_ + reader.row(0), Reader::step);
    uint4 next[Reader::tokens]{};
    const auto read_ahead = [&](int start, int i) {
      const int token = start + i * Reader::step;
      reader.load_if(reader.has(token), next[i], states.next());
    };
#pragma unroll
    for (int i = 0; i < Reader::tokens; ++i) read_ahead(0, i);
    const Pack masks = portable::generate<Reader::width>(
        [&](int j) { return reader.feature() + j < classes_ ? 0 : -INFINITY; });
    const float is_second_run = redone_ == nullptr;
    float* strip_sums = sums_.at(0, work.row / work_rows);
    reader.each_chunk(piece, staging, [&](int start, const auto& packs) {
      float sums[Reader::tokens];
      bool is_special = false;
#pragma unroll
      for (int i = 0; i < Reader::tokens; ++i) {
        const int token = start + i * Reader::step;
        Row row;
        memcpy(&row, next + i, sizeof row);
        const float shift = row.shift + is_second_run * row.excess;
        is_special |= label_in(reader, row) < Reader::width;
        read_ahead(start + chunk_tokens, i);
        Pack values = packs[i].parts[0].unpack();
#pragma unroll
        for (int j = 0; j < Reader::width; ++j) {
          values[j] = power_of_two((values[j] - shift) * portable::log2_e + masks[j]);
          sums[i] = j == 0 ? values[j] : sums[i] + values[j];
        }
        reader.store_if(reader.has(token), out.next(), values);
        is_special |= sums[i] > largest_sum;
      }
      if (is_special) {
#pragma unroll
        for (int i = 0; i < Reader::tokens; ++i) {
          const int token = start + i * Reader::step;
          if (reader.has(token)) report(reader, token, packs[i].parts[0].unpack(), sums[i]);
        }
      }
      reader.each_total(start, sums,
                        [&](int64_t row, float sum) { strip_sums[row * sums_.stride] = sum; });
    });
  }

 private:
  using T = portable::Bf16;
  using Row = kernels::ExponentialRow;
  using Reader = PieceReader<T, 1>;
  using Pack = portable::Floats<Reader::width>;
  static_assert(kernels::exponential_strip == work_rows && sizeof(Row) == sizeof(uint4));

  static constexpr float largest_sum = 2.4e17F;
  static_assert(kernels::exponent_room == 40, "largest_sum is exp(exponent_room)");

  WEFT_DEVICE static uint32_t label_in(const Reader& reader, const Row& row) {
    return row.label - reader.feature();
  }

  /// Notes the label's logit if this pack has it, and asks for a second run if its sum is too
  /// large.
  WEFT_DEVICE void report(const Reader& reader, int token, const Pack& logits, float sum) const {
    Row& state = states_[reader.row(token)];
    const Row row = state;
    float largest = logits[0];
#pragma unroll
    for (int j = 0; j < Reader::width; ++j) {
      if (j == label_in(reader, row)) state.label_logit = logits[j];
      if (reader.feature() + j < classes_) largest = fmaxf(largest, logits[j]);
    }
    if (redone_ == nullptr || !(sum > largest_sum)) return;
    // Positive floats have the order of their bits.
    atomicMax(reinterpret_cast<int*>(&state.excess), __float_as_int(largest - row.shift));
    redone_[1] = all_rows_;
  }

  Row* states_;
  portable::Matrix<float> sums_;
  int32_t* redone_;
  int classes_;
  int all_rows_;
};

}  // namespace weft::hopper
