#pragma once

#include <cstdint>
#include <filesystem>

namespace lowtide::platform {

// A file without a name, which bypasses the page cache and disappears with the process, however that ends.
class DirectFile {
 public:
  static constexpr std::size_t block_bytes = 4096;

  // Throws std::invalid_argument for a folder that is missing, read-only, in RAM or without direct I/O.
  explicit DirectFile(const std::filesystem::path& folder);
  DirectFile(const DirectFile&) = delete;
  DirectFile& operator=(const DirectFile&) = delete;
  ~DirectFile();

  // `offset` is a multiple of block_bytes; the memory may have any alignment and size. Both throw std::system_error.
  void write(std::int64_t offset, const char* data, std::size_t bytes) const;
  void read(std::int64_t offset, char* data, std::size_t bytes) const;

 private:
  int descriptor_ = -1;
};

}  // namespace lowtide::platform
