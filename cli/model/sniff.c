/* SPDX-License-Identifier: Apache-2.0 */
/* Names the files that people mistake for safetensors. */
#include "model/safetensors.h"

#define OTHER(what, cure) "is " what ", not a safetensors file; " cure
#define FROM_TORCH "load it and save it with safetensors.torch.save_file"
#define FROM_NUMPY "load it and save it with safetensors.numpy.save_file"
#define ORIGINAL "use the model's safetensors release"
#define UNPACK "unpack it first"
#define MAGIC(bytes) bytes, sizeof(bytes) - 1

static const struct {
    const char *magic;
    size_t size;
    const char *verdict;
} formats[] = {
    {MAGIC("version https://git-lfs"),
     "is a Git LFS pointer whose file was never fetched; run `git lfs pull` in its repository"},
    {MAGIC("/annex/objects/"),
     "is a git-annex pointer whose file was never fetched; run `git annex get` on it"},
    {MAGIC("PK\x03\x04"), OTHER("a zip archive, such as a PyTorch checkpoint or .npz", FROM_TORCH)},
    {MAGIC("\x80\x02"), OTHER("a Python pickle, such as a PyTorch checkpoint", FROM_TORCH)},
    {MAGIC("\x80\x03"), OTHER("a Python pickle", FROM_TORCH)},
    {MAGIC("\x80\x04"), OTHER("a Python pickle", FROM_TORCH)},
    {MAGIC("\x80\x05"), OTHER("a Python pickle", FROM_TORCH)},
    {MAGIC("GGUF"), OTHER("a GGUF model", ORIGINAL)},
    {MAGIC("\x89HDF"), OTHER("an HDF5 file, such as Keras weights", FROM_NUMPY)},
    {MAGIC("\x93NUMPY"), OTHER("a NumPy .npy array", FROM_NUMPY)},
    {MAGIC("\x1f\x8b"), OTHER("a gzip archive", UNPACK)},
    {MAGIC("\x28\xb5\x2f\xfd"), OTHER("a zstd archive", UNPACK)},
    {MAGIC("\xfd\x37zXZ"), OTHER("an xz archive", UNPACK)},
    {MAGIC("BZh"), OTHER("a bzip2 archive", UNPACK)},
    {MAGIC("<"), OTHER("an HTML or XML page", "a download saved a web page, so fetch the file "
                                              "itself, with /resolve/ in a hub's URL")},
    {MAGIC("{"), OTHER("JSON text", "give the model's .safetensors file, or its folder")},
    {MAGIC("["), OTHER("JSON text", "give the model's .safetensors file, or its folder")},
};

static const char *by_magic(const char *bytes, size_t size, bool text)
{
    for (size_t i = 0; i < COUNT(formats); i++)
        if ((text || formats[i].size > 1) && size >= formats[i].size &&
            !memcmp(bytes, formats[i].magic, formats[i].size))
            return formats[i].verdict;
    return NULL;
}

const char *trl_sniff(const void *first, size_t size)
{
    const char *bytes = first;
    if (!size)
        return "is empty; download or copy it again";
    bool text = !memchr(bytes, 0, size);
    size_t skip = size >= 3 && !memcmp(bytes, "\xef\xbb\xbf", 3) ? 3 : 0;
    while (text && skip < size && strchr(" \t\r\n", bytes[skip]))
        skip++;
    const char *verdict = by_magic(bytes + skip, size - skip, text);
    if (verdict)
        return verdict;
    /* ONNX has no magic. Its first field is a small version number, and a string or message
     * follows. */
    if (size > 3 && bytes[0] == 8 && bytes[1] > 0 && bytes[1] < 32 && (bytes[2] & 7) == 2)
        return OTHER("an ONNX model", ORIGINAL);
    if (size >= 262 && !memcmp(bytes + 257, "ustar", 5))
        return OTHER("a tar archive", UNPACK);
    return NULL;
}
