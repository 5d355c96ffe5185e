#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "io/file.h"
#include "io/output_path.h"

namespace weft::hub {

/// A hidden folder inside `folder`, in which files wait until all are complete. The destructor
/// removes it, and also the folders that were created for it if nothing was published.
class Staging {
 public:
  /// Refuses a folder that cannot be written, or that another process is exporting to.
  explicit Staging(std::filesystem::path folder);
  ~Staging();

  const std::filesystem::path& hidden_folder() const { return hidden_; }
  /// Returns the temporary path for the file that will be published as `name`.
  std::filesystem::path add(const std::string& name);
  void write(const std::string& name, std::string_view bytes);

  /// Syncs the files, removes `replaced` from the folder in order, then moves the files there in
  /// the order in which they were added.
  void publish(const std::vector<std::string>& replaced);

 private:
  std::filesystem::path folder_;
  std::filesystem::path hidden_;
  std::vector<std::string> names_;
  std::optional<File> locked_folder_;
  NewFolders new_folders_;  ///< Declared last, so that they are removed under the lock.
};

}  // namespace weft::hub
