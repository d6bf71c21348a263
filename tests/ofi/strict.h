/* SPDX-License-Identifier: Apache-2.0 */
/* What the strict providers have seen in this process. They export it as `strict_counts`. */
#pragma once

#include <stdatomic.h>

struct strict_counts {
    atomic_uint inline_writes, writes_with_data, loopback_reads, low_latency_endpoints;
};
