// Tests of the embedding, loss and optimizer kernels.
#include <algorithm>
#include <cmath>

#include "kernels/cross_entropy.h"
#include "kernels/embedding.h"
#include "kernels/update.h"
#include "tests/kernels/support.h"

using namespace weft;
using namespace weft::testing;

namespace {

/// Returns labels spread over [0, classes), including both ends. Every fifth label is negative.
HostMatrix labels_for(int64_t rows, int64_t classes) {
  return matrix_of(1, rows, [&](int64_t, int64_t r) {
    if (r % 5 == 3) return int64_t{-100};
    return r == 1 ? classes - 1 : r * 7919 % classes;
  });
}

struct LossReference {
  HostMatrix losses;
  HostMatrix gradient;
};

LossReference reference_loss(const HostMatrix& logits, const HostMatrix& labels, double scale) {
  LossReference result{{1, logits.rows}, {logits.rows, logits.cols}};
  for (int64_t r = 0; r < logits.rows; ++r) {
    const auto label = static_cast<int64_t>(labels(0, r));
    if (label < 0) continue;
    const double* row = &logits.values[r * logits.cols];
    const double largest = *std::max_element(row, row + logits.cols);
    double sum = 0;
    for (int64_t c = 0; c < logits.cols; ++c) sum += std::exp(row[c] - largest);
    result.losses(0, r) = largest + std::log(sum) - row[label];
    for (int64_t c = 0; c < logits.cols; ++c) {
      result.gradient(r, c) = scale * (std::exp(row[c] - largest) / sum - (c == label ? 1 : 0));
    }
  }
  return result;
}

/// Returns `count` columns of `x` from `first`, followed by columns filled with `padding`.
HostMatrix padded_part(const HostMatrix& x, int64_t first, int64_t count, double padding) {
  return matrix_of(x.rows, round_up(count + 21, 16),
                   [&](int64_t r, int64_t c) { return c < count ? x(r, first + c) : padding; });
}

/// Checks vocabulary-parallel cross-entropy, where shard h has the classes [cuts[h], cuts[h + 1]).
void check_loss(DType dtype, Spacing spacing, const HostMatrix& x,
                const std::vector<int64_t>& cuts) {
  const HostMatrix labels = labels_for(x.rows, x.cols);
  const LossReference expected = reference_loss(x, labels, 512);
  const DeviceMatrix label_tensor(DType::i32, labels);
  const auto holders = static_cast<int64_t>(cuts.size()) - 1;
  const DeviceMatrix summaries(DType::fp32, holders * x.rows, kernels::logit_summary_size);
  std::vector<DeviceMatrix> parts;
  std::vector<kernels::Logits> logits;
  for (int64_t h = 0; h < holders; ++h) {
    const int64_t classes = cuts[h + 1] - cuts[h];
    parts.emplace_back(dtype, padded_part(x, cuts[h], classes, 99), spacing);
    logits.push_back({parts[h], cuts[h], classes, label_tensor});
    kernels::summarize_logits(stream(), logits[h], summaries.row_range(h * x.rows, x.rows));
  }
  for (int64_t h = 0; h < holders; ++h) {
    for (const float scale : {0.0F, 512.0F}) {
      const DeviceMatrix losses(DType::fp32, 1, x.rows);
      kernels::cross_entropy(stream(), logits[h],
                             {holders > 1 ? Tensor(summaries) : Tensor{}, losses, scale});
      CHECK(worst_error(losses.download(), expected.losses) < 2e-6);
    }
    // The floor is fp16's smallest normal number.
    CHECK(worst_error(parts[h].download(),
                      padded_part(expected.gradient, cuts[h], logits[h].classes, 0),
                      0x1p-14) <= tolerance(dtype) + 4e-6);
  }
}

struct OptimizerState {
  HostMatrix weights;
  HostMatrix first;
  HostMatrix second;
};

/// The reference update, which follows the documentation of torch.optim.
void reference_update(const kernels::Update& u, const HostMatrix& gradient, OptimizerState& state) {
  for (int64_t i = 0; i < gradient.cols; ++i) {
    const double g = gradient(0, i) * u.gradient_scale;
    double& w = state.weights(0, i);
    double& m = state.first(0, i);
    double& v = state.second(0, i);
    if (u.rule == kernels::UpdateFormula::sgd) {
      m = u.beta1 * m + g + u.weight_decay * w;
      w -= u.lr * m;
    } else {
      w -= u.lr * u.weight_decay * w;
      m = u.beta1 * m + (1 - u.beta1) * g;
      v = u.beta2 * v + (1 - u.beta2) * g * g;
      w -= u.lr * m / (1 - std::pow(u.beta1, u.count)) /
           (std::sqrt(v / (1 - std::pow(u.beta2, u.count))) + u.eps);
    }
  }
}

/// Copies the tensors to host memory, updates them there like an offloaded shard, and copies them
/// back.
void update_through_host(const kernels::Update& update, kernels::UpdateTensors tensors) {
  std::vector<std::pair<Tensor, Buffer>> copies;
  for (Tensor* tensor : {&tensors.master, &tensors.gradient, &tensors.first_moment,
                         &tensors.second_moment, &tensors.rounded}) {
    if (!*tensor) continue;
    copies.emplace_back(*tensor,
                        device().arena(Space::host).allocate(tensor->dtype, 1, tensor->cols));
    stream().transfer(*tensor, copies.back().second);
    *tensor = copies.back().second;
  }
  stream().synchronize();
  kernels::update_on_host(device(), update, tensors);
  for (const auto& [original, copy] : copies) stream().transfer(copy, original);
  stream().synchronize();
}

void check_update(kernels::Update update, bool on_host, DType dtype, Spacing spacing,
                  int64_t size) {
  CAPTURE(update.rule, update.beta1, on_host);
  const bool adam = update.rule == kernels::UpdateFormula::adamw;
  OptimizerState expected{random_matrix(DType::fp32, 1, size, 1), {1, size}, {1, size}};
  const DeviceMatrix master(DType::fp32, expected.weights, spacing);
  const DeviceMatrix first(DType::fp32, expected.first);
  const DeviceMatrix second(DType::fp32, expected.second);
  const DeviceMatrix copy(dtype, 1, size, spacing);
  for (update.count = 1; update.count <= 3; ++update.count) {
    const HostMatrix values = random_matrix(DType::fp32, 1, size, 10 + update.count);
    const DeviceMatrix gradient(DType::fp32, values);
    const kernels::UpdateTensors tensors{master,
                                         gradient,
                                         update.beta1 > 0 ? Tensor(first) : Tensor{},
                                         adam ? Tensor(second) : Tensor{},
                                         update.count > 1 ? Tensor(copy) : Tensor{},
                                         update.count == 2};
    on_host ? update_through_host(update, tensors) : kernels::update(stream(), update, tensors);
    reference_update(update, values, expected);
    CHECK(gradient.download() == (tensors.clear_gradient ? HostMatrix(1, size) : values));
  }
  HostMatrix weights = master.download();
  CHECK(worst_error(weights, expected.weights) < 5e-7);
  if (update.beta1 > 0) CHECK(worst_error(first.download(), expected.first) < 5e-7);
  if (adam) CHECK(worst_error(second.download(), expected.second, 0) < 5e-7);
  for (double& weight : weights.values) weight = rounded(dtype, weight);
  CHECK(copy.download() == weights);
}

}  // namespace

