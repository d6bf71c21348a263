/* SPDX-License-Identifier: Apache-2.0 */
/* Cluster specs. */
#include "ext.h"

#include <stdlib.h>

#include <tensorrail/cluster.h>

struct cluster {
    trl_cluster *raw;
    trl_node *_Atomic node;
};

static void release_cluster(void *raw)
{
    trl_cluster_close(((struct cluster *)raw)->raw);
    free(raw);
}

/* Only this ends a dial. */
static void stop_node(void *raw)
{
    trl_node_stop(((struct cluster *)raw)->node);
}

static const struct kind cluster_kind = {release_cluster, stop_node, TRL_ESTOPPED,
                                         "the cluster is closed"};

static PyObject *task_of(int status, const struct trl_task_info *info)
{
    if (status)
        return fail(status);
    return Py_BuildValue("NiN", text_of(info->job), info->index, text_of(info->address));
}

FUNCTION(cluster_read)
{
    struct handle *handle;
    struct trl_cluster_opts opts = TRL_INIT(trl_cluster_opts);
    struct trl_task_info info = TRL_INIT(trl_task_info);
    if (!PyArg_ParseTuple(args, "O&zO&z:Cluster", to_empty, &handle, &opts.json, to_path,
                          &opts.file, &opts.task))
        return NULL;
    struct cluster *cluster = calloc(1, sizeof(*cluster));
    if (!cluster)
        return PyErr_NoMemory();
    int status = trl_cluster_read(&opts, &cluster->raw);
    if (status) {
        free(cluster);
        return fail(status);
    }
    handle_open(handle, &cluster_kind, cluster, NULL, NULL);
    PyObject *tasks = PyList_New(0);
    for (int i = 0; tasks && i < trl_cluster_task_count(cluster->raw, NULL); i++)
        append(&tasks, task_of(trl_cluster_task(cluster->raw, NULL, i, &info), &info));
    if (!tasks)
        return NULL;
    return Py_BuildValue("NN", task_of(trl_cluster_self(cluster->raw, &info), &info), tasks);
}

static int open_node(struct cluster *cluster, const struct trl_node_opts *opts, trl_node **node)
{
    int status = trl_cluster_open(cluster->raw, opts, node);
    if (!status)
        cluster->node = *node;
    return status;
}

int cluster_open(PyObject *cluster, const struct trl_node_opts *opts, trl_node **node)
{
    struct handle *handle = handle_of(cluster, &cluster_kind);
    int status = RAISED;
    if (handle)
        WITHOUT_GIL(handle, status = open_node(raw, opts, node));
    return status;
}

FUNCTION(cluster_connect)
{
    struct handle *peer, *cluster;
    struct node *node;
    const char *job;
    int index, status;
    int64_t timeout;
    uint32_t restarts;
    trl_peer *made;
    if (!PyArg_ParseTuple(args, "siO&O&OO!:connect", &job, &index, to_deadline, &timeout, to_empty,
                          &peer, &cluster, node_type, &node) ||
        !handle_of(cluster, &cluster_kind))
        return NULL;
    WITHOUT_GIL(cluster, status = trl_cluster_connect(((struct cluster *)raw)->raw, job, index,
                                                      timeout, &made, &restarts));
    if (status)
        return fail(status);
    handle_open(peer, &peer_kind, made, node, NULL);
    return PyLong_FromUnsignedLong(restarts);
}

PyMethodDef cluster_functions[] = {ROW(cluster_read), ROW(cluster_connect), {0}};
