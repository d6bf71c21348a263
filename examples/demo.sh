#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# Usage: [MODEL=path] examples/demo.sh
# One process serves a model, another pulls it, and the copy is compared with the source.
set -euo pipefail
tensorrail=${TRL_PROGRAM:-$(dirname "$0")/../build/tensorrail}
scratch=$(mktemp -d)
server=

finish() {
    if [[ $server ]]; then
        kill "$server" 2>/dev/null && wait "$server" || true
    fi
    rm -rf "$scratch"
}
trap finish EXIT

# Writes 16 layers of 2048 x 2048 random BF16 weights: the header's length, the header, the data.
generate() {
    local layers=16 bytes=$((2048 * 2048 * 2)) header='{"__metadata__":{"format":"pt"}' i
    for ((i = 0; i < layers; i++)); do
        header+=",\"layers.$i.weight\":{\"dtype\":\"BF16\",\"shape\":[2048,2048],"
        header+="\"data_offsets\":[$((i * bytes)),$(((i + 1) * bytes))]}"
    done
    header+='}'
    local length=$(((${#header} + 7) / 8 * 8))
    for ((i = 0; i < 8; i++)); do
        printf %b "\\x$(printf %02x $((length >> 8 * i & 255)))"
    done
    printf '%-*s' "$length" "$header"
    head -c $((layers * bytes)) /dev/urandom
}

model=${MODEL:-}
model=${model/#\~\//$HOME/} # make leaves a tilde as it is
if [[ -z $model ]]; then
    model=$scratch/model.safetensors
    echo "Generating a model; MODEL=path uses your own."
    generate >"$model"
fi

printf '\n$ tensorrail serve %q\n' "$model"
mkfifo "$scratch/address"
"$tensorrail" serve -- "$model" >"$scratch/address" &
server=$!
read -r address <"$scratch/address" || exit 1

printf '\n$ tensorrail pull ADDRESS -o %q\n' "$scratch/copy/"
"$tensorrail" pull "$address" -o "$scratch/copy/"

[[ -d $model ]] && folder=$model || folder=$(dirname -- "$model")
files=0
while IFS= read -r -d '' name; do
    cmp -- "$folder/$name" "$scratch/copy/$name"
    files=$((files + 1))
done < <(find "$scratch/copy" -type f -printf '%P\0')
((files > 0))
printf '\nVerified: the copy is identical to the source, byte for byte.\n'
