#include "kernels/embedding.h"

#include "kernels/portable/launch.h"

namespace weft::kernels {
namespace {

using namespace portable;

struct TableRows {
  const int32_t* ids;
  int64_t first_id;
  int64_t count;
  int64_t skipped_id = -1;

  /// Returns the table row for a token, or -1 if its id is skipped or outside this shard.
  WEFT_INLINE int64_t operator()(int64_t token) const {
    const int64_t id = ids[token];
    return id >= first_id && id < first_id + count && id != skipped_id ? id - first_id : -1;
  }
};

template <class T>
struct Embed {
  TableRows rows;
  Parameters<T> table;
  Matrix<T> addend;
  Matrix<T> out;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t token, int64_t col) const {
    Packed<T, W> added{};
    if (addend) added = Packed<T, W>::read(addend.at(token, col));
    const int64_t row = rows(token);
    Floats<W> sum = row >= 0 ? table.template get<W>(row, col) : repeated<W>(0);
    if (addend) sum += added.unpack();
    store(out.at(token, col), sum);
  }
};

template <class T>
struct AddAtomically {
  template <int W>
  struct Input {
    Packed<T, W> d_out;
    int64_t row;
  };

  TableRows rows;
  Matrix<T> d_out;
  Matrix<float> d_table;

  template <int W>
  WEFT_INLINE Input<W> read(Width<W>, int64_t token, int64_t col) const {
    return {Packed<T, W>::read(d_out.at(token, col)), rows(token)};
  }

  template <int W>
  WEFT_INLINE void write(Width<W>, int64_t, int64_t col, const Input<W>& in) const {
    if (in.row >= 0) add_atomically(d_table.at(in.row, col), in.d_out.unpack());
  }
};

/// The indices of a batch of tokens, sorted by id and then by position.
struct SortedTokens {
  int32_t* tokens;
  /// At the first token of each id, the number of tokens with that id. Elsewhere 0.
  int32_t* run_lengths;
};

/// Finds each token's sorted position by counting the tokens that precede it. This takes quadratic
/// time, but the batches are small.
struct SortTokens {
  const int32_t* ids;
  int count;
  SortedTokens sorted;

  WEFT_INLINE void operator()(const Team& team) const {
    const int token = team.exists() ? static_cast<int>(team.index) : 0;
    const int32_t id = ids[token];
    int smaller = 0;
    int equal = 0;
    int equal_before = 0;
    team.each_pack<1>(count, [&](int, int other) {
      smaller += ids[other] < id;
      equal += ids[other] == id;
      equal_before += (ids[other] == id) & (other < token);
    });
    equal = team.sum(equal);
    equal_before = team.sum(equal_before);
    const int place = team.sum(smaller) + equal_before;
    if (!team.exists() || team.lane > 0) return;
    sorted.tokens[place] = token;
    sorted.run_lengths[place] = equal_before == 0 ? equal : 0;
  }
};

template <class T>
struct AddInOrder {
  TableRows rows;
  SortedTokens sorted;
  Matrix<T> d_out;
  Matrix<float> d_table;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t place, int64_t col) const {
    const int length = sorted.run_lengths[place];
    const int32_t* tokens = sorted.tokens + place;
    const int64_t row = length > 0 ? rows(tokens[0]) : -1;
    if (row < 0) return;
    Floats<W> sum = load<W>(d_table.at(row, col));
    for (int i = 0; i < length; ++i) sum += load<W>(d_out.at(tokens[i], col));
    store(d_table.at(row, col), sum);
  }
};

template <class T>
void add_in_order(Stream& stream, TableRows rows, const Tensor& d_out, const Tensor& d_table,
                  const Tensor& scratch) {
  const SortedTokens sorted{scratch.as<int32_t>(), scratch.as<int32_t>() + scratch.stride};
  for (int64_t first = 0; first < d_out.rows; first += scratch.cols) {
    const int64_t count = std::min(scratch.cols, d_out.rows - first);
    const Tensor batch = d_out.row_range(first, count);
    for_each_team<256>(stream, "sort_tokens", {count, count / 4, count, warp_size},
                       SortTokens{rows.ids, narrow(count), sorted});
    for_each_pack<wide<float>>(stream, "embed_backward", {count, batch.cols},
                               aligned<wide<float>>({batch, d_table}),
                               AddInOrder<T>{rows, sorted, batch, d_table});
    rows.ids += count;
  }
}

void expect_ids(const Lookup& lookup, const Tensor& tokens) {
  expect(lookup.ids && absent_or_vector(lookup.ids, DType::i32, tokens.rows),
         "one i32 id for each row");
}

}  // namespace

void embed(Stream& stream, const Lookup& lookup, const Tensor& table, const Tensor& addend,
           const Tensor& out) {
  if (out.size() == 0) return;
  expect_ids(lookup, out);
  expect(table.cols == out.cols && (table.dtype == out.dtype || table.dtype == DType::fp32) &&
             absent_or_like(addend, out),
         "a table and an addend that match the embeddings");
  // The cost counts at most the whole table, because repeated lookups of a row hit the cache.
  const Tensor looked_up = table.row_range(0, std::min(table.rows, out.rows));
  const Launch launch(stream, "embed",
                      {bytes_of({lookup.ids, looked_up, addend, out}), addend.size()});
  if (launch.dry()) return;
  const TableRows rows{lookup.ids.as<int32_t>(), lookup.first_id, table.rows};
  with_float_type(out.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, "embed", {out.rows, out.cols},
                           aligned<wide<T>>({table, addend, out}),
                           Embed<T>{rows, table, addend, out});
  });
}

void embed_backward(Stream& stream, const Lookup& lookup, int64_t frozen_id, const Tensor& d_out,
                    const Tensor& d_table) {
  if (d_out.size() == 0) return;
  expect_ids(lookup, d_out);
  expect(d_table.dtype == DType::fp32 && d_table.cols == d_out.cols,
         "an fp32 gradient as wide as the embeddings");
  const DeviceOptions& options = stream.device().options();
  const int64_t batch = std::min<int64_t>(d_out.rows, options.gpu ? 8192 : 512);
  const Buffer scratch = stream.allocate(DType::i32, 2, batch);
  const Tensor touched = d_table.row_range(0, std::min(d_table.rows, d_out.rows));
  const Launch launch(stream, "embed_backward",
                      {bytes_of({lookup.ids, d_out, touched, touched}), d_out.size()});
  if (launch.dry()) return;
  const TableRows rows{lookup.ids.as<int32_t>(), lookup.first_id, d_table.rows, frozen_id};
  with_float_type(d_out.dtype, [&]<class T>(T) {
    if constexpr (on_gpu) {
      if (!options.deterministic) {
        return for_each_pack<wide<float>>(stream, "embed_backward", {d_out.rows, d_out.cols},
                                          aligned<wide<float>>({d_out, d_table}),
                                          AddAtomically<T>{rows, d_out, d_table});
      }
    }
    add_in_order<T>(stream, rows, d_out, d_table, scratch);
  });
}

}  // namespace weft::kernels
