#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>

#include "esm/config.h"
#include "esm/engine.h"
#include "esm/model_folder.h"

namespace lowtide::esm {

// Whatever decides a run's result, by the name of its option.
using Settings = std::map<std::string, std::string>;

// All that a run needs to go on, besides the weights and AdamW's moments.
struct RunState {
  std::int64_t updates = 0;
  int threads = 0;
  Settings settings;
};

struct SavedRun {
  ModelFolder model;
  RunState state;
  std::filesystem::path optimizer_file;
  std::map<std::string, StoredTensor> moments;
};

// The --out folder: a Hugging Face model, with resume/optimizer-N.safetensors beside it.
//
// The weights name their N, and a save renames them (or the index of their shards) last. So wherever a save is cut
// short, the folder holds the earlier state or the new one. Other files in the folder are left alone.
class RunFolder {
 public:
  // Creates the folder and locks it against other runs.
  explicit RunFolder(std::filesystem::path path);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();  // Removes the folder again if this run made it and saved nothing.

  [[nodiscard]] bool holds_model() const;

  // Later saves continue this run; without this call the first one replaces whatever model is there.
  [[nodiscard]] SavedRun resume();

  // `validation` becomes validation.json, unless it is empty.
  void save(const Config& config, std::span<const TensorSpec> trainable, const Engine& engine, const RunState& state,
            std::string_view validation, std::int64_t shard_bytes);

 private:
  std::filesystem::path path_;
  bool created_ = false;
  bool continuing_ = false;
  int lock_ = -1;
};

// Gives the engine AdamW's moments: those of `saved`, or zeros without one.
void load_moments(const SavedRun* saved, std::span<const TensorSpec> trainable, Engine& engine);

}  // namespace lowtide::esm
