/* SPDX-License-Identifier: Apache-2.0 */
/* What the cases know of tests/rdma-vm. Rail N joins the client's rxeN to the server's rxe(N+2). */
#pragma once

#include "traffic.h"

/* Runs a command that changes the guest's network. Anywhere else, it skips the case. */
#define change_network(...) (need_guest(), expect(run_shell(__VA_ARGS__)))
void need_guest(void);

/* Both sides call it. In a node's list, the `count` RDMA rails come first and then TCP. */
void connect_by_rails(struct side *s, int count, bool tcp);
uint64_t carried(const struct side *s, int rail);

/* Keeps the library's warnings from now on, and forgets earlier ones. */
void keep_warnings(void);
bool warned(const char *text);
