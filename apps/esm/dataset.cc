#include "esm/dataset.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <map>

#include "esm/json_file.h"
#include "esm/random.h"
#include "esm/text.h"

namespace lowtide::esm {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMostClasses = 1 << 20;  // Their indices are exact as floats.

class Loader {
 public:
  Loader(const DataOptions& options, Task task, Dataset& dataset)
      : options_(options), task_(task), labels_(options.labels), dataset_(dataset) {}

  void read(const fs::path& path, bool held_out) {
    Tally tally;
    const std::size_t before = dataset_.records.size();
    read_fasta(path, tally, [&](const FastaRecord& record) { add(path, record, held_out, tally); });
    // The ids of validation records are never shown.
    if (!held_out) dataset_.records.number_repeated_ids(tally);
    tally.print(path);
    if (dataset_.records.size() == before) refuse(path, "every record was skipped, so nothing is left to work on.");
    notice(path.string() + ": " + counted(dataset_.records.size() - before, "record") + " read.");
  }

 private:
  void add(const fs::path& path, const FastaRecord& record, bool held_out, Tally& tally) {
    if (!options_.split_key.empty()) {
      const std::string split = lower_case(first_word(header_value(record.header, options_.split_key).text));
      if (split == "test") return tally.add("test record", "left out", record.line);
      held_out = split == "val" || split == "valid" || split == "validation";
      if (!held_out && split != "train") {
        refuse(path, record, "needs train, val or test after " + quote(options_.split_key + "=") + " in its header.");
      }
    }
    float target = 0;
    if (task_ != Task::mlm) {
      const std::optional<Label> label = labels_.find(path, record, tally);
      if (!label) return;
      target = task_ == Task::regression ? read_value(path, record, *label) : read_class(path, record, *label);
    }
    const std::string_view residues = limit_length(path, record, tally);
    if (residues.empty()) return;
    add_windows(residues.size(), held_out ? dataset_.validation : dataset_.examples);
    dataset_.records.add(record.id, residues, record.line, target);
  }

  [[nodiscard]] float read_value(const fs::path& path, const FastaRecord& record, const Label& label) const {
    const std::optional<double> value = parse_number(label.text);
    if (!value || std::abs(*value) > std::numeric_limits<float>::max()) {
      labels_.refuse_label(path, record, label,
                           "is not a finite number. Write it like 1.5 or -2e-3, with a decimal point and no unit, or "
                           "use --task classification.");
    }
    return static_cast<float>(*value);
  }

  float read_class(const fs::path& path, const FastaRecord& record, const Label& label) {
    const auto [entry, fresh] = class_numbers_.try_emplace(label.text, class_numbers_.size());
    if (fresh) {
      if (!is_utf8(label.text)) labels_.refuse_label(path, record, label, "is not UTF-8. Save the file as UTF-8.");
      if (class_numbers_.size() > kMostClasses) {
        labels_.refuse_label(path, record, label, "is past the limit of " + std::to_string(kMostClasses) + " classes.");
      }
      dataset_.classes.push_back(label.text);
    }
    return static_cast<float>(entry->second);
  }

  // Empty if the record is skipped.
  std::string_view limit_length(const fs::path& path, const FastaRecord& record, Tally& tally) const {
    const std::string_view residues = record.residues;
    if (std::ssize(residues) <= options_.max_length) return residues;
    const std::string longer = "longer than " + counted(options_.max_length, "residue");
    switch (options_.long_rule) {
      case LongRule::crop:
        tally.add("record", longer + " cropped to that length; see --long", record.line);
        return residues.substr(0, options_.max_length);
      case LongRule::window:
        tally.add("record", longer + " split into windows", record.line);
        return residues;
      case LongRule::skip:
        tally.add("record", longer + " skipped", record.line);
        return {};
      case LongRule::refuse:
        break;
    }
    refuse(path, record,
           "has " + counted(residues.size(), "residue") + ", and so is " + longer +
               ". Raise --max-length, or choose --long crop, window or skip.");
  }

  // Windows are of equal length, so that none is a stub without context.
  void add_windows(std::int64_t length, std::vector<Example>& examples) const {
    const std::int64_t windows = (length + options_.max_length - 1) / options_.max_length;
    for (std::int64_t window = 0; window < windows; ++window) {
      const auto start = static_cast<std::uint32_t>(length * window / windows);
      const auto end = static_cast<std::uint32_t>(length * (window + 1) / windows);
      examples.push_back({static_cast<std::uint32_t>(dataset_.records.size()), start, end - start});
    }
  }

  const DataOptions& options_;
  Task task_;
  LabelSource labels_;
  Dataset& dataset_;
  std::map<std::string, std::size_t> class_numbers_;
};

// Ranks records by a hash of their residues, so that copies of one sequence end up on the same side.
void hold_out(Dataset& dataset, double fraction, std::uint64_t seed) {
  const Records& records = dataset.records;
  std::vector<std::uint64_t> ranks(records.size());
  for (std::size_t record = 0; record < ranks.size(); ++record) {
    ranks[record] = Random(Stream::split, {seed}).absorb(records.residues(record, 0, records.length(record))).next();
  }
  std::vector<std::uint64_t> sorted = ranks;
  const auto last = sorted.begin() + std::max<std::int64_t>(std::llround(fraction * std::ssize(ranks)) - 1, 0);
  std::nth_element(sorted.begin(), last, sorted.end());
  const auto held_out = [&](const Example& example) { return ranks[example.record] <= *last; };
  std::ranges::copy_if(dataset.examples, std::back_inserter(dataset.validation), held_out);
  std::erase_if(dataset.examples, held_out);
}

std::vector<std::string> sorted_classes(std::vector<std::string> names) {
  std::ranges::sort(names);
  if (std::ranges::all_of(names, [](const std::string& name) { return parse_number(name).has_value(); })) {
    std::ranges::stable_sort(names, std::less{}, [](const std::string& name) { return *parse_number(name); });
  }
  return names;
}

}  // namespace

void Dataset::renumber_classes(const std::vector<std::string>& names) {
  std::map<std::string_view, float> numbers;
  for (std::size_t index = 0; index < names.size(); ++index) numbers.emplace(names[index], static_cast<float>(index));
  for (std::size_t record = 0; record < records.size(); ++record) {
    records.set_target(record, numbers.at(classes[static_cast<std::size_t>(records.target(record))]));
  }
  classes = names;
}

std::uint64_t Dataset::checksum() const {
  Random hash(Stream::checksum);
  for (const Example& example : examples) {
    hash.absorb(records.residues(example.record, example.start, example.length));
    hash.absorb(std::bit_cast<std::uint32_t>(records.target(example.record)));
  }
  for (const std::string& name : classes) hash.absorb(name);
  return hash.next();
}

Dataset load_dataset(const DataOptions& options, Task task, std::uint64_t seed) {
  Dataset dataset;
  Loader loader(options, task, dataset);
  loader.read(options.path, false);
  if (!options.validation_path.empty()) loader.read(options.validation_path, true);
  if (options.validation_fraction > 0) hold_out(dataset, options.validation_fraction, seed);
  if (dataset.examples.empty()) refuse(options.path, "every record is held out for validation. Hold out fewer.");
  if (task == Task::classification) dataset.renumber_classes(sorted_classes(dataset.classes));
  return dataset;
}

}  // namespace lowtide::esm
