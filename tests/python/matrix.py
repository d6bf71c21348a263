# SPDX-License-Identifier: Apache-2.0
"""The weight that the two ranks of the fixture `ranks` publish."""

import numpy as np

from tensorrail.weights import Slice

MATRIX = np.arange(96.0 * 80).reshape(96, 80)


def rows(rank, matrix=MATRIX):
    return {"w": Slice(matrix[48 * rank :][:48], (48 * rank, 0), matrix.shape)}
