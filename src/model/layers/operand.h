// The factors of matrix products. In fp8 they are casts, and otherwise the values themselves.
// Layers ask for operands and pass them on, without knowing which of the two they hold.
#pragma once

#include <memory>
#include <optional>

#include "kernels/fp8.h"
#include "memory/parameter.h"

namespace weft {

struct ModelContext;

/// Describes rows that are sorted by expert. For all other rows it is empty.
struct ExpertRows {
  Tensor offsets;          ///< As in kernels/routing.h.
  Arena* arena = nullptr;  ///< It holds the buffers whose size may depend on the routing.
  int64_t used = 0;        ///< A buffer may have more rows than these.
};

/// A factor that borrows a Tensor, or owns a Buffer that was moved into it. Copies share ownership.
struct Operand : kernels::Factor {
  Operand() = default;
  Operand(const Tensor& borrowed) : Factor(borrowed) {}
  Operand(Buffer&& owned, const ExpertRows& experts = {})
      : Factor(owned), sorted(experts), row_storage(std::make_shared<Buffer>(std::move(owned))) {}

  explicit operator bool() const { return rows || columns; }
  Operand col_range(int64_t first, int64_t count) const;
  /// The rows without those that no expert uses.
  Tensor used_rows() const { return sorted.offsets ? rows.row_range(0, sorted.used) : rows; }

  /// Ends the forward pass of a matrix's input. If it is kept, that is for the weight's gradient,
  /// which needs only the transpose of a cast.
  void keep_if(bool is_kept);

  ExpertRows sorted;
  std::shared_ptr<Buffer> row_storage;
  std::shared_ptr<Buffer> column_storage;
  std::shared_ptr<Buffer> scale_storage;
};

/// An uninitialised matrix with the rows of `model`, in the model's working type.
Operand allocate_like(const ModelContext& context, const Operand& model, int64_t cols);

/// The products are fastest, and in fp8 only possible, if a matrix's sides are multiples of this.
int64_t operand_alignment(const ModelContext& context);

/// Which way the products that use an operand sum.
enum class Along { rows, columns, both };

/// The forward pass sums along the rows of a matrix's input, and the weight's gradient down them.
inline Along along_for_input(bool is_kept) { return is_kept ? Along::both : Along::rows; }

/// Makes operands of one kind, such as one matrix's inputs, whose sizes are alike from call to
/// call.
class OperandSource {
 public:
  /// `format` is the kind of fp8 to cast to. With none, the values are used as they are.
  OperandSource(Stream& stream, std::optional<DType> format);

  /// Whether `make` can compute such values on its way, which saves writing them in 16 bits.
  bool fuses(const kernels::Values& values) const;
  /// The values are a Tensor, which the result may borrow, or else ones that this source `fuses`.
  Operand make(const kernels::Values& values, Along along, const ExpertRows& sorted = {}) const;
  /// The same for a matrix that is no longer needed once it has been cast.
  Operand take(Operand plain, Along along) const;

 private:
  friend class WeightSource;

  Stream& stream_;
  std::optional<DType> format_;
  mutable std::optional<kernels::ScaleGuess> guess_;  ///< It changes no result.
};

/// Makes the operands of one weight matrix.
class WeightSource {
 public:
  /// Refuses a matrix that has to be cast, but has a shape that fp8 cannot take.
  WeightSource(const ModelContext& context, const Parameter& weight, std::optional<DType> format);

  Operand make(Along along) const;

 private:
  const Parameter& weight_;
  OperandSource source_;
  Operand kept_;  ///< The cast, with ModelContext::keeps_fp8_weights.
  mutable std::optional<int64_t> kept_version_;
};

}  // namespace weft
