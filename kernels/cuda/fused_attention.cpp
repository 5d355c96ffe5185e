#include "kernels/cuda/fused_attention.h"

#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include "kernels/cuda_check.h"

namespace weft::cuda {
namespace {

namespace fe = cudnn_frontend;
using Operand = std::shared_ptr<fe::graph::Tensor_attributes>;
using Port = AttentionShape::Port;

void check(cudnnStatus_t status, const char* action) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  fail("cuDNN could not {}: {}", action, cudnnGetErrorString(status));
}

int64_t uid_of(int port) { return port + 1; }

class Graph : public FusedAttention {
 public:
  Graph(const AttentionShape& shape, void* stream) : shape_(shape) {
    // A handle serves one thread at a time, and graphs are compiled side by side.
    cudnnHandle_t created = nullptr;
    check(cudnnCreate(&created), "start");
    handle_.reset(created);
    check(cudnnSetStream(created, static_cast<cudaStream_t>(stream)), "take a stream");
    graph_
        .set_io_data_type(shape.dtype == DType::bf16 ? fe::DataType_t::BFLOAT16
                                                     : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    shape.backward ? describe_backward() : describe_forward();
    fe::error_t status = graph_.build(created, {fe::HeurMode_t::A});
    if (status.is_bad()) refusal_ = status.get_message();
  }

  const std::optional<std::string>& refusal() const override { return refusal_; }
  int64_t workspace_bytes() const override { return graph_.get_workspace_size(); }

  void run(const Addresses& addresses, void* workspace) const override {
    std::unordered_map<int64_t, void*> by_uid;
    for (int port = 0; port < AttentionShape::port_count; ++port) {
      if (addresses[port] != nullptr) by_uid[uid_of(port)] = addresses[port];
    }
    fe::error_t status = graph_.execute(handle_.get(), by_uid, workspace);
    if (status.is_bad()) fail("cuDNN could not run attention: {}", status.get_message());
  }

 private:
  /// cuDNN orders the dimensions as sample, head, position, column, and takes any strides.
  void lay_out(fe::graph::Tensor_attributes& tensor, Port port) const {
    const auto& [samples, length] = std::tie(shape_.samples, shape_.length);
    tensor.set_uid(uid_of(port));
    if (port < AttentionShape::matrix_count) {
      const bool shared =
          port == Port::k || port == Port::v || port == Port::d_k || port == Port::d_v;
      const bool of_values =
          port == Port::v || port == Port::out || port == Port::d_v || port == Port::d_out;
      const int64_t size = of_values ? shape_.value_size : shape_.head_size;
      const int64_t stride = shape_.strides[port];
      tensor.set_dim({samples, shared ? shape_.kv_heads : shape_.heads, length, size})
          .set_stride({length * stride, size, stride, 1});
    } else if (port == Port::log_sums) {
      tensor.set_dim({samples, shape_.heads, length, 1})
          .set_stride({shape_.heads * length, length, 1, 1})
          .set_data_type(fe::DataType_t::FLOAT);
    } else {
      const bool counts = port == Port::lengths || port == Port::key_lengths;
      tensor.set_dim({counts ? samples : 1, 1, 1, 1})
          .set_stride({1, 1, 1, 1})
          .set_data_type(counts ? fe::DataType_t::INT32 : fe::DataType_t::INT64);
    }
  }

  Operand input(Port port) {
    fe::graph::Tensor_attributes tensor;
    lay_out(tensor, port);
    return graph_.tensor(tensor);
  }

  void output(const Operand& tensor, Port port) const { lay_out(tensor->set_output(true), port); }

  template <class Attributes>
  Attributes attributes() {
    Attributes result;
    result.set_attn_scale(shape_.scale).set_causal_mask(shape_.causal);
    if (shape_.window > 0) result.set_diagonal_band_left_bound(narrow(shape_.window));
    if (shape_.padded) {
      result.set_padding_mask(true)
          .set_seq_len_q(input(Port::lengths))
          .set_seq_len_kv(input(Port::key_lengths));
    }
    if (shape_.dropout_rate > 0) {
      result.set_dropout(shape_.dropout_rate, input(Port::seed), input(Port::offset));
    }
    return result;
  }

  void describe_forward() {
    const auto [out, log_sums] =
        graph_.sdpa(input(Port::q), input(Port::k), input(Port::v),
                    attributes<fe::graph::SDPA_attributes>().set_generate_stats(true));
    output(out, Port::out);
    output(log_sums, Port::log_sums);
  }

  void describe_backward() {
    const auto [d_q, d_k, d_v] = graph_.sdpa_backward(
        input(Port::q), input(Port::k), input(Port::v), input(Port::out), input(Port::d_out),
        input(Port::log_sums),
        attributes<fe::graph::SDPA_backward_attributes>().set_deterministic_algorithm(
            shape_.deterministic));
    output(d_q, Port::d_q);
    output(d_k, Port::d_k);
    output(d_v, Port::d_v);
  }

  AttentionShape shape_;
  Owned<cudnnHandle_t, cudnnDestroy> handle_;
  fe::graph::Graph graph_;
  std::optional<std::string> refusal_;
};

}  // namespace

std::unique_ptr<FusedAttention> FusedAttention::compile(const AttentionShape& shape, void* stream) {
  return std::make_unique<Graph>(shape, stream);
}

}  // namespace weft::cuda
