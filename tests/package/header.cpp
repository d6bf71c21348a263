/* SPDX-License-Identifier: Apache-2.0 */
/* The header compiles as C++, and its functions keep their C names. */
#include <tensorrail/tensorrail.h>

int main()
{
    trl_node_opts opts = TRL_INIT(trl_node_opts, .rails = "tcp");
    trl_node *node = nullptr;
    if (trl_node_open(&opts, &node) != TRL_OK)
        return 1;
    int rails = trl_node_rail_count(node);
    trl_node_close(node);
    return rails == 1 ? 0 : 1;
}
