# make demo   two daemons on loopback addresses, with checked traffic between them
# make test   every check and test, those in guests included
# make soak   the fault tests at their full counts, with the times and rates they measure
# make test-arm   the unit tests for 64-bit ARM, under QEMU
# make simulate SEED=n   one seed of the simulator, with a trace
# make bench  rdsd against its peers; takes BENCH_FLAGS, and HOSTS for two real ones
# make deb    Debian packages, in target/debian
# make rpm    RPM packages, in target/rpm
# make install   for other distributions; takes PREFIX (/usr/local), LIBDIR and DESTDIR

CARGO ?= cargo
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)

# Debian's names. A target lists what it needs as `$(NEED) package...`.
NEED := packaging/need-packages
BUILD_PACKAGES := gcc libc6-dev pkg-config libclang-dev libibverbs-dev librdmacm-dev
LINT_PACKAGES := shellcheck lua-check python3 python3-venv
GUEST_PACKAGES := qemu-system-x86 busybox-static cpio kmod xz-utils iproute2 ibverbs-providers
DEB_PACKAGES := dpkg-dev binutils
RPM_PACKAGES := rpm binutils
ARM_PACKAGES := gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
BENCH_PACKAGES := $(GUEST_PACKAGES) python3 util-linux procps libzmq3-dev perftest ucx-utils
PEER_PACKAGES := g++ python3-venv libbsd-dev uuid-dev
TEST_PACKAGES := $(BENCH_PACKAGES) $(DEB_PACKAGES) lintian $(RPM_PACKAGES) rpmlint systemd git strace
TEST_PACKAGES += qperf libpython3.11-testsuite nftables faketime valgrind tshark

# Tests make network namespaces, so they run as root. The build does not.
ifneq ($(shell id -u),0)
AS_ROOT := --config 'target."cfg(all())".runner = "$(CURDIR)/tests/as-root"'
endif

SOURCES = find . \( -name target -o -name .git \) -prune -o -type f
SHELL_SCRIPTS = $(shell $(SOURCES) -exec awk \
	'/^.!.*[\/ ](ba)?sh$$/ {print FILENAME} {nextfile}' {} +)
PYTHON_FILES = $(shell $(SOURCES) -name '*.py' -print)
PYTHON_TESTS = $(shell $(SOURCES) \( -name 'test_*.py' -o -name af_rds.py \) -print)
TYPED_PYTHON_FILES = $(filter-out $(PYTHON_TESTS),$(PYTHON_FILES))
VENV := $(TARGET_DIR)/venv

.PHONY: build deb rpm install test-install demo test lint test-packages test-programs soak clean
.NOTPARALLEL:

build:
	@$(NEED) $(BUILD_PACKAGES)
	$(CARGO) build --locked --release --workspace

# These build first, unless BINARIES names a directory of programs that are built already.
RELEASE = $(or $(BINARIES),$(TARGET_DIR)/release)

deb: $(if $(BINARIES),,build)
	@$(NEED) $(DEB_PACKAGES)
	packaging/build-deb '$(RELEASE)' '$(TARGET_DIR)/debian'

rpm: $(if $(BINARIES),,build)
	@$(NEED) $(RPM_PACKAGES)
	packaging/build-rpm '$(RELEASE)' '$(TARGET_DIR)/rpm'

# `sudo make install` seldom has cargo, and then takes what `make` built.
install: $(if $(BINARIES),,$(if $(shell command -v $(CARGO)),build))
	DESTDIR='$(DESTDIR)' PREFIX='$(PREFIX)' LIBDIR='$(LIBDIR)' packaging/install '$(RELEASE)'

demo:
	@$(NEED) $(BUILD_PACKAGES)
	$(CARGO) build --locked -p rdsd -p rdsctl
	@tests/demo $(TARGET_DIR)/debug

# Most tests spend their time waiting, so more run at once than there are cores.
TEST_THREADS = $(shell echo $$(($$(nproc) + 2)))
# They still leave the cores idle at times, which the linters and loom fill at the lowest priority.
CHECKS = nice -n 19 $(MAKE) --keep-going lint test-loom
test: test-packages test-release-api test-bench $(TARGET_DIR)/tools/promtool
	$(CHECKS) >'$(TARGET_DIR)/checks.log' 2>&1 & \
		RUST_TEST_THREADS=$(TEST_THREADS) $(CARGO) test --locked --workspace --no-fail-fast $(AS_ROOT); \
		tests=$$?; wait $$!; checks=$$?; cat '$(TARGET_DIR)/checks.log'; exit $$((tests || checks))

