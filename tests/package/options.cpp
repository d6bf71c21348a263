/* SPDX-License-Identifier: Apache-2.0 */
/* TRL_INIT in each place where C++ can have an expression. `check` includes every header first. */
#include <cstdio>
#include <cstring>

#include <tensorrail/tensor.h>

#define EXPECT(condition) ((condition) ? 0 : std::printf("line %d: %s\n", __LINE__, #condition))

constexpr trl_op_opts patient = TRL_INIT(trl_op_opts, .timeout_ns = TRL_FOREVER);

struct Holder {
    trl_result result = TRL_INIT(trl_result);
    trl_grant_opts grant;
    explicit Holder(uint64_t size) : grant(TRL_INIT(trl_grant_opts, .size = size))
    {
    }
};

template <class T> trl_tensor matrix(int64_t rows)
{
    auto tensor = TRL_INIT(trl_tensor, .dtype = {TRL_FLOAT, 8 * sizeof(T), 1}, .ndim = 2,
                           .shape = {rows, 3}, );
    return tensor;
}

template <class T> trl_op_opts on_gpu(T *stream)
{
    const trl_op_opts fixed = TRL_INIT(trl_op_opts, .flags = TRL_OP_AFTER_STREAM);
    return TRL_INIT(trl_op_opts, .flags = fixed.flags, .stream = stream);
}

int main()
{
    Holder holder(5);
    trl_tensor tensor = matrix<float>(2);
    const auto &kept = TRL_INIT(trl_grant_opts, .access = TRL_READ | TRL_WRITE);
    auto later = [&] { return TRL_INIT(trl_op_opts, .user = &holder); };
    int wrong = EXPECT(patient.struct_size == sizeof(patient) && patient.timeout_ns == -1);
    wrong += EXPECT(holder.result.struct_size == sizeof(trl_result) && !holder.result.size);
    wrong += EXPECT(holder.grant.size == 5 && !holder.grant.offset && !holder.grant.peer);
    wrong += EXPECT(tensor.dtype.bits == 32 && tensor.shape[1] == 3 && !tensor.shape[2]);
    wrong += EXPECT(kept.access == 3 && later().user == &holder);
    wrong += EXPECT(on_gpu(&tensor).stream == &tensor);
    auto nested = TRL_INIT(trl_grant_opts, .size = TRL_INIT(trl_result, .size = 7).size);
    wrong += EXPECT(nested.size == 7);

    auto opts = TRL_INIT(trl_node_opts, .rails = "tcp");
    auto rail = TRL_INIT(trl_rail_info);
    trl_node *node = nullptr;
    wrong += EXPECT(trl_node_open(&opts, &node) == TRL_OK && !trl_node_rail(node, 0, &rail));
    wrong += EXPECT(!std::strncmp(rail.name, "tcp", 3));
    trl_node_close(node);
    return wrong != 0;
}
