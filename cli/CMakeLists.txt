# SPDX-License-Identifier: Apache-2.0
find_package(PkgConfig REQUIRED)
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson>=2.12)

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS *.c)
add_executable(tensorrail_cli ${cli_sources})
set_target_properties(tensorrail_cli PROPERTIES OUTPUT_NAME tensorrail)
target_include_directories(tensorrail_cli PRIVATE .)
target_link_libraries(tensorrail_cli PRIVATE tensorrail PkgConfig::jansson Threads::Threads)
install(TARGETS tensorrail_cli)
