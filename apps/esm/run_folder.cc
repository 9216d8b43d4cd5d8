#include "esm/run_folder.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <list>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "esm/json_file.h"
#include "esm/staged_file.h"
#include "esm/text.h"
#include "esm/vocabulary.h"

namespace lowtide::esm {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kFormat = "lowtide-esm-training";
constexpr const char* kVersion = "1";
constexpr const char* kUpdatesKey = "lowtide_updates";
constexpr const char* kValidationFile = "validation.json";
constexpr const char* kResumeFolder = "resume";

fs::path optimizer_file(const fs::path& folder, std::int64_t updates) {
  return folder / kResumeFolder / ("optimizer-" + std::to_string(updates) + ".safetensors");
}

std::vector<TensorSpec> moment_specs(std::span<const TensorSpec> trainable) {
  std::vector<TensorSpec> specs;
  for (const TensorSpec& spec : trainable) {
    for (const char* moment : {kFirstMoment, kSecondMoment}) specs.push_back({spec.name + moment, spec.shape});
  }
  return specs;
}

// The rotary frequencies are repeated in every layer, as on the Hub: old and new transformers both read that.
std::vector<TensorSpec> stored_specs(const Config& config) {
  std::vector<TensorSpec> specs = tensor_specs(config);
  if (std::erase_if(specs, [](const TensorSpec& spec) { return spec.name == kRotaryFrequencies; }) == 0) return specs;
  for (std::int64_t layer = 0; layer < config.layers; ++layer) {
    specs.push_back({layer_prefix(layer) + "attention.self.rotary_embeddings.inv_freq", {config.head_width() / 2}});
  }
  return specs;
}

std::vector<std::vector<TensorSpec>> split_into_shards(const std::vector<TensorSpec>& specs, std::int64_t shard_bytes) {
  std::vector<std::vector<TensorSpec>> shards;
  std::int64_t room = -1;
  for (const TensorSpec& spec : specs) {
    if (spec.bytes() > room) {
      shards.emplace_back();
      room = shard_bytes;
    }
    shards.back().push_back(spec);
    room -= spec.bytes();
  }
  return shards;
}

std::string five_digits(std::size_t number) { return std::to_string(100000 + number).substr(1); }

// The files of one save, in the order in which they are published.
class Staging {
 public:
  Staging(const fs::path& folder, const Engine& engine) : folder_(folder), engine_(engine) {}

  void add_text(const char* name, std::string_view text) {
    files_.emplace_back(folder_ / name).write(text);
    files_.back().flush();
  }

  void add_tensors(const fs::path& path, std::span<const TensorSpec> specs, const Metadata& metadata) {
    StagedFile& file = files_.emplace_back(path);
    file.write(safetensors_header(specs, metadata));
    for (const TensorSpec& spec : specs) {
      engine_.get(spec.name.ends_with(".inv_freq") ? kRotaryFrequencies : spec.name,
                  [&](std::span<const float> values) { file.write(bytes_of(values)); });
    }
    file.flush();
  }

  void add_tokenizer() {
    std::string vocabulary;
    for (const std::string_view token : kVocabulary) vocabulary.append(token).push_back('\n');
    add_text(kVocabularyFile, vocabulary);
    json tokens;
    for (const std::string name : {"cls", "eos", "mask", "pad", "unk"}) tokens[name + "_token"] = "<" + name + ">";
    add_text("special_tokens_map.json", tokens.dump(2) + "\n");
    add_text("tokenizer_config.json", json{{"tokenizer_class", "EsmTokenizer"}}.dump(2) + "\n");
  }

  void add_weights(const Config& config, std::int64_t updates, std::int64_t shard_bytes) {
    const Metadata metadata = {{"format", "pt"}, {kUpdatesKey, std::to_string(updates)}};
    const auto shards = split_into_shards(stored_specs(config), shard_bytes);
    if (shards.size() == 1) return add_tensors(folder_ / kWeightsFile, shards.front(), metadata);
    json index;
    std::int64_t total_bytes = 0;
    for (std::size_t shard = 0; shard < shards.size(); ++shard) {
      // The update is part of the name, so that no shard of the previous save is replaced before its index is.
      const std::string name = "model-" + five_digits(shard + 1) + "-of-" + five_digits(shards.size()) + "-" +
                               std::to_string(updates) + ".safetensors";
      add_tensors(folder_ / name, shards[shard], metadata);
      for (const TensorSpec& spec : shards[shard]) {
        index["weight_map"][spec.name] = name;
        total_bytes += spec.bytes();
      }
    }
    index["metadata"]["total_size"] = total_bytes;
    add_text(kIndexFile, index.dump(2) + "\n");
  }

  void publish() {
    std::set<fs::path> current;
    for (StagedFile& file : files_) {
      file.publish();
      current.insert(file.path());
    }
    remove_stale(folder_, {kWeightsFile, kIndexFile, "model-[0-9]*-of-[0-9]*.safetensors"}, current);
    remove_stale(folder_ / kResumeFolder, {"optimizer-*.safetensors"}, current);
  }

