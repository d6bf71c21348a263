# SPDX-License-Identifier: Apache-2.0
# What a manylinux wheel carries, so that it needs only glibc.

# libcrypto is linked in, and the library's version script hides its symbols. A shared copy would
# trade symbols with whichever OpenSSL the process has.
target_sources(tensorrail PRIVATE private_crypto.c)
target_link_libraries(tensorrail PRIVATE OpenSSL::Crypto)

# The command links jansson, and the library loads it by this name. With RUNPATH in place of RPATH,
# the library would no longer find verbs or hwloc in a conda environment.
file(REAL_PATH ${TRL_BUNDLE}/lib/libjansson.so.4 jansson)
install(FILES ${jansson} DESTINATION tensorrail RENAME libjansson.so.4 COMPONENT python)
set_target_properties(tensorrail PROPERTIES INSTALL_RPATH $ORIGIN)
target_link_options(tensorrail PRIVATE LINKER:--disable-new-dtags)
# If NIXL loaded the library first, its $ORIGIN is the folder of NIXL's link to it.
target_link_options(tensorrail_core PRIVATE
                    LINKER:--push-state,--no-as-needed,${jansson},--pop-state)

install(DIRECTORY ${TRL_BUNDLE}/licenses DESTINATION ${SKBUILD_METADATA_DIR} COMPONENT python)
