# Each library comes from the system where it is installed, and is downloaded otherwise.
include(FetchContent)
find_package(Threads REQUIRED)

FetchContent_Declare(
  nlohmann_json
  URL https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
  SYSTEM FIND_PACKAGE_ARGS 3.11)
FetchContent_Declare(
  CLI11
  URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
  SYSTEM FIND_PACKAGE_ARGS 2.1)
FetchContent_MakeAvailable(nlohmann_json CLI11)

# protozero has headers only and ships no CMake package.
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_writer.hpp)
if(NOT PROTOZERO_INCLUDE_DIR)
  FetchContent_Declare(
    protozero
    URL https://github.com/mapbox/protozero/archive/refs/tags/v1.7.1.tar.gz
    SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(protozero)
  set(PROTOZERO_INCLUDE_DIR "${protozero_SOURCE_DIR}/include")
endif()
add_library(protozero INTERFACE IMPORTED GLOBAL)
target_include_directories(protozero INTERFACE "${PROTOZERO_INCLUDE_DIR}")

find_package(ZLIB QUIET)
if(NOT ZLIB_FOUND)
  FetchContent_Declare(zlib URL https://github.com/madler/zlib/archive/refs/tags/v1.3.1.tar.gz)
  set(ZLIB_BUILD_EXAMPLES OFF CACHE BOOL "")
  set(SKIP_INSTALL_ALL ON)
  FetchContent_MakeAvailable(zlib)
  add_library(ZLIB::ZLIB ALIAS zlibstatic)
endif()
