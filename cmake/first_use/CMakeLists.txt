# The project that lowtide.torch builds on first use. It finds lowtide as any C++ user's project does.
cmake_minimum_required(VERSION 3.25)
project(lowtide_first_use LANGUAGES CXX)

set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
find_package(lowtide REQUIRED COMPONENTS runtime)
add_subdirectory("${LOWTIDE_SOURCES}/apps/esm/libtorch" esm EXCLUDE_FROM_ALL)