# `make test-loom PREEMPTIONS=` tries every interleaving, which takes minutes.
PREEMPTIONS := 3
# With a bound, optimising the build would take far longer than the run.
BOUNDED = LOOM_MAX_PREEMPTIONS=$(PREEMPTIONS) CARGO_PROFILE_DEV_OPT_LEVEL=0
.PHONY: test-loom
test-loom:
	RUSTFLAGS="--cfg loom" $(if $(PREEMPTIONS),$(BOUNDED)) \
		$(CARGO) test --locked -p rds-proto --test loom --target-dir $(TARGET_DIR)/loom

# `QEMU_PAGESIZE=65536 make test-arm` shows them larger pages, on QEMU before 9.
ARM_LIBRARIES := $(TARGET_DIR)/arm/libraries
ARM_CARGO = CARGO='$(CARGO)' tests/arm/cargo '$(ARM_LIBRARIES)'
ARM_FLAGS = --locked --target-dir '$(TARGET_DIR)/arm' --workspace --exclude rds-tests
.PHONY: test-arm
test-arm:
	@$(NEED) $(BUILD_PACKAGES) $(ARM_PACKAGES)
	test -d '$(ARM_LIBRARIES)' || tests/arm/fetch-libraries '$(ARM_LIBRARIES)'
	$(ARM_CARGO) build $(ARM_FLAGS) --all-targets
	@# A thousand seeds would take too long in emulation, where a test cannot start its own program either.
	$(ARM_CARGO) test $(ARM_FLAGS) --tests --no-fail-fast -- --skip on_every_seed --skip a_panic_ends_the_process

# Replays one seed of the simulator, and prints all that happens in it.
SIMULATOR = $(CARGO) test --locked -p rds-simulator --test seeds -- --nocapture every_seed
.PHONY: simulate
simulate:
	RDS_SIMULATOR_REPLAY='$(SEED)' $(SIMULATOR)

FUZZ_SECONDS := 900
FUZZ_MANIFEST := --manifest-path tests/fuzz/Cargo.toml
FUZZ_DIR := $(abspath $(TARGET_DIR))/fuzz
FUZZ_FLAGS := --fuzz-dir tests/fuzz --target-dir '$(FUZZ_DIR)' --sanitizer none --debug-assertions
FUZZERS := fuzz-wire fuzz-private_data fuzz-client
.PHONY: fuzz $(FUZZERS)
# Each uses one core, so they run side by side.
fuzz: $(TARGET_DIR)/tools/bin/cargo-fuzz
	@$(NEED) g++
	$< fuzz build $(FUZZ_FLAGS)
	printf '%s\n' $(FUZZERS) | xargs --max-procs=0 --max-args=1 $(MAKE) --no-print-directory

$(FUZZERS): fuzz-%: $(TARGET_DIR)/tools/bin/cargo-fuzz
	mkdir -p '$(FUZZ_DIR)/corpus/$*'
	$< fuzz run $(FUZZ_FLAGS) $* '$(FUZZ_DIR)/corpus/$*' -- -max_total_time=$(FUZZ_SECONDS) \
		-timeout=10 -verbosity=0 -print_funcs=0 -print_final_stats=1 >'$(FUZZ_DIR)/$*.log' 2>&1; \
		status=$$?; tail -n 40 '$(FUZZ_DIR)/$*.log' | sed 's/^/$*: /'; exit $$status

$(TARGET_DIR)/tools/bin/cargo-fuzz:
	$(CARGO) install --locked --debug --root $(TARGET_DIR)/tools cargo-fuzz

lint: $(VENV)/installed
	@$(NEED) $(BUILD_PACKAGES) $(LINT_PACKAGES)
	@{ $(CARGO) fmt --version && $(CARGO) clippy --version; } >/dev/null 2>&1 || \
		rustup component add rustfmt clippy
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets --all-features -- -D warnings
	$(CARGO) fmt $(FUZZ_MANIFEST) --check
	@# Nothing is linked, so libFuzzer itself need not be built.
	$(CARGO) clippy --locked $(FUZZ_MANIFEST) --target-dir '$(TARGET_DIR)' --no-default-features -- -D warnings
	$(CARGO) fmt --manifest-path tests/bench/peers/iceoryx2/Cargo.toml --check
	shellcheck $(SHELL_SCRIPTS)
	luacheck --quiet --config packaging/wireshark/luacheckrc packaging/wireshark/rdsd.lua
	$(if $(PYTHON_FILES),$(VENV)/bin/ruff check $(PYTHON_FILES))
	$(if $(TYPED_PYTHON_FILES),$(VENV)/bin/mypy --strict $(TYPED_PYTHON_FILES))

test-packages:
	@$(NEED) $(sort $(BUILD_PACKAGES) $(LINT_PACKAGES) $(TEST_PACKAGES))

