#include "platform/process.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <system_error>

#include "platform/pages.h"

namespace lowtide::platform {
namespace {

namespace fs = std::filesystem;

// The number after `key` at the start of a line.
std::optional<std::int64_t> read_number(const fs::path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(key)) continue;
    char* end = nullptr;
    const std::int64_t number = std::strtoll(line.c_str() + key.size(), &end, 10);
    if (end != line.c_str() + key.size()) return number;
  }
  return std::nullopt;
}

struct GroupFiles {
  const char* marker;  // In /proc/self/cgroup, ahead of the group's path.
  const char* root;
  const char* limit;
  const char* anonymous;  // In memory.stat. File pages are left out, as the kernel reclaims them.
};

std::int64_t limit_by_groups(std::int64_t free_bytes, const GroupFiles& files) {
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const auto at = line.find(files.marker);
    if (at == std::string::npos) continue;
    for (fs::path group = line.substr(at + std::strlen(files.marker));; group = group.parent_path()) {
      const fs::path folder = files.root / group;
      if (const auto limit = read_number(folder / files.limit)) {
        free_bytes = std::min(free_bytes, *limit - read_number(folder / "memory.stat", files.anonymous).value_or(0));
      }
      if (!group.has_relative_path()) break;
    }
  }
  return free_bytes;
}

int statm = -1;

void open_statm() {
  if (statm >= 0) close(statm);
  statm = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
}

std::int64_t faults(int who) {
  rusage usage{};
  getrusage(who, &usage);
  return (usage.ru_minflt + usage.ru_majflt) * static_cast<std::int64_t>(page_bytes());
}

}  // namespace

std::int64_t resident_bytes() {
  // A descriptor that a child inherits goes on describing the parent.
  [[maybe_unused]] static const int opened = (open_statm(), pthread_atfork(nullptr, nullptr, open_statm));
  std::array<char, 128> text{};
  if (pread(statm, text.data(), text.size() - 1, 0) <= 0) {
    throw std::system_error(errno, std::generic_category(), "lowtide cannot read /proc/self/statm");
  }
  return std::strtoll(std::strchr(text.data(), ' '), nullptr, 10) * static_cast<std::int64_t>(page_bytes());
}

std::int64_t peak_resident_bytes() { return read_number("/proc/self/status", "VmHWM:").value_or(0) * 1024; }

std::int64_t faulted_bytes() { return faults(RUSAGE_SELF); }

std::int64_t thread_faulted_bytes() { return faults(RUSAGE_THREAD); }

std::int64_t free_memory_share() {
  std::int64_t free_bytes = read_number("/proc/meminfo", "MemAvailable:").value_or(0) * 1024;
  free_bytes = limit_by_groups(free_bytes, {"0::/", "/sys/fs/cgroup", "memory.max", "anon "});
  free_bytes =
      limit_by_groups(free_bytes, {":memory:/", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss "});
  const char* ranks = std::getenv("LOCAL_WORLD_SIZE");
  return std::max<std::int64_t>(free_bytes, 0) / std::max(1L, ranks ? std::strtol(ranks, nullptr, 10) : 1L);
}

double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

int processor_count() {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : CPU_SETSIZE;
}

void trim_heap() { malloc_trim(0); }

}  // namespace lowtide::platform
