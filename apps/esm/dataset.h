#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "esm/labels.h"
#include "esm/records.h"

namespace lowtide::esm {

enum class Task : std::uint8_t { mlm, classification, regression };

// What becomes of a sequence of more than `max_length` residues.
enum class LongRule : std::uint8_t { crop, window, skip, refuse };

struct DataOptions {
  std::filesystem::path path;
  std::int64_t max_length = 1022;
  LongRule long_rule = LongRule::crop;
  LabelOptions labels;

  // At most one source of validation records.
  std::filesystem::path validation_path;
  double validation_fraction = 0;
  std::string split_key;
};

// One input of the model: a record, or a window of it.
struct Example {
  std::uint32_t record = 0;
  std::uint32_t start = 0;
  std::uint32_t length = 0;
};

struct Dataset {
  Records records;
  std::vector<Example> examples;  // To train on or to predict, in the file's order.
  std::vector<Example> validation;
  std::vector<std::string> classes;  // Sorted; by value if all are numbers.

  // `names` must hold every class.
  void renumber_classes(const std::vector<std::string>& names);

  // Covers what training reads, and so not the ids.
  [[nodiscard]] std::uint64_t checksum() const;
};

// Reads labels unless the task is mlm, and prints what was counted. The result has at least one example.
[[nodiscard]] Dataset load_dataset(const DataOptions& options, Task task, std::uint64_t seed);

}  // namespace lowtide::esm
