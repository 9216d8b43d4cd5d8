file(GLOB cli_sources CONFIGURE_DEPENDS *.cc)
add_executable(lowtide_cli ${cli_sources})
set_target_properties(lowtide_cli PROPERTIES OUTPUT_NAME lowtide)
target_compile_definitions(lowtide_cli PRIVATE LOWTIDE_VERSION="${PROJECT_VERSION}")
target_link_libraries(lowtide_cli PRIVATE lowtide::core CLI11::CLI11 nlohmann_json::nlohmann_json)
# CLI11 takes most of the build time, and nothing here is hot.
target_compile_options(lowtide_cli PRIVATE -O0)
install(TARGETS lowtide_cli RUNTIME DESTINATION ${LOWTIDE_BINDIR})
