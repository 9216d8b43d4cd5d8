#include "platform/direct_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <string>
#include <system_error>

#include "platform/pages.h"

namespace lowtide::platform {
namespace {

namespace fs = std::filesystem;

// For memory that direct I/O cannot use as it is.
struct alignas(DirectFile::block_bytes) Bounce {
  std::array<char, 16 * DirectFile::block_bytes> bytes{};
};

[[noreturn]] void refuse(const fs::path& folder, const std::string& problem) {
  throw std::invalid_argument("offload_dir \"" + folder.string() + "\" " + problem +
                              ". Name a writable folder on a local disk.");
}

void check_folder(const fs::path& folder) {
  std::error_code error;
  const fs::file_status status = fs::status(folder, error);
  if (status.type() == fs::file_type::not_found) refuse(folder, "does not exist");
  if (error) refuse(folder, "cannot be opened (" + error.message() + ")");
  if (!fs::is_directory(status)) refuse(folder, "is not a folder");
  // Root could write there all the same, against the wish of whoever set the bits.
  const auto writable = fs::perms::owner_write | fs::perms::group_write | fs::perms::others_write;
  if ((status.permissions() & writable) == fs::perms::none) refuse(folder, "is read-only");
  struct statfs system {};
  if (statfs(folder.c_str(), &system) == 0 && (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC)) {
    refuse(folder, "is on tmpfs, which is RAM, so offloading to it would save nothing");
  }
}

int open_unnamed(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC | O_EXCL, 0600);
  if (descriptor >= 0 || errno != EOPNOTSUPP) return descriptor;
  std::string name = folder / "lowtide-XXXXXX";
  const int named = mkostemp(name.data(), O_CLOEXEC);
  if (named >= 0) unlink(name.c_str());
  return named;
}

template <typename Call, typename Byte>
void transfer(Call call, int descriptor, std::int64_t offset, Byte* data, std::size_t bytes) {
  while (bytes > 0) {
    const ssize_t done = call(descriptor, data, bytes, offset);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) throw std::system_error(done < 0 ? errno : ENODATA, std::generic_category());
    data += done;
    offset += done;
    bytes -= done;
  }
}

std::size_t aligned_part(const char* data, std::size_t bytes) {
  if (reinterpret_cast<std::uintptr_t>(data) % DirectFile::block_bytes != 0) return 0;
  return bytes / DirectFile::block_bytes * DirectFile::block_bytes;
}

}  // namespace

DirectFile::DirectFile(const fs::path& folder) {
  check_folder(folder);
  descriptor_ = open_unnamed(folder);
  if (descriptor_ < 0) {
    const std::string cause = std::generic_category().message(errno);
    refuse(folder, "is read-only or takes no new files (" + cause + ")");
  }
  if (fcntl(descriptor_, F_SETFL, O_DIRECT) != 0) {
    close(descriptor_);
    refuse(folder, "has no direct I/O, so what is written there would stay in RAM as page cache");
  }
}

DirectFile::~DirectFile() { close(descriptor_); }

void DirectFile::write(std::int64_t offset, const char* data, std::size_t bytes) const {
  std::size_t done = aligned_part(data, bytes);
  transfer(pwrite, descriptor_, offset, data, done);
  while (done < bytes) {
    Bounce bounce;
    const std::size_t size = std::min(bytes - done, bounce.bytes.size());
    std::memcpy(bounce.bytes.data(), data + done, size);
    transfer(pwrite, descriptor_, offset + done, bounce.bytes.data(), round_up(size, block_bytes));
    done += size;
  }
}

void DirectFile::read(std::int64_t offset, char* data, std::size_t bytes) const {
  std::size_t done = aligned_part(data, bytes);
  transfer(pread, descriptor_, offset, data, done);
  while (done < bytes) {
    Bounce bounce;
    const std::size_t size = std::min(bytes - done, bounce.bytes.size());
    transfer(pread, descriptor_, offset + done, bounce.bytes.data(), round_up(size, block_bytes));
    std::memcpy(data + done, bounce.bytes.data(), size);
    done += size;
  }
}

}  // namespace lowtide::platform
