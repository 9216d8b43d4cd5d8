#pragma once

// The folder that lowtide.jax.export writes. The front end writes the program and the weights, and the core the rest.

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "xla/compile_options.h"

namespace lowtide::xla {

struct ArraySpec {
  std::string name;  // Such as "params['dense']['w']".
  std::string dtype;
  std::vector<std::string> shape;  // Numbers, or expressions of symbolic sizes.
};

struct Bundle {
  std::string manifest;  // The whole manifest as JSON, with the fields that only the front end reads.
  std::string function;
  std::map<std::string, std::string> written_by;  // Versions, by package.
  std::vector<std::string> platforms;
  std::map<std::string, Flags> flags;  // By platform.
  std::int64_t devices = 1;
  std::vector<ArraySpec> params;
  std::vector<ArraySpec> inputs;
  std::vector<ArraySpec> outputs;
  std::int64_t weights_bytes = 0;                      // On disk.
  std::int64_t budget_bytes = 0;                       // Zero unless the function is a budgeted step.
  std::map<std::string, std::int64_t> verified_peaks;  // By the platforms on which the budget was seen to hold.
};

// Throws std::invalid_argument unless `path` is absent, an empty folder or an earlier bundle.
void check_destination(const std::filesystem::path& path);

// Completes the bundle in `draft` with the compile options and the manifest, which is the JSON object `description`
// plus a version and checksums, and moves it to `path` in one step. Files that others have put beside an earlier
// bundle's are kept. `draft` must lie in a folder of its own on the same file system, which the caller then removes.
void publish_bundle(const std::filesystem::path& draft, const std::filesystem::path& path,
                    const std::string& description, const BuildOptions& build,
                    const std::map<std::string, Flags>& flags);

// Checks every file against the manifest, and follows no link. Throws std::invalid_argument, naming the file, for a
// bundle that is incomplete, altered or of a newer version.
[[nodiscard]] Bundle read_bundle(const std::filesystem::path& folder);

// Platforms, signature and flags, for people to read.
[[nodiscard]] std::string to_text(const Bundle& bundle);

}  // namespace lowtide::xla
