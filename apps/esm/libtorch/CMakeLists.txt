# Part of lowtide's build, or a project of its own beside an installed lowtide.
cmake_minimum_required(VERSION 3.25)
if(NOT TARGET lowtide_esm)
  project(lowtide_esm LANGUAGES CXX)
  set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
  find_package(lowtide REQUIRED COMPONENTS runtime)
  add_library(lowtide_esm STATIC IMPORTED)
  set_target_properties(lowtide_esm PROPERTIES IMPORTED_LOCATION "${LOWTIDE_ROOT}/lib/liblowtide_esm.a")
  # zlib's run-time library is on every system, whereas libz.so comes only with its headers.
  target_link_libraries(lowtide_esm INTERFACE lowtide::core -l:libz.so.1)
endif()

add_library(lowtide_esm_engine OBJECT model.cc torch_engine.cc)
target_include_directories(lowtide_esm_engine PRIVATE ../..)
target_link_libraries(lowtide_esm_engine PUBLIC lowtide::runtime lowtide_esm ${CMAKE_DL_LIBS})
# The time goes into LibTorch's kernels, so optimising this code further would only make the first use slower.
target_compile_options(lowtide_esm_engine PRIVATE -O1)
target_compile_definitions(lowtide_esm_engine PRIVATE TORCH_ASSERT_ONLY_METHOD_OPERATORS)
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set_target_properties(lowtide_esm_engine PROPERTIES UNITY_BUILD ON)
endif()

add_executable(lowtide-esm)
target_link_libraries(lowtide-esm PRIVATE lowtide_esm_engine)