TEST_CASE("embeddings and their gradient") {
  for_each_layout(
      {{1, 1}, {50, 43}, {130, 272}, {8300, 16}}, [](DType dtype, Spacing spacing, Shape shape) {
        // The table holds ids 10 to 32, and some ids are outside it.
        const HostMatrix ids =
            matrix_of(1, shape.rows, [](int64_t, int64_t r) { return (r * r / 3 + 12) % 41 - 1; });
        const HostMatrix table = random_matrix(dtype, 23, shape.cols, 1);
        const HostMatrix x = random_matrix(dtype, shape.rows, shape.cols, 2);
        HostMatrix looked_up(shape.rows, shape.cols);
        HostMatrix gradient = table;
        for (int64_t r = 0; r < shape.rows; ++r) {
          const auto id = static_cast<int64_t>(ids(0, r));
          for (int64_t c = 0; c < shape.cols && id >= 10 && id < 33; ++c) {
            looked_up(r, c) = table(id - 10, c);
            if (id != 12) gradient(id - 10, c) += x(r, c);
          }
        }
        const DeviceMatrix id_tensor(DType::i32, ids);
        const kernels::Lookup lookup{id_tensor, 10};
        const DeviceMatrix out(dtype, x, spacing);
        const DeviceMatrix full(DType::fp32, table, spacing);
        kernels::embed(stream(), lookup, DeviceMatrix(dtype, table, spacing), out, out);
        CHECK(worst_error(out.download(), looked_up + x) <= tolerance(dtype));
        kernels::embed(stream(), lookup, full, {}, out);
        CHECK(out.download() == looked_up);

        const DeviceMatrix d_out(dtype, x, spacing);
        kernels::embed_backward(stream(), lookup, 12, d_out, full);
        CHECK(worst_error(full.download(), gradient, std::sqrt(shape.rows)) < 2e-6);
        if (device().options().deterministic) {
          const DeviceMatrix again(DType::fp32, table, spacing);
          kernels::embed_backward(stream(), lookup, 12, d_out, again);
          CHECK(again.download() == full.download());
        }
      });
}

