function(add_esm_test name library)
  add_executable(${name}_test ${ARGN})
  target_compile_definitions(${name}_test PRIVATE LOWTIDE_TESTS_DIR="${PROJECT_SOURCE_DIR}/tests")
  target_compile_options(${name}_test PRIVATE -O0)
  target_link_libraries(${name}_test PRIVATE GTest::gmock GTest::gtest_main ${library})
  add_test(NAME ${name} COMMAND ${name}_test)
endfunction()

add_esm_test(esm lowtide_esm batches_test.cc fasta_test.cc labels_test.cc metrics_test.cc model_folder_test.cc
             safetensors_test.cc)
set_target_properties(esm_test PROPERTIES UNITY_BUILD ON)
if(LOWTIDE_RUNTIME)
  add_esm_test(esm_engine lowtide_esm_engine engine_test.cc)
endif()

# Configure with clang and -DLOWTIDE_SANITIZE=fuzzer-no-link,address,undefined.
if(LOWTIDE_SANITIZE MATCHES fuzzer)
  foreach(reader fasta safetensors)
    add_executable(esm_fuzz_${reader} fuzz/${reader}.cc)
    target_link_options(esm_fuzz_${reader} PRIVATE -fsanitize=fuzzer)
    target_link_libraries(esm_fuzz_${reader} PRIVATE lowtide_esm)
  endforeach()
endif()