# The programs and libraries that the system tests start.
test-programs: $(TARGET_DIR)/debug/libstrict.so
	$(CARGO) build --locked --workspace --bin rdsd --features rdsd/crash-points
	@# If nothing was rebuilt, both names are links to one file, and mv would refuse.
	rm -f $(TARGET_DIR)/debug/rdsd-crash-points
	mv $(TARGET_DIR)/debug/rdsd $(TARGET_DIR)/debug/rdsd-crash-points
	$(CARGO) build --locked --workspace --all-targets

$(TARGET_DIR)/debug/libstrict.so: $(wildcard tests/strict/*)
	mkdir -p $(@D)
	$(CC) -O2 -Wall -Wextra -Werror -shared -fPIC -pthread $(filter %.c,$^) -o $@

# The last release, which the tests of `tests/tests/release` start beside this code.
.PHONY: test-release-programs test-release-api release-images
test-release-programs: test-programs
	CARGO='$(CARGO)' tests/release/build '$(TARGET_DIR)'

# The release's examples and tests of the Rust API, on this code's librds and rdsd.
RELEASED_API := $(TARGET_DIR)/released-api
test-release-api: test-release-programs
	tests/release/lay-out-api '$(TARGET_DIR)'
	$(CARGO) test --offline --manifest-path '$(RELEASED_API)/Cargo.toml' \
		--target-dir '$(RELEASED_API)/target' $(AS_ROOT)

# Has the release make the images of stored state again. They are checked in.
release-images: test-programs
	CARGO='$(CARGO)' tests/release/build '$(TARGET_DIR)' rdsd-crash-points
	$(CARGO) test --locked --workspace $(AS_ROOT) --test release -- --ignored --nocapture

# Many of the fault tests only wait, so six run at once. The measurements come last, alone.
SOAK = RDS_TEST_SOAK=1 $(CARGO) test --locked --workspace $(AS_ROOT)
soak: test-packages test-release-programs fuzz build
	RDS_TEST_SOAK=1 $(SIMULATOR)
	$(SOAK) --test scenes
	$(SOAK) --test system -- --nocapture --test-threads=6 --skip guest_faults:: --skip kernel_tcp::
	$(SOAK) --test system -- --nocapture guest_faults::
	$(SOAK) --test rdma --test c_api -- --nocapture
	$(SOAK) --test operations -- --nocapture systemd::
	RDS_TEST_SOAK=1 $(if $(AS_ROOT),tests/as-root) $(TARGET_DIR)/debug/rds-measure
	RDS_TEST_SOAK=1 $(if $(AS_ROOT),tests/as-root) $(TARGET_DIR)/release/rds-measure path-

SUDO := $(if $(AS_ROOT),tests/as-root)
BENCH = python3 -B tests/bench/bench.py
.PHONY: bench test-bench
WORKLOADS := yardstick datagrams relay-model.so
bench: build $(addprefix $(TARGET_DIR)/release/,$(WORKLOADS))
	$(if $(HOSTS),,$(NEED) $(PEER_PACKAGES) && CARGO='$(CARGO)' tests/bench/peers/build $(TARGET_DIR)/peers)
	$(if $(HOSTS),,$(SUDO)) $(BENCH) $(TARGET_DIR)/release --charts $(TARGET_DIR) \
		$(if $(HOSTS),--hosts $(HOSTS),--peers $(TARGET_DIR)/peers) $(BENCH_FLAGS)

# Only that it runs: figures of a test build mean nothing.
test-bench: test-programs $(addprefix $(TARGET_DIR)/debug/,$(WORKLOADS))
	$(SUDO) $(BENCH) $(TARGET_DIR)/debug --charts $(TARGET_DIR)/debug \
		--suites tcp,local --rounds 1 --seconds 0.02 >/dev/null

$(TARGET_DIR)/%/yardstick: tests/bench/yardstick.c
	@$(NEED) $(BENCH_PACKAGES)
	$(CC) -O2 -DWITH_ZMQ $< -o $@ -lzmq

$(TARGET_DIR)/%/datagrams: tests/bench/datagrams.c tests/bench/pace.h
	$(CC) -O2 -pthread $< -o $@

$(TARGET_DIR)/%/relay-model.so: tests/bench/relay-model.c
	$(CC) -O2 -shared -fPIC $< -o $@

test-install:
	@$(NEED) $(BUILD_PACKAGES) git
	tests/install-from-git

# Unpacked rather than installed, because its package would start a Prometheus server.
$(TARGET_DIR)/tools/promtool:
	@tests/fetch-promtool '$@'

# Debian 12 has no ruff.
$(VENV)/installed: tests/lint-requirements.txt
	@$(NEED) $(LINT_PACKAGES)
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	@touch $@

clean:
	$(CARGO) clean
