# SPDX-License-Identifier: Apache-2.0
import network
import pytest

pytest.register_assert_rewrite("prompts", "pair", "engines")


@pytest.fixture(scope="session", autouse=True)
def isolated():
    network.isolate()
