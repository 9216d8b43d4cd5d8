set(INSTALL_GTEST OFF)
FetchContent_Declare(
  GTest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  SYSTEM FIND_PACKAGE_ARGS)
FetchContent_Declare(
  rapidcheck
  URL https://github.com/emil-e/rapidcheck/archive/ff6af6fc683159deb51c543b065eba14dfcf329b.tar.gz
  SYSTEM FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest rapidcheck)

# One program per folder that holds *_test.cc files. A folder with other needs has its own CMakeLists.txt.
file(GLOB folders LIST_DIRECTORIES true RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS *)
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cc)
  if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt")
    add_subdirectory(${folder})
  elseif(sources)
    add_executable(${folder}_test ${sources})
    target_include_directories(${folder}_test PRIVATE .)
    target_compile_definitions(${folder}_test PRIVATE LOWTIDE_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
    target_link_libraries(${folder}_test PRIVATE lowtide::core GTest::gmock GTest::gtest_main rapidcheck)
    add_test(NAME ${folder} COMMAND ${folder}_test)
  endif()
endforeach()
