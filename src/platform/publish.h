#pragma once

#include <filesystem>

namespace lowtide::platform {

// Flushes the folder `draft` to disk and gives it the name `path`, so that a reader, or a machine that has crashed,
// finds either the old folder or the new one. The old one is left in the parent of `draft`, for the caller to remove.
// Throws std::filesystem::filesystem_error, and then `path` is as it was.
void publish_folder(const std::filesystem::path& draft, const std::filesystem::path& path);

}  // namespace lowtide::platform
