# Embeds the report page's style and script in the core, so that a report needs no other file.
set(page_folder "${PROJECT_SOURCE_DIR}/src/report/page")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${page_folder}/style.css" "${page_folder}/charts.js")
file(READ "${page_folder}/style.css" page_style)
file(READ "${page_folder}/charts.js" page_script)
file(CONFIGURE OUTPUT report_page.cc @ONLY CONTENT [[
#include "report/views.h"

const std::string_view lowtide::page_style = R"page(@page_style@)page";
const std::string_view lowtide::page_script = R"page(@page_script@)page";
]])
target_sources(lowtide_core PRIVATE "${PROJECT_BINARY_DIR}/report_page.cc")
