#include "platform/publish.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

namespace lowtide::platform {
namespace {

namespace fs = std::filesystem;

void flush(const fs::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const int error = file < 0 || fsync(file) != 0 ? errno : 0;
  if (file >= 0) close(file);
  // Some file systems cannot flush a folder, and say so with EINVAL.
  if (error != 0 && error != EINVAL) throw fs::filesystem_error("cannot flush", path, {error, std::generic_category()});
}

// For file systems that cannot swap two names, such as NFS. For a moment there is no folder at `path`.
void replace_in_two_steps(const fs::path& draft, const fs::path& path) {
  const fs::path old = draft.string() + ".old";
  fs::rename(path, old);
  try {
    fs::rename(draft, path);
  } catch (const fs::filesystem_error&) {
    fs::rename(old, path);
    throw;
  }
}

}  // namespace

void publish_folder(const fs::path& draft, const fs::path& path) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(draft)) {
    if (!entry.is_symlink()) flush(entry.path());
  }
  flush(draft);
  if (!fs::exists(path)) {
    fs::rename(draft, path);
  } else if (renameat2(AT_FDCWD, draft.c_str(), AT_FDCWD, path.c_str(), RENAME_EXCHANGE) != 0) {
    replace_in_two_steps(draft, path);
  }
}

}  // namespace lowtide::platform
