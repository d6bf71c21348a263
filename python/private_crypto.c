/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Starts the copy of libcrypto that a manylinux wheel has inside the library. The machine's
 * openssl.cnf is for another copy, and may name providers that this one cannot load. Nor may it
 * clean up at exit, while a node's threads still run.
 */
#include <openssl/crypto.h>

__attribute__((constructor)) static void start_private_crypto(void)
{
    OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, NULL);
}
