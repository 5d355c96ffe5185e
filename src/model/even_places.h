#pragma once

#include "model/context.h"

namespace weft {

/// Owns the RowPlaces of samples that all have the length of `context.rows`. They are the same for
/// every micro-batch, so they are uploaded only once.
class EvenPlaces : public RowPlaces {
 public:
  explicit EvenPlaces(const ModelContext& context);

 private:
  Buffer storage_;
};

}  // namespace weft
