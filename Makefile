# SPDX-License-Identifier: Apache-2.0
# A thin front to CMake's presets. docs/internals/testing.md describes the targets.
PREFIX ?= /usr/local

.PHONY: all demo wheel test test-engines bench lint format install clean
.NOTPARALLEL:

all: build/build.ninja
	@cmake --build --preset release

build/build.ninja:
	@cmake --preset release

demo:
	@scripts/install-deps build
	@$(MAKE) --no-print-directory all
	@examples/demo.sh

wheel:
	@scripts/wheel

test:
	@scripts/install-deps build lint test
	@tests/run

test-engines:
	@scripts/install-deps build lint test
	@tests/engines/run $(ARGS)

bench:
	@scripts/install-deps build bench
	@bench/install-peers
	@cmake --preset release -DTRL_PYTHON=ON --log-level=WARNING >/dev/null
	@cmake --build --preset release --target bench python
	@bench/run $(ARGS)

lint:
	@scripts/install-deps build lint
	@scripts/lint

format:
	@scripts/install-deps lint
	@scripts/lint --fix

install: all
	@DESTDIR="$(DESTDIR)" cmake --install build --prefix "$(PREFIX)"

clean:
	rm -rf build dist $(addprefix build-,lint asan tsan sim fuzz bench nixl wheel)
