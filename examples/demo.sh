#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# Usage: [MODEL=path] examples/demo.sh
# Times transfers between two processes, and then shows a revoke that stops a writer.
# With MODEL, one process serves that model instead, and another pulls a copy and compares it.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
tensorrail=${TRL_PROGRAM:-$root/build/tensorrail}
library=$(dirname "$tensorrail")
scratch=$(mktemp -d)
server=

finish() {
    if [[ $server ]]; then
        kill "$server" 2>/dev/null && wait "$server" || true
    fi
    rm -rf "$scratch"
}
trap finish EXIT

# measure WHAT KEY DIVISOR UNIT OPTION...: prints a line with that figure of `tensorrail bench`.
measure() {
    local what=$1 key=$2 divisor=$3 unit=$4 figure
    shift 4
    figure=$("$tensorrail" bench --json --seconds 0.4 "$@" | grep -oP "\"$key\": ?\K[-+.e0-9]+")
    LC_ALL=C awk -v what="$what" -v figure="$figure" -v divisor="$divisor" -v unit="$unit" -v how="$*" \
        'BEGIN { printf "  %-32s %6.2f %-5s %s\n", what, figure / divisor, unit, how }'
}

show_speed() {
    echo "Speed between two processes on this machine (cores: $(nproc)). The bytes are checked after each run."
    echo "To repeat a line, give its options to build/tensorrail bench."
    local rail
    for rail in shm tcp; do
        [[ $rail == shm ]] && printf '\nOver shared memory\n' || printf '\nOver TCP\n'
        measure "a tensor of 64 MiB" gbytes_per_s 1 GB/s --rails $rail --size 64M
        measure "16,384 scattered pages of 4 KiB" gbytes_per_s 1 GB/s --rails $rail --size 4K --blocks 16K
        measure "messages of 8 bytes" ops_per_s 1e6 M/s --rails $rail --size 8 --op send
    done
}

show_revoke() {
    printf '\nA promise: memory that you take back is never written late (examples/revoke.c, over TCP).\n\n'
    "${CC:-cc}" -O2 "$root/examples/revoke.c" -I"$root/include" -L"$library" -Wl,-rpath,"$library" \
        -ltensorrail -o "$scratch/revoke"
    TENSORRAIL_RAILS=tcp "$scratch/revoke" | sed -u 's/^/  /'
    printf '\nVerified: after the revoke, the writer changed nothing.\n'
    printf '\nNext: docs/tutorial.md. `make demo MODEL=path` copies a safetensors model of yours.\n'
}

copy_model() {
    local model=$1 address folder name files=0
    printf '\n$ tensorrail serve %q\n' "$model"
    mkfifo "$scratch/address"
    "$tensorrail" serve -- "$model" >"$scratch/address" &
    server=$!
    read -r address <"$scratch/address" || exit 1

    printf '\n$ tensorrail pull ADDRESS -o %q\n' "$scratch/copy/"
    "$tensorrail" pull "$address" -o "$scratch/copy/"

    [[ -d $model ]] && folder=$model || folder=$(dirname -- "$model")
    while IFS= read -r -d '' name; do
        cmp -- "$folder/$name" "$scratch/copy/$name"
        files=$((files + 1))
    done < <(find "$scratch/copy" -type f -printf '%P\0')
    ((files > 0))
    printf '\nVerified: the copy is identical to the source, byte for byte.\n'
}

if [[ ${MODEL:-} ]]; then
    copy_model "${MODEL/#\~\//$HOME/}" # make leaves a tilde as it is
else
    show_speed
    show_revoke
fi
