#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""Prints the path of a real model's safetensors file. Exits with 77 if the hub is out of reach."""

import sys

from huggingface_hub import hf_hub_download

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> int:
    try:
        print(hf_hub_download(MODEL, "model.safetensors"))
    except Exception as error:  # each HTTP client that the hub library has used has its own
        print(f"skip: cannot download {MODEL}: {error}", file=sys.stderr)
        return 77
    return 0


if __name__ == "__main__":
    sys.exit(main())
