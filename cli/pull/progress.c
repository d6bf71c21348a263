/* SPDX-License-Identifier: Apache-2.0 */
/* Draws a pull's progress bar. */
#include "pull/progress.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define REDRAW_NS 100000000
#define BAR_MAX 40
#define BAR_MIN 8

/* The last column is left free, since some terminals wrap on reaching it. */
static int width(void)
{
    struct winsize size;
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) || !size.ws_col)
        size.ws_col = 80;
    return (int)trl_cli_min(size.ws_col, 100) - 1;
}

void trl_progress_bar_start(struct trl_progress_bar *progress, uint64_t total)
{
    *progress = (struct trl_progress_bar){
        .shown = total && isatty(STDERR_FILENO), .total = total, .started = trl_cli_now()};
    trl_progress_bar_show(progress, 0);
}

void trl_progress_bar_show(struct trl_progress_bar *progress, uint64_t done)
{
    int64_t now = trl_cli_now();
    if (!progress->shown || (done < progress->total && now - progress->drawn < REDRAW_NS))
        return;
    progress->drawn = now;
    double share = (double)done / (double)progress->total;
    double seconds = (double)(now - progress->started + 1) / 1e9;
    char figures[128], left[32] = "", bar[BAR_MAX + 4] = "", line[sizeof(figures) + sizeof(bar)];
    if (done && done < progress->total)
        snprintf(left, sizeof(left), "  %.0f s left", seconds / share - seconds);
    snprintf(figures, sizeof(figures), "%3d%%  %s of %s  %.2f GB/s%s", (int)(100 * share),
             trl_cli_size(done).text, trl_cli_size(progress->total).text,
             (double)done / seconds / 1e9, left);

    int columns = width(), cells = columns - 60 < BAR_MAX ? columns - 60 : BAR_MAX;
    if (cells >= BAR_MIN) {
        snprintf(bar, sizeof(bar), "[%*s] ", cells, "");
        memset(bar + 1, '#', (size_t)(share * cells));
    }
    snprintf(line, sizeof(line), "%s%s", bar, figures);
    fprintf(stderr, "\r%-*.*s", columns, columns, line);
}

void trl_progress_bar_clear(struct trl_progress_bar *progress)
{
    if (progress->shown)
        fprintf(stderr, "\r%*s\r", width(), "");
    progress->shown = false;
}
