#pragma once

#include <map>

#include "model/context.h"

namespace weft {

/// While this object lives, each weight is cast to fp8 only once, however many GEMMs use it. A
/// projection that runs in parts would otherwise repeat the cast for each part.
class SharedWeightCasts {
 public:
  explicit SharedWeightCasts(const ModelContext& context) : context_(context) {
    context.weight_casts = this;
  }
  SharedWeightCasts(const SharedWeightCasts&) = delete;
  SharedWeightCasts& operator=(const SharedWeightCasts&) = delete;
  ~SharedWeightCasts() { context_.weight_casts = nullptr; }

  /// Returns the shared cast, or a fresh one if no casts are being shared.
  static Operand make(const ModelContext& context, const WeightSource& weight, Along along) {
    if (context.weight_casts == nullptr) return weight.make(along);
    Operand& cast = context.weight_casts->casts_[along][&weight];
    if (!cast) cast = weight.make(along);
    return cast;
  }

 private:
  const ModelContext& context_;
  std::map<Along, std::map<const WeightSource*, Operand>> casts_;
};

}  // namespace weft