TEST_CASE("cross-entropy of whole rows and of parts") {
  for_each_layout({{4, 3}, {23, 259}, {6, 5000}}, [](DType dtype, Spacing spacing, Shape shape) {
    const HostMatrix x =
        random_matrix(dtype, shape.rows, shape.cols, 1, shape.cols > 1000 ? 20 : 2);
    check_loss(dtype, spacing, x, {0, x.cols});
    check_loss(dtype, spacing, x, {0, x.cols / 3, x.cols, x.cols});
  });
}

TEST_CASE("cross-entropy of more than a GPU holds in its registers") {
  const auto check = [](DType dtype, int64_t rows, const std::vector<int64_t>& cuts) {
    CAPTURE(name_of(dtype), rows, cuts);
    check_loss(dtype, Spacing::dense, random_matrix(dtype, rows, cuts.back(), 1, 8), cuts);
  };
  for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
    check(dtype, 5, {0, 151'933});
    check(dtype, 5, {0, 100'003, 151'933});
  }
  // There are more rows than SMs, so some teams process a second row.
  check(DType::fp32, 140, {0, 34'001});
  check(DType::bf16, 140, {0, 17'001, 17'100});
}

TEST_CASE("cross-entropy bears huge logits and passes on those that are not numbers") {
  for (const DType dtype : {DType::fp32, DType::fp16}) {
    HostMatrix x = random_matrix(dtype, 4, 100, 1, 30000);
    x(0, 50) = -HUGE_VAL;
    x(1, 7) = HUGE_VAL;
    x(2, 98) = NAN;
    x(3, 1) = NAN;  // This row has no label.
    check_loss(dtype, Spacing::dense, x, {0, 100});
  }
}

TEST_CASE("updates on the device and on the host") {
  const kernels::Update adamw{kernels::UpdateFormula::adamw, 0.01, 0.9, 0.95, 1e-3, 0.1, 1, 0.25F};
  for_each_layout({{1, 1}, {1, 1003}}, [&](DType dtype, Spacing spacing, Shape shape) {
    for (const bool on_host : {false, true}) {
      check_update(adamw, on_host, dtype, spacing, shape.cols);
      for (const double momentum : {0.0, 0.8}) {
        check_update({kernels::UpdateFormula::sgd, 0.1, momentum, 0, 0, 0.1, 1, 0.5F}, on_host,
                     dtype, spacing, shape.cols);
      }
    }
  });
  for (const bool on_host : {false, true}) {
    check_update(adamw, on_host, DType::bf16, Spacing::dense, 200'003);
  }
}
