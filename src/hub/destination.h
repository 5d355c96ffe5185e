// What an export may do to a folder that already holds something.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "hub/export.h"

namespace weft::hub {

/// Refuses a name that an export may not write, since a checkpoint can carry any.
void check_side_file_name(const ModelFiles& model, const std::string& name);

/// Whether writing `bytes` to `file` would lose what it holds.
bool holds_other_bytes(const std::filesystem::path& file, const std::string& bytes);

struct Clearance {
  /// The files to remove, starting with those that make the old model loadable.
  std::vector<std::string> replaced;
  /// The folder's config.json stays, because it fits the new model and other variants use its
  /// dtype.
  bool keeps_config = false;
};

/// Without `options.force`, refuses an export that would lose a file or change another variant.
/// With it, still refuses to leave another variant beside a config that does not fit it.
Clearance clear_for_export(const std::filesystem::path& folder, const nlohmann::json& config,
                           const SideFiles& side_files, const ExportOptions& options);

}  // namespace weft::hub
