#pragma once

#include <map>
#include <memory>
#include <vector>

#include "memory/parameter.h"
#include "model/attention/rope.h"
#include "model/unit.h"

namespace weft {

/// This rank's virtual stages of the transformer. The model declares its parameters, but their
/// memory belongs to the ChunkStore.
class Model {
 public:
  explicit Model(const ModelContext& context);

  const ParameterTable& parameters() const { return parameters_; }

  /// Units are numbered as in the parameter table.
  const Unit& unit(int index) const { return *units_[index]; }
  /// Returns a virtual stage's units in the order of the forward pass.
  const std::vector<int>& units_of(int virtual_stage) const {
    return units_by_virtual_stage_.at(virtual_stage);
  }

 private:
  template <class Kind, class... Arguments>
  void add_unit(int virtual_stage, const ModelContext& context, const Arguments&... arguments);

  ParameterTable parameters_;
  RopeTables rope_tables_;
  std::vector<std::unique_ptr<Unit>> units_;
  std::map<int, std::vector<int>> units_by_virtual_stage_;
};

}  // namespace weft
