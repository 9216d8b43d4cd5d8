# find_package(lowtide) defines lowtide::core and, where LibTorch is found, lowtide::runtime.
include(CMakeFindDependencyMacro)
find_dependency(Threads)

get_filename_component(LOWTIDE_ROOT "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(LOWTIDE_SOURCES "${LOWTIDE_ROOT}/share/lowtide")

if(NOT TARGET lowtide::core)
  add_library(lowtide::core STATIC IMPORTED GLOBAL)
  set_target_properties(
    lowtide::core
    PROPERTIES IMPORTED_LOCATION "${LOWTIDE_ROOT}/lib/liblowtide_core.a"
               INTERFACE_INCLUDE_DIRECTORIES "${LOWTIDE_ROOT}/include"
               INTERFACE_COMPILE_FEATURES cxx_std_20
               INTERFACE_LINK_LIBRARIES Threads::Threads)
  include("${CMAKE_CURRENT_LIST_DIR}/runtime.cmake")
endif()
