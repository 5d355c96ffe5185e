#include "kernels/gates.h"

#include "kernels/elementwise.h"
#include "kernels/portable/launch.h"
#include "kernels/runs.h"

namespace weft::kernels {
namespace {

using namespace portable;

/// Finds the log-sum-exp of one token's head.
struct SinkTables {
  SinkTables(const Tensor& of_heads, const Tensor& sums, const Tensor& of_tokens)
      : sinks(of_heads.as<float>()),
        log_sums(sums),
        table(of_tokens),
        by_sample(sums.cols),
        heads(of_tokens.cols) {
    expect(absent_or_vector(of_heads, DType::fp32, heads) && sums.dtype == DType::fp32 &&
               sums.size() == of_tokens.size() && sums.rows % heads == 0,
           "an fp32 sink for each head, and a log sum for each of its queries");
  }

  WEFT_INLINE float& log_sum(int64_t row, int64_t head) const {
    const Divider::Result at = by_sample(row);
    return *log_sums.at(at.quotient * heads + head, at.remainder);
  }

  const float* sinks;
  Matrix<float> log_sums;
  Matrix<float> table;
  Divider by_sample;
  int64_t heads;
};

/// Writes the share of the probability that the keys keep.
struct MergeSinks {
  SinkTables tables;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t head) const {
    float& log_sum = tables.log_sum(row, head);
    const float sink = tables.sinks[head];
    // A fused kernel may leave anything in the log-sum-exp of padding.
    const float keys = fabsf(log_sum) <= FLT_MAX ? log_sum : -FLT_MAX;
    *tables.table.at(row, head) = sigmoid(keys - sink);
    log_sum = larger(keys, sink) + log1pf(exponential(-fabsf(keys - sink)));
  }
};

/// Turns the product of the output and its gradient into the token's term of the sink's gradient.
struct SinkTerms {
  SinkTables tables;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t head) const {
    *tables.table.at(row, head) *= -exponential(tables.sinks[head] - tables.log_sum(row, head));
  }
};

struct RowGates {
  Matrix<float> logits;
  Matrix<float> table;
  bool is_backward;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t col) const {
    const float gate = sigmoid(*logits.at(row, col));
    float& entry = *table.at(row, col);
    entry = is_backward ? entry * gate * (1 - gate) : gate;
  }
};

/// In the backward pass, which has `d_gates`, `out` holds the gradient.
template <class T>
struct GateElements {
  bool is_silu;
  Matrix<T> gates;
  Matrix<T> x;
  Matrix<T> out;
  Matrix<T> d_gates;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    const Floats<W> z = load<W>(gates.at(row, col));
    const Floats<W> values = load<W>(x.at(row, col));
    const Floats<W> factors = d_gates ? load<W>(out.at(row, col)) : values;
    const Floats<W> s = generate<W>([&](int i) { return sigmoid<T>(z[i]); });
    store(out.at(row, col),
          generate<W>([&](int i) { return factors[i] * s[i] * (is_silu ? z[i] : 1); }));
    if (!d_gates) return;
    store(d_gates.at(row, col), generate<W>([&](int i) {
            const float slope = s[i] * (1 - s[i]);
            return factors[i] * values[i] * (is_silu ? s[i] + z[i] * slope : slope);
          }));
  }
};

void run_element_gates(Stream& stream, const char* label, Gate kind, const Tensor& gates,
                       const Tensor& x, const Tensor& out, const Tensor& d_gates) {
  if (x.size() == 0) return;
  expect(absent_or_like(gates, x) && absent_or_like(out, x) && absent_or_like(d_gates, x),
         "a gate for each element");
  const Launch launch(stream, label, {3 * x.bytes() + 2 * d_gates.bytes(), 8 * x.size()});
  if (launch.dry()) return;
  with_float_type(x.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, label, {x.rows, x.cols},
                           aligned<wide<T>>({gates, x, out, d_gates}),
                           GateElements<T>{kind == Gate::silu, gates, x, out, d_gates});
  });
}

template <class Kernel>
void for_each_entry(Stream& stream, const char* label, const Tensor& table, const Kernel& kernel) {
  const Launch launch(stream, label, {3 * table.bytes(), 8 * table.size()});
  if (!launch.dry()) launch_packs<1>(stream, label, {table.rows, table.cols}, kernel);
}

}  // namespace

void apply_sinks(Stream& stream, const Tensor& sinks, const Tensor& log_sums, const Tensor& out) {
  if (out.size() == 0) return;
  const Buffer shares = stream.allocate(DType::fp32, out.rows, sinks.size());
  for_each_entry(stream, "merge_sinks", shares, MergeSinks{{sinks, log_sums, shares}});
  weigh_runs(stream, {.table = shares, .x = out, .out = out});
}

void add_sink_gradient(Stream& stream, const Tensor& sinks, const Tensor& log_sums,
                       const Tensor& out, const Tensor& d_out, const Tensor& d_sinks) {
  if (out.size() == 0 || !d_sinks) return;
  const Buffer terms = stream.allocate(DType::fp32, out.rows, sinks.size());
  dot_runs(stream, out, d_out, {}, terms);
  for_each_entry(stream, "sink_terms", terms, SinkTerms{{sinks, log_sums, terms}});
  add_column_sums(stream, terms, d_sinks);
}

void gate_rows(Stream& stream, const Tensor& logits, const Tensor& x, const Tensor& out) {
  if (x.size() == 0) return;
  expect(absent_or_vector(logits, DType::fp32, x.rows) && logits.cols == 1,
         "an fp32 logit for each row");
  const Buffer gates = stream.allocate(DType::fp32, x.rows, 1);
  for_each_entry(stream, "row_gates", gates, RowGates{logits, gates, false});
  weigh_runs(stream, {.table = gates, .x = x, .out = out});
}

void gate_rows_backward(Stream& stream, const Tensor& logits, const Tensor& x, const Tensor& d_out,
                        const Tensor& d_logits) {
  if (x.size() == 0) return;
  expect(absent_or_like(d_logits, logits), "a gradient for each logit");
  dot_runs(stream, x, d_out, {}, d_logits);
  for_each_entry(stream, "row_gates", d_logits, RowGates{logits, d_logits, true});
}

void gate_elements(Stream& stream, Gate kind, const Tensor& gates, const Tensor& x,
                   const Tensor& out) {
  run_element_gates(stream, "gate_elements", kind, gates, x, out, {});
}

void gate_elements_backward(Stream& stream, Gate kind, const Tensor& gates, const Tensor& x,
                            const Tensor& gradient, const Tensor& d_gates) {
  run_element_gates(stream, "gate_elements_backward", kind, gates, x, gradient, d_gates);
}

}  // namespace weft::kernels
