# SPDX-License-Identifier: Apache-2.0
# pip installs no system packages, so its build names all the missing ones at once.
set(missing)
foreach(need openssl/evp.h:libssl-dev infiniband/verbs.h:libibverbs-dev
        rdma/rdma_cma.h:librdmacm-dev rdma/fabric.h:libfabric-dev hwloc.h:libhwloc-dev
        jansson.h:libjansson-dev xxhash.h:libxxhash-dev)
  string(REPLACE ":" ";" need ${need})
  list(GET need 0 header)
  list(GET need 1 package)
  find_path(${package}_INCLUDE_DIR ${header})
  if(NOT ${package}_INCLUDE_DIR)
    list(APPEND missing ${package})
  endif()
endforeach()

find_package(PkgConfig QUIET)
if(NOT PKG_CONFIG_FOUND)
  list(APPEND missing pkg-config)
endif()
find_package(Python QUIET COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  list(APPEND missing python3-dev)
endif()

if(missing)
  list(JOIN missing " " missing)
  message(FATAL_ERROR "The build needs packages that are not installed. On Debian or Ubuntu, run\n"
                      "  sudo apt-get install ${missing}\n")
endif()
