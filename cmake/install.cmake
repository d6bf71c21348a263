# SPDX-License-Identifier: Apache-2.0
# The library, its header, and the files by which pkg-config and CMake find them. All are relative
# to where they lie, so an installed tree can be moved.
include(CMakePackageConfigHelpers)

install(TARGETS tensorrail EXPORT tensorrail INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/tensorrail TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tensorrail)
install(EXPORT tensorrail NAMESPACE tensorrail:: FILE tensorrail-config.cmake
        DESTINATION ${package_dir})
write_basic_package_version_file(tensorrail-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorrail-config-version.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tensorrail.pc.in tensorrail.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tensorrail.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
