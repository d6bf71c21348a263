# SPDX-License-Identifier: Apache-2.0
"""Interleaved timing, for weights.py and ray_tensor.py."""

import argparse
import json
import statistics
from collections.abc import Callable, Mapping


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--rounds", type=int, default=7, help="timed, after two that warm up")
    result.add_argument("--json", action="store_true", help="print one object a line")
    return result


def interleave(
    contenders: Mapping[str, Callable[[int], float]], rounds: int
) -> dict[str, list[float]]:
    """Each contender moves a value that it is given, checks it, and returns the seconds taken."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn, name in enumerate(list(contenders) * (rounds + 2)):
        seconds[name].append(contenders[name](turn % 100 + 1))
    return {name: each[2:] for name, each in seconds.items()}


def report(seconds: Mapping[str, list[float]], size: int, as_json: bool) -> None:
    for name, each in seconds.items():
        median = statistics.median(each)
        rate = size / median / 1e9
        if as_json:
            line = {"contender": name, "bytes": size, "seconds": each, "median_s": median}
            print(json.dumps(line | {"gbytes_per_s": rate}))
        else:
            spread = f"{min(each) * 1e3:.1f} to {max(each) * 1e3:.1f}"
            print(f"{name:42} {median * 1e3:8.1f} ms {rate:7.2f} GB/s  ({spread})")
