// Reads the file that `weft calibrate` writes, which its owner may have edited.
#pragma once

#include <filesystem>
#include <map>

#include "plan/machine.h"

namespace weft {

bool is_machine_file(const std::filesystem::path& file);

class MachineFile {
 public:
  /// Refuses any other file, and a figure that no machine could have.
  explicit MachineFile(const std::filesystem::path& file);

  /// The name of the data sheet that supplies what the file lacks.
  const std::string& gpu() const { return gpu_; }
  std::optional<int> ranks_per_node() const;
  /// Replaces the figures of a machine that was made from that data sheet.
  void apply_to(Machine& machine) const;

 private:
  std::optional<double> figure(const std::string& key) const;

  std::string name_;
  std::string gpu_;
  std::map<std::string, double> figures_;
};

}  // namespace weft
