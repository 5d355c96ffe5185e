// What an export may do to a folder that already holds something.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "hub/export.h"

namespace weft::hub {

struct Clearance {
  /// Files that must go, first those that make the old model load.
  std::vector<std::string> replaced;
  /// The config.json there describes the new model too, and other variants rely on its dtype.
  bool keeps_config = false;
};

/// Without `options.force`, refuses whatever would lose a file or change another variant. With it,
/// still refuses to leave another variant beside a config that it does not fit.
Clearance clear_for_export(const std::filesystem::path& folder, const nlohmann::json& config,
                           const SideFiles& side_files, const ExportOptions& options);

}  // namespace weft::hub
