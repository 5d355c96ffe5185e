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

  WEFT_DEVICE void run(const Work& work, RoundedPiece& piece, Tile& staging,
                       const portable::Matrix<portable::Bf16>& out, int features) const {
    const Reader reader(work, features);
    Row next[Reader::tokens]{};
    const auto read_ahead = [&](int start) {
#pragma unroll
      for (int i = 0; i < Reader::tokens; ++i) {
        const int token = start + i * Reader::step;
        if (reader.has(token)) next[i] = states_[reader.row(token)];
      }
    };
    read_ahead(0);
    const int classes = classes_ - reader.feature();
    reader.each_chunk(piece, staging, [&](int start, const auto& packs) {
      Row rows[Reader::tokens];
#pragma unroll
      for (int i = 0; i < Reader::tokens; ++i) rows[i] = next[i];
      read_ahead(start + chunk_tokens);
      float sums[Reader::tokens] = {};
      bool is_special = false;
#pragma unroll
      for (int i = 0; i < Reader::tokens; ++i) {
        const int token = start + i * Reader::step;
        const float shift = rows[i].shift + (redone_ == nullptr ? rows[i].excess : 0);
        Pack values = packs[i].parts[0].unpack();
#pragma unroll
        for (int j = 0; j < Reader::width; ++j) {
          values[j] = j < classes ? portable::exponential<T>(values[j] - shift) : 0;
          sums[i] += values[j];
        }
        reader.store_if(reader.has(token), out.at(reader.row(token), reader.feature()), values);
        is_special |= sums[i] > largest_sum || label_in(reader, rows[i]) < Reader::width;
      }
      if (is_special) {
#pragma unroll
        for (int i = 0; i < Reader::tokens; ++i) {
          const int token = start + i * Reader::step;
          if (reader.has(token))
            report(reader, token, rows[i], packs[i].parts[0].unpack(), sums[i]);
        }
      }
      reader.each_total(
          start, sums, [&](int64_t row, float sum) { *sums_.at(row, work.row / work_rows) = sum; });
    });
  }

 private:
  using T = portable::Bf16;
  using Row = kernels::ExponentialRow;
  using Reader = PieceReader<T, 1>;
  using Pack = portable::Floats<Reader::width>;
  static_assert(kernels::exponential_strip == work_rows);

  static constexpr float largest_sum = 2.4e17F;
  static_assert(kernels::exponent_room == 40, "largest_sum is exp(exponent_room)");

  WEFT_DEVICE static uint32_t label_in(const Reader& reader, const Row& row) {
    return row.label - reader.feature();
  }

  /// Notes the label's logit if this pack has it, and asks for a second run if its sum is too
  /// large.
  WEFT_DEVICE void report(const Reader& reader, int token, const Row& row, const Pack& logits,
                          float sum) const {
    Row& state = states_[reader.row(token)];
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
