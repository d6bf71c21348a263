/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Preloaded into a suite in the guest. Each case is two new processes, and an emulated CPU takes
 * longer to start rdma-core and OpenSSL in them than to run most cases. So they inherit both.
 */
#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>

#include <openssl/hmac.h>
#include <openssl/rand.h>

__attribute__((constructor)) static void warm(void)
{
    unsetenv("LD_PRELOAD"); /* not for the commands that cases run */
    dlopen("libmlx5.so.1", RTLD_NOW);
    dlopen("librdmacm.so.1", RTLD_NOW);
    /* If every device has its provider already, libibverbs loads no other. */
    glob_t provider;
    if (!glob("/usr/lib/*/libibverbs/librxe-rdmav*.so", 0, NULL, &provider))
        dlopen(provider.gl_pathv[0], RTLD_NOW);
    globfree(&provider);

    unsigned char key[32], proof[EVP_MAX_MD_SIZE];
    if (RAND_bytes(key, sizeof(key)) == 1)
        HMAC(EVP_sha256(), key, sizeof(key), key, sizeof(key), proof, NULL);
}
