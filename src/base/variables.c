/* SPDX-License-Identifier: Apache-2.0 */
/* The TENSORRAIL_ variables that are no setting, and the names that they may stand for. */
#include <ctype.h>
#include <unistd.h>

#include <tensorrail/observe.h>

#include "base/abi.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/text.h"

#define PREFIX "TENSORRAIL_"
#define SHOWN_MAX 64

/* Levenshtein's, blind to case. `known` is shorter than SHOWN_MAX. */
static size_t distance(const char *given, const char *known)
{
    size_t row[SHOWN_MAX], length = strlen(known);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *given; given++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (toupper((unsigned char)*given) != known[j - 1]);
            diagonal = row[j];
            row[j] = trl_min(replaced, trl_min(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

/* False if the entry of the environment needs no warning. */
static bool explain(const char *entry, char line[static TRL_ERROR_MAX])
{
    if (strncasecmp(entry, PREFIX, strlen(PREFIX)) != 0)
        return false;
    char name[SHOWN_MAX];
    trl_text_copy(name, sizeof(name), entry, strcspn(entry, "="));
    struct trl_setting_info info = {.struct_size = sizeof(info)}, nearest = {0};
    size_t least = trl_max(2, (strlen(name) - strlen(PREFIX)) / 3) + 1;
    for (int i = 0; i < trl_setting_count() && !trl_setting_describe(i, &info); i++) {
        if (!strcmp(name, info.variable))
            return false;
        size_t apart = distance(name, info.variable);
        if (apart < least) {
            least = apart;
            nearest = info;
        }
    }
    snprintf(line, TRL_ERROR_MAX, "%s is not a setting, and is ignored; %s%s%s", name,
             *nearest.variable ? "did you mean " : "`tensorrail info` lists the settings",
             nearest.variable, *nearest.variable ? "?" : "");
    return true;
}

int trl_setting_warnings(char **out)
{
    struct trl_text text;
    int status = out ? trl_text_open(&text) : trl_fail_null("the result");
    if (status)
        return status;
    char line[TRL_ERROR_MAX];
    for (char **entry = environ; entry && *entry; entry++)
        if (explain(*entry, line))
            fprintf(text.file, "%s\n", line);
    return trl_text_close(&text, out);
}

void trl_settings_log_strays(void)
{
    char line[TRL_ERROR_MAX];
    for (char **entry = environ; entry && *entry; entry++)
        if (explain(*entry, line))
            trl_log(TRL_LOG_WARN, "%s", line);
}
