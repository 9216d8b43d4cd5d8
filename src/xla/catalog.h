#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lowtide::xla {

enum class FlagType {
  boolean,
  int32,
  int64,
  real,
  text,
  choice,
  message,  // XLA takes these only from XLA_FLAGS.
};

[[nodiscard]] std::string_view to_string(FlagType type);

struct FlagInfo {
  FlagType type = FlagType::text;
  bool is_list = false;                         // Its value is a string of items between commas.
  std::map<std::string, std::int64_t> choices;  // The values of a choice by name; empty when they are not known.
};

// A flag that bears on memory, which lowtide knows without a jaxlib.
struct MemoryFlag {
  std::string_view name;
  FlagType type;
  std::string_view default_value;
  std::string_view meaning;
  bool is_list = false;
};

[[nodiscard]] std::span<const MemoryFlag> memory_flags();

// The names and types against which flags are checked.
class FlagCatalog {
 public:
  using Entries = std::map<std::string, FlagInfo, std::less<>>;

  // Knows the memory flags alone, and so cannot tell whether another name exists.
  FlagCatalog();
  // Knows every flag of one build of XLA.
  explicit FlagCatalog(Entries entries);

  [[nodiscard]] const FlagInfo* find(std::string_view name) const;
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] bool is_complete() const { return is_complete_; }

 private:
  Entries entries_;
  bool is_complete_;
};

// Reads the flags of the jaxlib package in `folder` from the descriptor of xla.DebugOptions that is compiled into
// its libraries, without loading them. Returns the incomplete catalog if they hold none.
[[nodiscard]] FlagCatalog read_jaxlib_catalog(const std::filesystem::path& folder);

}  // namespace lowtide::xla
