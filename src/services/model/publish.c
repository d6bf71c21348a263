/* SPDX-License-Identifier: Apache-2.0 */
/* Offers versions, and retires them. */
#include <inttypes.h>

#include "services/model/publisher.h"

struct retirement {
    struct trl_service_op op;
    struct trl_list entry;
    struct trl_name *name;
    uint64_t first, last;
    uint64_t serial; /* later versions are not its concern */
};

struct trl_name *trl_name_get(struct trl_models *models, const char *text, bool make)
{
    trl_list_each (name, &models->names, struct trl_name, entry)
        if (!strcmp(name->text, text))
            return name;
    struct trl_name *name = make ? calloc(1, sizeof(*name) + strlen(text) + 1) : NULL;
    if (!name)
        return NULL;
    name->models = models;
    trl_list_init(&name->versions);
    trl_list_init(&name->retirements);
    trl_list_init(&name->waiters);
    memcpy(name->text, text, strlen(text) + 1);
    trl_list_append(&models->names, &name->entry);
    return name;
}

int trl_name_enter(struct trl_models *models, const char **text)
{
    if (!models)
        return trl_fail(TRL_EINVAL, "the service is NULL; open one with trl_models_open");
    *text = *text ? *text : "";
    if (strlen(*text) > TRL_NAME_MAX)
        return trl_fail(TRL_ELIMIT, "a model's name has at most %d bytes", TRL_NAME_MAX);
    return trl_service_enter(&models->service);
}

static size_t count_readers(const struct trl_version *version)
{
    int64_t now = trl_now();
    size_t count = 0;
    trl_list_each (hold, &version->holds, struct trl_hold, entry)
        count += now < hold->expires;
    return count;
}

static void free_version(struct trl_version *version)
{
    trl_list_remove(&version->entry);
    trl_manifest_release(version->manifest);
    free(version->regions.at);
    free(version->about.data);
    free(version);
}

static void cut_off(struct trl_version *version)
{
    version->state = TRL_VERSION_CUT;
    trl_list_each (hold, &version->holds, struct trl_hold, entry)
        trl_hold_end(hold,
                     TRL_ERROR(TRL_EREVOKED, "the version was withdrawn or replaced in mid-pull"));
    trl_loan_end(&version->loan);
}

static bool concerns(const struct retirement *retirement, const struct trl_version *version)
{
    return version->serial <= retirement->serial && version->number >= retirement->first &&
           version->number <= retirement->last;
}

void trl_name_settle(struct trl_name *name)
{
    trl_list_each (version, &name->versions, struct trl_version, entry) {
        if (version->state == TRL_VERSION_DRAINING && !count_readers(version))
            cut_off(version);
        if (version->state == TRL_VERSION_CUT && !version->jobs && !version->loan.revokes.pending) {
            trl_regions_drop(name->models->service.node, version->regions);
            free_version(version);
        }
    }
    trl_list_each (retirement, &name->retirements, struct retirement, entry) {
        bool waits = false;
        trl_list_each (version, &name->versions, struct trl_version, entry)
            waits |= concerns(retirement, version);
        if (waits)
            continue;
        trl_list_remove(&retirement->entry);
        trl_model_op_end(&retirement->op, TRL_NO_ERROR);
        free(retirement);
    }
}

static void on_revoked(struct trl_op_set *set, const struct trl_result *result,
                       struct trl_error error)
{
    (void)result;
    (void)error;
    trl_name_settle(trl_container(set, struct trl_version, loan.revokes)->name);
}

