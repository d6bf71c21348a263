# SPDX-License-Identifier: Apache-2.0
# A toolchain file for glibc 2.28. TRL_TOOLCHAIN names a folder that scripts/wheel-toolchain filled.
set(tools $ENV{TRL_TOOLCHAIN}/tools/bin)
set(TRL_BUNDLE $ENV{TRL_TOOLCHAIN}/libraries) # python/bundle.cmake takes from here

set(CMAKE_C_COMPILER ${tools}/${CMAKE_HOST_SYSTEM_PROCESSOR}-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${tools}/${CMAKE_HOST_SYSTEM_PROCESSOR}-conda-linux-gnu-g++)
set(CMAKE_C_STANDARD_INCLUDE_DIRECTORIES ${TRL_BUNDLE}/include)

# conda-forge's own specs would write the toolchain's folder into every RPATH. The NIXL plugin can
# have a private libstdc++: it trades containers with NIXL, whose layouts have not changed since
# GCC 5, and no exceptions.
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-specs=builtin.specs -static-libgcc -static-libstdc++")
endforeach()

set(TRL_WERROR ON) # a warning may be all that shows a call which this glibc lacks
set(CMAKE_PREFIX_PATH ${TRL_BUNDLE})
set(PKG_CONFIG_EXECUTABLE ${tools}/pkg-config CACHE FILEPATH "")
set(OPENSSL_ROOT_DIR ${TRL_BUNDLE})
set(OPENSSL_USE_STATIC_LIBS ON)
