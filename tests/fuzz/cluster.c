/* SPDX-License-Identifier: Apache-2.0 */
/* Each input is read as a cluster spec in JSON, and as lines of NAME=VALUE from a launcher. */
#include "fuzz.h"
#include "services/cluster/spec.h"

static void check_tasks(const struct trl_spec *spec)
{
    require(spec->count > 0 && spec->count <= TRL_TASKS_MAX, "a spec has tasks, within the limit");
    for (int i = 0, first; i < spec->count; i++) {
        const struct trl_task *task = &spec->tasks[i];
        const char *address = task->address ? task->address : spec->directory;
        char host[TRL_HOST_MAX];
        uint16_t port = 0;
        int count = trl_spec_job(spec, task->job, &first);
        require(trl_spec_find(spec, task->job, task->index) == i, "a name finds its own task");
        require(first <= i && i < first + count, "a task lies within its job");
        require(!trl_net_split(address, strlen(address), host, &port) && port && *host,
                "an address can be dialled");
    }
    if (*spec->self.job && strcmp(spec->self.job, "evaluator"))
        require(trl_spec_find(spec, spec->self.job, spec->self.index) >= 0, "self is a task");
}

static void check(struct trl_spec *spec, int status)
{
    if (status) {
        require(status == TRL_EINVAL || status == TRL_ELIMIT, "a refusal blames the input");
        require(*trl_last_error() && !strpbrk(trl_last_error(), "\x1b\r\n"),
                "a refusal gives its reason, in one line");
    } else {
        check_tasks(spec);
    }
    trl_spec_free(spec);
    trl_error_set_plain("");
}

/* setenv keeps every value for ever, so the environment is swapped instead. */
static void read_variables(const uint8_t *data, size_t size)
{
    extern char **environ;
    char *text = strndup((const char *)data, size), *lines[32] = {0}, *rest;
    require(text, "there is memory");
    for (size_t i = 0; i + 1 < TRL_COUNT(lines); i++)
        lines[i] = strtok_r(i ? NULL : text, "\n", &rest);
    struct trl_spec spec = {0};
    char **saved = environ;
    environ = lines;
    int status = trl_spec_from_launcher(&spec);
    environ = saved;
    check(&spec, status);
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct trl_spec spec = {0};
    check(&spec, trl_spec_from_json(&spec, (const char *)data, size));
    read_variables(data, size);
    return 0;
}