static int check_offer(const struct trl_offer *offer)
{
    const struct trl_manifest *manifest = offer->manifest;
    if (offer->flags)
        return trl_fail(TRL_EINVAL, "unknown offer flags %#x; leave them 0", offer->flags);
    if (!manifest || (offer->region_count && !offer->regions) ||
        (offer->about_size && !offer->about))
        return trl_fail(TRL_EINVAL, "the offer lacks its manifest, its regions or its `about`");
    if (offer->version > INT64_MAX)
        return trl_fail(TRL_EINVAL, "a version is below 2^63");
    if (offer->about_size > TRL_MODEL_ABOUT_MAX)
        return trl_fail(TRL_ELIMIT, "an offer's `about` has at most 1 MiB; publish it as a file");
    for (size_t i = 0; i < manifest->region_count; i++) {
        uint64_t size = i < offer->region_count ? trl_region_size(offer->regions[i]) : 0;
        if (manifest->ends[i] > size)
            return trl_fail(TRL_ERANGE,
                            "the manifest needs %" PRIu64
                            " bytes of region %zu, which has %" PRIu64,
                            manifest->ends[i], i, size);
    }
    return TRL_OK;
}

static int check_successor(const struct trl_name *name, uint64_t number)
{
    trl_list_each (version, &name->versions, struct trl_version, entry)
        if (version->state == TRL_VERSION_OFFERED && version->number >= number)
            return trl_fail(TRL_EINVAL,
                            "'%s' is at version %" PRIu64 ", so %" PRIu64
                            " is not newer; give a higher one, or withdraw it first to go back",
                            trl_words_of_name(name->text, TRL_NAME_MAX).text, version->number,
                            number);
    return TRL_OK;
}

static int fill_version(struct trl_version *version, const struct trl_offer *offer)
{
    const struct trl_manifest *manifest = offer->manifest;
    trl_node *node = version->name->models->service.node;
    struct trl_regions *regions = &version->regions;
    *regions = (struct trl_regions){calloc(manifest->region_count + 1, sizeof(trl_region *)),
                                    manifest->region_count};
    version->about = (struct trl_bytes){malloc(offer->about_size + 1), offer->about_size};
    if (!regions->at || !version->about.data)
        return trl_fail_memory();
    if (offer->about_size)
        memcpy(version->about.data, offer->about, offer->about_size);
    for (size_t i = 0; i < regions->count; i++)
        regions->at[i] = manifest->ends[i] ? offer->regions[i] : NULL;
    int status = trl_regions_hold(node, *regions, false);
    if (!status && (status = trl_loan_make(&version->loan, *regions)))
        trl_regions_drop(node, *regions);
    return status;
}

/* A rank that had not reached a version cannot see from its number that the trainer has gone back,
 * so it is the withdrawals that count. Going back with none counts as one. */
static void count_withdrawals(struct trl_name *name, struct trl_version *version)
{
    if (name->job != version->job)
        name->withdrawals = 0;
    name->withdrawals += trl_max(name->new_withdrawals, name->run && name->run != version->run);
    name->new_withdrawals = 0;
    name->job = version->job;
    version->withdrawals = name->withdrawals;
}

static int publish(struct trl_name *name, const struct trl_offer *offer)
{
    uint64_t run = name->run;
    int status = check_successor(name, offer->version);
    if (!status && (!run || offer->version <= name->last))
        status = trl_random(&run, sizeof(run));
    if (status)
        return status;
    struct trl_version *version = malloc(sizeof(*version));
    if (!version)
        return trl_fail_memory();
    atomic_fetch_add(&offer->manifest->refs, 1);
    *version = (struct trl_version){.name = name,
                                    .number = offer->version,
                                    .run = run | 1,
                                    .serial = name->serial + 1,
                                    .job = offer->job,
                                    .manifest = offer->manifest,
                                    .loan.revokes = {.models = name->models, .done = on_revoked},
                                    .check = offer->check,
                                    .user = offer->user};
    trl_list_init(&version->holds);
    trl_list_init(&version->streams);
    trl_list_append(&name->versions, &version->entry);
    status = fill_version(version, offer);
    if (status) {
        free_version(version);
        return status;
    }
    count_withdrawals(name, version);
    name->run = version->run;
    name->last = version->number;
    name->replacing = false;
    name->serial = version->serial;
    /* Those who wait get it at once, so that the next version cannot pass them by. */
    trl_holds_wake(name->models);
    return TRL_OK;
}

