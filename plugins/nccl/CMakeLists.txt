# SPDX-License-Identifier: Apache-2.0
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(nccl-net-tensorrail MODULE ${sources})
target_link_libraries(nccl-net-tensorrail PRIVATE tensorrail Threads::Threads ${CMAKE_DL_LIBS})
# NCCL prints the file's name with each warning.
target_compile_options(nccl-net-tensorrail PRIVATE -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
target_link_options(nccl-net-tensorrail PRIVATE LINKER:-z,relro,-z,now,--as-needed)
set_target_properties(nccl-net-tensorrail PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                      INSTALL_RPATH $ORIGIN)
install(TARGETS nccl-net-tensorrail DESTINATION ${CMAKE_INSTALL_LIBDIR})
