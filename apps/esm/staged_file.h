#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string_view>

namespace lowtide::esm {

// A file that appears whole or not at all. Until it is published it lies beside its place, as NAME.partial, and
// destroying it deletes that.
class StagedFile {
 public:
  explicit StagedFile(std::filesystem::path path);
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  ~StagedFile();

  void write(std::string_view bytes);

  // Puts the bytes on the disk. After that, publishing needs no space.
  void flush();
  void publish();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_;
  std::filesystem::path staged_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
};

}  // namespace lowtide::esm
