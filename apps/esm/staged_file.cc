#include "esm/staged_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace lowtide::esm {

StagedFile::StagedFile(std::filesystem::path path)
    : path_(std::move(path)), staged_(path_.string() + ".partial"), file_(nullptr, std::fclose) {
  file_.reset(std::fopen(staged_.c_str(), "wbe"));
  check(file_ != nullptr);
}

StagedFile::~StagedFile() {
  if (file_) unlink(staged_.c_str());
}

void StagedFile::check(bool succeeded) const {
  if (succeeded) return;
  const int error = errno;
  throw std::system_error(error, std::generic_category(), path_.string() + " cannot be written");
}

void StagedFile::write(std::string_view bytes) {
  check(bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, file_.get()) == 1);
}

void StagedFile::flush() { check(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0); }

void StagedFile::publish() {
  flush();
  check(std::rename(staged_.c_str(), path_.c_str()) == 0);
  file_.reset();
  // Syncing the folder keeps renames in order across a power cut. Some network file systems cannot, which is no error.
  const int folder = open(std::filesystem::absolute(path_).parent_path().c_str(), O_RDONLY | O_CLOEXEC);
  if (folder < 0) return;
  fsync(folder);
  close(folder);
}

}  // namespace lowtide::esm
