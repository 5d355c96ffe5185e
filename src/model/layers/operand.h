// The operands of GEMMs. In fp8 they are scaled casts, and otherwise they are the tensors
// themselves. Layers pass operands around without knowing which of the two they hold.
#pragma once

#include <memory>
#include <optional>

#include "kernels/fp8.h"
#include "memory/parameter.h"

namespace weft {

struct ModelContext;

/// Describes rows that are sorted by expert. It is empty for any other rows.
struct ExpertRows {
  Tensor offsets;          ///< As in kernels/routing.h.
  Arena* arena = nullptr;  ///< Allocates the buffers whose size may depend on the routing.
  int64_t used = 0;        ///< The number of rows in use. A buffer may have more.
  Tensor places;           ///< Only adapters with dropout need these. See kernels::place_slots.
};

/// A GEMM operand that borrows a Tensor, or owns a Buffer that was moved into it. Copies share
/// ownership.
struct Operand : kernels::Factor {
  Operand() = default;
  Operand(const Tensor& borrowed) : Factor(borrowed) {}
  Operand(Buffer&& owned, const ExpertRows& experts = {})
      : Factor(owned), sorted(experts), row_storage(std::make_shared<Buffer>(std::move(owned))) {}

  explicit operator bool() const { return rows || columns; }
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a slice must stay an Operand.
  Operand col_range(int64_t first, int64_t count) const;
  /// Returns only the rows that belong to some expert.
  Tensor used_rows() const { return sorted.offsets ? rows.row_range(0, sorted.used) : rows; }

  /// Frees what a linear layer's input no longer needs after the forward pass. A kept input serves
  /// only the weight gradient, which in fp8 needs only the transposed copy.
  void keep_if(bool is_kept);

  ExpertRows sorted;
  bool keeps_rows = false;  ///< Whether `keep_if` must keep both copies. See OperandSource.
  int64_t margin = 0;  ///< The spare columns after `rows` that an adapter may use. See margin.h.
  /// Optional. Its product with an adapter's factor. See Linear::prepare_input.
  Tensor low_rank;
  std::shared_ptr<Buffer> low_rank_storage;
  std::shared_ptr<Buffer> row_storage;
  std::shared_ptr<Buffer> column_storage;
  std::shared_ptr<Buffer> scale_storage;
};

/// Allocates an uninitialised matrix in the working precision, with as many rows as `model`.
Operand allocate_like(const ModelContext& context, const Operand& model, int64_t cols);

/// GEMMs are fastest, and in fp8 only possible, if a matrix's dimensions are multiples of this.
int64_t operand_alignment(const ModelContext& context);

/// The direction in which the GEMMs that use an operand reduce.
enum class Along { rows, columns, both };

/// The forward GEMM reduces along the rows of its input, and the weight gradient down the columns.
inline Along along_for_input(bool is_kept) { return is_kept ? Along::both : Along::rows; }

/// Makes the operands of one tensor role, such as one linear layer's input, whose magnitudes are
/// similar from call to call.
class OperandSource {
 public:
  /// `format` is the fp8 type to cast to. Without one, the values are used as they are. With
  /// `keeps_rows`, a transposed cast always comes with the row-major one, which adapters need.
  OperandSource(Stream& stream, std::optional<DType> format, bool keeps_rows = false);

  /// Whether `make` can fuse this recipe into its cast, which avoids writing the values in 16 bits.
  bool fuses(const kernels::Values& values) const;
  /// `values` is either a Tensor, which the result may borrow, or a recipe that this source
  /// `fuses`.
  Operand make(const kernels::Values& values, Along along, const ExpertRows& sorted = {}) const;
  /// Like `make`, but frees the matrix once it has been cast.
  Operand take(Operand plain, Along along) const;

 private:
  friend class WeightSource;

  Stream& stream_;
  std::optional<DType> format_;
  bool keeps_rows_;
  mutable std::optional<kernels::ScaleGuess> guess_;  ///< A wrong guess costs time, not accuracy.
};

/// Makes the operands of one weight matrix.
class WeightSource {
 public:
  /// Refuses a matrix that has to be cast to fp8 but whose shape does not allow it.
  WeightSource(const ModelContext& context, const Parameter& weight, std::optional<DType> format);

  Operand make(Along along) const;

 private:
  const Parameter& weight_;
  OperandSource source_;
  Operand kept_;  ///< The cached cast, if ModelContext says to keep it.
  mutable std::optional<int64_t> kept_version_;
};

}  // namespace weft
