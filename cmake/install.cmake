# Installs the built core, and the sources of what must be compiled against the user's own torch.
# In a wheel the same tree lies under lowtide/prefix.
include(CMakePackageConfigHelpers)

if(SKBUILD)
  set(LOWTIDE_PREFIX "lowtide/prefix/")
  set(LOWTIDE_BINDIR "${SKBUILD_SCRIPTS_DIR}")
else()
  set(LOWTIDE_PREFIX "")
  set(LOWTIDE_BINDIR bin)
endif()

write_basic_package_version_file(lowtide-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS lowtide_core ARCHIVE DESTINATION ${LOWTIDE_PREFIX}lib)
install(DIRECTORY include/lowtide DESTINATION ${LOWTIDE_PREFIX}include)
install(DIRECTORY src DESTINATION ${LOWTIDE_PREFIX}share/lowtide FILES_MATCHING PATTERN "*.h")
install(DIRECTORY src/runtime DESTINATION ${LOWTIDE_PREFIX}share/lowtide/src)
install(FILES cmake/lowtide-config.cmake cmake/runtime.cmake ${PROJECT_BINARY_DIR}/lowtide-config-version.cmake
        DESTINATION ${LOWTIDE_PREFIX}lib/cmake/lowtide)
install(DIRECTORY cmake/first_use DESTINATION ${LOWTIDE_PREFIX}share/lowtide)
