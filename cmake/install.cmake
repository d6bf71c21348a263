# SPDX-License-Identifier: Apache-2.0
# The library, its headers, and the files by which pkg-config and CMake find them. All are relative
# to where they lie, so an installed tree can be moved.
include(CMakePackageConfigHelpers)

if(SKBUILD)
  # All of it goes into the package's folder, which the loader does not search.
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME python)
  set(lib_dir tensorrail)
  set(include_dir tensorrail/include)
  set(package_dir tensorrail/cmake)
  set(pc_to_include ../include)
  set(pc_rpath " -Wl,-rpath,\${libdir}")
  # A wheel holds no symbolic links, so a linker script leads -ltensorrail to the library. Tools
  # such as abi3audit would refuse one that was named .so.
  set(links NAMELINK_SKIP)
  file(CONFIGURE OUTPUT libtensorrail.a CONTENT "INPUT(libtensorrail.so.${PROJECT_VERSION_MAJOR})\n")
  install(FILES ${PROJECT_BINARY_DIR}/libtensorrail.a DESTINATION ${lib_dir})
else()
  set(lib_dir ${CMAKE_INSTALL_LIBDIR})
  set(include_dir ${CMAKE_INSTALL_INCLUDEDIR})
  set(package_dir ${lib_dir}/cmake/tensorrail)
  file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
       ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  install(FILES LICENSE TYPE DOC)
endif()

install(TARGETS tensorrail EXPORT tensorrail LIBRARY DESTINATION ${lib_dir} ${links}
        INCLUDES DESTINATION ${include_dir})
install(DIRECTORY include/tensorrail DESTINATION ${include_dir})

install(EXPORT tensorrail NAMESPACE tensorrail:: FILE tensorrail-config.cmake
        DESTINATION ${package_dir})
write_basic_package_version_file(tensorrail-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorrail-config-version.cmake DESTINATION ${package_dir})

configure_file(cmake/tensorrail.pc.in tensorrail.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tensorrail.pc DESTINATION ${lib_dir}/pkgconfig)

# What the other folders install outside a wheel is not part of one.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME Unspecified)