 private:
  static void remove_stale(const fs::path& folder, std::initializer_list<std::string> patterns,
                           const std::set<fs::path>& current) {
    const std::vector<fs::path> files(fs::directory_iterator(folder), fs::directory_iterator{});
    for (const std::string& pattern : patterns) {
      for (const fs::path& file : files) {
        const fs::path name = file.extension() == ".partial" ? file.stem() : file.filename();
        if (!current.contains(file) && fnmatch(pattern.c_str(), name.c_str(), 0) == 0) fs::remove(file);
      }
    }
  }

  const fs::path& folder_;
  const Engine& engine_;
  std::list<StagedFile> files_;
};

std::optional<std::int64_t> read_count(const Metadata& metadata, const char* key) {
  const auto entry = metadata.find(key);
  const std::optional<double> count = entry == metadata.end() ? std::nullopt : parse_number(entry->second);
  if (!count || *count < 0 || *count > 1e15) return std::nullopt;
  return static_cast<std::int64_t>(*count);
}

RunState read_state(const fs::path& file, Metadata metadata, std::int64_t updates) {
  if (metadata["format"] != kFormat) refuse(file, "is not the training state of lowtide-esm.");
  if (metadata["version"] != kVersion) {
    refuse(file, "has format version " + quote(metadata["version"]) + ", and this lowtide-esm reads version " +
                     kVersion + ". Upgrade lowtide.");
  }
  if (read_count(metadata, "updates") != updates) refuse(file, "is not of the same update as the weights.");
  RunState state{updates, static_cast<int>(read_count(metadata, "threads").value_or(0))};
  const json settings = parse_json_object(metadata["settings"], file);
  for (const auto& [name, value] : settings.items()) {
    if (!value.is_string()) refuse(file, "its setting " + quote(name) + " is damaged.");
    state.settings[name] = value.get<std::string>();
  }
  return state;
}

}  // namespace

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  created_ = fs::create_directories(path_, error);
  if (!error && access(path_.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (error) refuse(path_, "cannot be the --out folder: " + error.message() + ".");
  lock_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  // A file system without locks reports another error, and is used unlocked.
  if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(lock_);
    refuse(path_, "another run is writing to this folder. Wait for it, or choose another --out.");
  }
}

RunFolder::~RunFolder() {
  if (created_) rmdir(path_.c_str());  // Fails unless it is empty.
  close(lock_);
}

bool RunFolder::holds_model() const {
  if (fs::exists(path_ / kWeightsFile) || fs::exists(path_ / kIndexFile)) return true;
  // A first save that was cut short leaves a config.json that is not worth protecting.
  return fs::exists(path_ / kConfigFile) && !fs::exists(path_ / kResumeFolder);
}

SavedRun RunFolder::resume() {
  if (!holds_model()) refuse(path_, "holds no run to resume. Check --out, or leave out --resume to start one.");
  SavedRun run{open_model(path_)};
  const std::optional<std::int64_t> updates = read_count(run.model.metadata, kUpdatesKey);
  if (!updates) refuse(path_, "holds a model but no run to resume. To train it further, pass it as --model.");
  run.optimizer_file = optimizer_file(path_, *updates);
  SafetensorsFile file = open_safetensors(run.optimizer_file);
  run.state = read_state(run.optimizer_file, file.metadata, *updates);
  run.moments = std::move(file.tensors);
  continuing_ = true;
  return run;
}

void RunFolder::save(const Config& config, std::span<const TensorSpec> trainable, const Engine& engine,
                     const RunState& state, std::string_view validation, std::int64_t shard_bytes) {
  fs::create_directories(path_ / kResumeFolder);
  Staging staging(path_, engine);
  staging.add_text(kConfigFile, config.to_json());
  staging.add_tokenizer();
  if (!validation.empty()) staging.add_text(kValidationFile, validation);
  staging.add_tensors(optimizer_file(path_, state.updates), moment_specs(trainable),
                      {{"format", kFormat},
                       {"version", kVersion},
                       {"updates", std::to_string(state.updates)},
                       {"threads", std::to_string(state.threads)},
                       {"settings", json(state.settings).dump()}});
  staging.add_weights(config, state.updates, shard_bytes);
  // The weights of another run must never be found beside this run's configuration and moments.
  if (!std::exchange(continuing_, true)) {
    const bool replacing = holds_model();
    for (const char* name : {kIndexFile, kWeightsFile}) fs::remove(path_ / name);
    if (replacing) fs::remove(path_ / kValidationFile);
  }
  staging.publish();
}

void load_moments(const SavedRun* saved, std::span<const TensorSpec> trainable, Engine& engine) {
  for (const TensorSpec& spec : moment_specs(trainable)) {
    if (saved == nullptr) {
      engine.put(spec, [](std::span<float> values) { std::ranges::fill(values, 0.0F); });
      continue;
    }
    const auto stored = saved->moments.find(spec.name);
    if (stored == saved->moments.end()) refuse(saved->optimizer_file, "lacks tensor " + quote(spec.name) + ".");
    stored->second.expect(spec.shape, kConfigFile);
    engine.put(spec, [&](std::span<float> values) { stored->second.read(values); });
  }
}

}  // namespace lowtide::esm
