/* SPDX-License-Identifier: Apache-2.0 */
/*
 * TRL_INIT(type, fields...) makes one of the library's structs. It sets struct_size, by which a
 * later library knows which fields the program was built with, and zeroes the fields not named:
 *
 *     struct trl_node_opts opts = TRL_INIT(trl_node_opts, .listen = "[::]:7000", .rails = "tcp");
 *
 * C may take its address. In C++, store it in a variable first, and name the fields in the order
 * of their declaration. tensorrail.h includes this file.
 */
#ifndef TENSORRAIL_INIT_H
#define TENSORRAIL_INIT_H

/* Leaving fields out is the purpose here, and a system header's macro draws no warning for it. */
#if __INCLUDE_LEVEL__
#pragma GCC system_header
#endif

#ifdef __cplusplus
/*
 * "##" lets a caller name no field, but keeps a TRL_INIT among the fields from expanding, hence two
 * steps. In a template, GCC warns at the nearest call or cast, so the macro has a cast of its own.
 */
#define TRL_INIT(...) TRL_INIT_EXPANDED(__VA_ARGS__)
#define TRL_INIT_EXPANDED(type, ...)                                                               \
    (__extension__ static_cast<struct type>(::type{.struct_size = sizeof(::type), ##__VA_ARGS__}))
#else
#define TRL_INIT(type, ...) ((struct type){.struct_size = sizeof(struct type), __VA_ARGS__})
#endif

#endif
