# SPDX-License-Identifier: Apache-2.0
"""The benchmark harness. A file bench/*_rows.py declares its work with the names in `model`."""
