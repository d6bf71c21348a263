# SPDX-License-Identifier: Apache-2.0
"""Loads NIXL first: the protobuf in its wheel crashes if conda-forge's PyTorch got in before it."""

import nixl_cu12._bindings  # noqa: F401
