find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cc)
nanobind_add_module(_core NB_STATIC NB_DOMAIN lowtide NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_core PRIVATE lowtide::core)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _core LIBRARY DESTINATION lowtide)