int trl_model_publish(trl_models *models, const struct trl_offer *given)
{
    struct trl_offer offer;
    int status = trl_import(trl_offer, &offer, given);
    if (!status)
        status = check_offer(&offer);
    if (!status)
        status = trl_name_enter(models, &offer.name);
    if (status)
        return status;
    struct trl_name *name = trl_name_get(models, offer.name, true);
    return trl_service_unlock(&models->service, name ? publish(name, &offer) : trl_fail_memory());
}

static void on_retirement_signal(struct trl_service_op *op, struct trl_error error)
{
    struct retirement *retirement = trl_container(op, struct retirement, op);
    (void)error;
    trl_list_each (version, &retirement->name->versions, struct trl_version, entry)
        if (concerns(retirement, version) && version->state == TRL_VERSION_DRAINING)
            cut_off(version);
    trl_name_settle(retirement->name);
}

static int retire(struct trl_name *name, uint64_t first, uint64_t last,
                  const struct trl_op_opts *opts, trl_op **op)
{
    struct retirement *retirement = malloc(sizeof(*retirement));
    if (!retirement)
        return trl_fail_memory();
    *retirement = (struct retirement){.op.signal = on_retirement_signal,
                                      .name = name,
                                      .first = first,
                                      .last = last,
                                      .serial = name->serial};
    int status = trl_model_op_begin(name->models, &retirement->op, opts, 0, op);
    if (status) {
        free(retirement);
        return status;
    }
    trl_list_append(&name->retirements, &retirement->entry);
    name->new_withdrawals += last == UINT64_MAX;
    trl_list_each (version, &name->versions, struct trl_version, entry)
        if (concerns(retirement, version) && version->state == TRL_VERSION_OFFERED)
            version->state = TRL_VERSION_DRAINING;
    trl_name_settle(name);
    if (!trl_list_empty(&name->retirements))
        trl_ticker_arm(name->models);
    return TRL_OK;
}

int trl_model_retire(trl_models *models, const char *text, uint64_t first, uint64_t last,
                     const struct trl_op_opts *opts, trl_op **op)
{
    int status = trl_name_enter(models, &text);
    if (status)
        return status;
    struct trl_name *name = trl_name_get(models, text, true);
    return trl_service_unlock(&models->service,
                              name ? retire(name, first, last, opts, op) : trl_fail_memory());
}

int trl_model_cut_off(trl_models *models, const char *text, uint64_t number)
{
    int status = trl_name_enter(models, &text);
    if (status)
        return status;
    struct trl_name *name = trl_name_get(models, text, false);
    if (name) {
        name->replacing |= number == name->last;
        trl_list_each (version, &name->versions, struct trl_version, entry)
            if (version->number == number)
                cut_off(version);
        trl_name_settle(name);
    }
    return trl_service_unlock(&models->service, TRL_OK);
}

int trl_model_readers(trl_models *models, const char *text, uint64_t number)
{
    int status = trl_name_enter(models, &text);
    if (status)
        return status;
    struct trl_name *name = trl_name_get(models, text, false);
    size_t count = 0;
    if (name)
        trl_list_each (version, &name->versions, struct trl_version, entry)
            count += version->number == number ? count_readers(version) : 0;
    trl_service_unlock(&models->service, TRL_OK);
    return (int)count;
}

bool trl_publisher_tick(struct trl_models *models)
{
    bool waits = false;
    trl_list_each (name, &models->names, struct trl_name, entry) {
        trl_name_settle(name);
        waits |= !trl_list_empty(&name->retirements);
    }
    return waits;
}

void trl_publisher_stop(struct trl_models *models)
{
    trl_list_each (name, &models->names, struct trl_name, entry) {
        trl_list_each (version, &name->versions, struct trl_version, entry)
            cut_off(version);
        trl_name_settle(name);
    }
}

void trl_publisher_free(struct trl_models *models)
{
    trl_list_each (name, &models->names, struct trl_name, entry)
        free(name);
    trl_list_init(&models->names);
}
