cmake_minimum_required(VERSION 3.25)
project(lowtide VERSION 0.1.0 LANGUAGES CXX)

option(LOWTIDE_TESTS "Build the C++ tests and benchmarks" OFF)
option(LOWTIDE_RUNTIME "Build the LibTorch runtime and lowtide-esm" OFF)
set(LOWTIDE_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
if(LOWTIDE_SANITIZE)
  add_compile_options(-fsanitize=${LOWTIDE_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${LOWTIDE_SANITIZE})
endif()

include(cmake/dependencies.cmake)

file(GLOB core_sources CONFIGURE_DEPENDS src/*/*.cc)
list(FILTER core_sources EXCLUDE REGEX "/src/runtime/[^/]*$")
add_library(lowtide_core STATIC ${core_sources})
add_library(lowtide::core ALIAS lowtide_core)
target_compile_features(lowtide_core PUBLIC cxx_std_20)
target_compile_definitions(lowtide_core PRIVATE LOWTIDE_VERSION="${PROJECT_VERSION}")
target_include_directories(
  lowtide_core
  PUBLIC include src)
target_link_libraries(
  lowtide_core
  PUBLIC Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json protozero ZLIB::ZLIB)

include(cmake/report_page.cmake)

if(SKBUILD)
  add_subdirectory(python/bindings)
endif()
include(cmake/install.cmake)

if(LOWTIDE_RUNTIME)
  set(LOWTIDE_SOURCES "${PROJECT_SOURCE_DIR}")
  include(cmake/runtime.cmake)
endif()

foreach(app lowtide esm)
  if(EXISTS "${PROJECT_SOURCE_DIR}/apps/${app}/CMakeLists.txt")
    add_subdirectory(apps/${app})
  endif()
endforeach()

if(LOWTIDE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
