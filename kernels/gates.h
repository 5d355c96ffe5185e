// Sigmoid gates on heads, rows and single elements.
#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

/// An attention sink is one more logit in each of a head's softmaxes, which has no value. This adds
/// it to a finished forward pass, by changing `log_sums` and `out` in place. Given those two,
/// attention_backward needs no change. `sinks` is fp32, with one entry for each head.
void apply_sinks(Stream& stream, const Tensor& sinks, const Tensor& log_sums, const Tensor& out);

/// Accumulates the gradient of the sinks, if `d_sinks` is present.
void add_sink_gradient(Stream& stream, const Tensor& sinks, const Tensor& log_sums,
                       const Tensor& out, const Tensor& d_out, const Tensor& d_sinks);

/// out = sigmoid(logit) * x, where `logits` is fp32 [rows, 1].
void gate_rows(Stream& stream, const Tensor& logits, const Tensor& x, const Tensor& out);

/// Writes the gradient of the logits, in fp32. The gradient of `x` is `gate_rows` of `d_out`.
void gate_rows_backward(Stream& stream, const Tensor& logits, const Tensor& x, const Tensor& d_out,
                        const Tensor& d_logits);

enum class Gate { sigmoid, silu };

/// out = f(gates) * x, where all three have one shape.
void gate_elements(Stream& stream, Gate kind, const Tensor& gates, const Tensor& x,
                   const Tensor& out);

/// Turns `gradient` from that of the output into that of `x`, and writes `d_gates`.
void gate_elements_backward(Stream& stream, Gate kind, const Tensor& gates, const Tensor& x,
                            const Tensor& gradient, const Tensor& d_gates);

}  // namespace weft::kernels
