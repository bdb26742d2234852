# docs/development.md describes the targets.

PREFIX ?= /usr/local
INSTALL ?= install
# Not every shell expands the ~ of PREFIX=~/x.
DESTINATION = $(DESTDIR)$(if $(filter ~ ~/%,$(firstword $(PREFIX))),$(HOME)$(patsubst ~%,%,$(PREFIX)),$(PREFIX))
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
BUILT := $(CARGO_TARGET_DIR)/release
STAGE := target/stage
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
SUITE := $(CARGO) run --quiet --locked --package btl-verbs-suite --
SCRIPTS := .ci/run tools/setup tools/suite/local-shell packaging/deb packaging/check packaging/enter $(wildcard tools/lab/guest/*)
AARCH64 := aarch64-unknown-linux-gnu
FUZZ_SECONDS ?= 120
COVERAGE := -Cpasses=sancov-module \
    $(addprefix -Cllvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)

COMPLETIONS := bash-completion/completions/btl-verbs zsh/site-functions/_btl-verbs fish/vendor_completions.d/btl-verbs.fish
# What `lay_out` writes, as patterns for the shell. The suite checks that the two agree.
INSTALLED := bin/btl-verbs include/btl_verbs.h lib/openmpi/mca_btl_verbs.so lib/openmpi/mca_pml_verbs.so lib/libbtl_verbs.so \
    lib/pkgconfig/btl-verbs.pc lib/btl-verbs/libbtl_verbs_*.so share/man/man1/btl-verbs.1 share/man/man1/btl-verbs-*.1 \
    $(addprefix share/btl-verbs/,$(notdir $(wildcard mca-params/*))) $(addprefix share/,$(COMPLETIONS))

# $(call lay_out,INSTALL,DIR) puts the built files in their installed places under DIR.
define lay_out
$(1) -D $(BUILT)/btl-verbs "$(2)/bin/btl-verbs"
$(1) -D -m 644 $(BUILT)/libbtl_verbs.so "$(2)/lib/openmpi/mca_btl_verbs.so"
$(patsubst %install,ln,$(filter-out -%,$(1))) -sf mca_btl_verbs.so "$(2)/lib/openmpi/mca_pml_verbs.so"
$(1) -D -m 644 $(BUILT)/libbtl_verbs_soft.so "$(2)/lib/btl-verbs/libbtl_verbs_soft.so"
$(1) -D -m 644 $(BUILT)/libbtl_verbs_as_openib.so "$(2)/lib/btl-verbs/libbtl_verbs_as_openib.so"
$(1) -D -m 644 $(BUILT)/libbtl_verbs.so "$(2)/lib/libbtl_verbs.so"
$(1) -D -m 644 $(BUILT)/btl-verbs.pc "$(2)/lib/pkgconfig/btl-verbs.pc"
$(1) -D -m 644 include/btl_verbs.h "$(2)/include/btl_verbs.h"
$(1) -D -m 644 -t "$(2)/share/btl-verbs" mca-params/*
$(1) -D -m 644 -t "$(2)/share/man/man1" $(BUILT)/share/man/man1/*
for file in $(COMPLETIONS); do $(1) -D -m 644 $(BUILT)/share/$$file "$(2)/share/$$file" || exit; done
endef

.PHONY: build build-portable demo install uninstall deb test-packages lint check-aarch64 unit-test test test-quick fuzz soak compare bench hardware setup
.NOTPARALLEL:

build: setup-build
	$(CARGO) build --locked --release --package btl-verbs --package btl-verbs-cli --package btl-verbs-soft-adapter \
	    --package btl-verbs-as-openib
	@sed 's/@VERSION@/$(VERSION)/' packaging/btl-verbs.pc.in >$(BUILT)/btl-verbs.pc
	@rm -rf $(BUILT)/share && $(BUILT)/btl-verbs manuals $(BUILT)/share
	@$(call lay_out,install,$(STAGE))

# One binary must load on Debian 12 and 13, so Debian 13 builds it among Debian 12's system files.
build-portable: setup
ifneq ($(shell grep -s '^12\.' /etc/debian_version),)
	@$(MAKE) --no-print-directory build
else
	$(CARGO) fetch --locked
	PATH="$$(rustc --print sysroot)/bin:$$PATH" $(SUITE) exec --host 4.1 -- \
	    make --assume-old=setup-build build CARGO_TARGET_DIR=target/bookworm CARGO_NET_OFFLINE=true
endif

install: build
	$(call lay_out,$(INSTALL),$(DESTINATION))

uninstall:
	cd "$(DESTINATION)" && $(RM) $(INSTALLED)
	cd "$(DESTINATION)" && for own in lib/btl-verbs share/btl-verbs; do \
	    [ ! -d $$own ] || rmdir --ignore-fail-on-non-empty $$own || exit; done

deb: setup-deb build
	@rm -rf target/deb
	@$(call lay_out,install,target/deb/debian/btl-verbs/usr)
	packaging/deb $(VERSION)

test-packages: deb
	packaging/check deb
	packaging/check source

demo: setup-demo build
	@$(SUITE) demo

lint: setup
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	shellcheck $(SCRIPTS)

# Type checks only, so it needs the target's C headers and no linker.
check-aarch64: setup-cross
	if [ -d "$$(rustc --print target-libdir --target $(AARCH64))" ] || timeout 120 rustup --quiet target add $(AARCH64); then \
	    BINDGEN_EXTRA_CLANG_ARGS_$(subst -,_,$(AARCH64))='-isystem /usr/aarch64-linux-gnu/include' \
	    $(CARGO) check --locked --package btl-verbs --target $(AARCH64); \
	else echo "NOT TESTED: aarch64, because rustup could not add that target" >&2; fi

unit-test: setup-quick
	$(CARGO) test --locked --workspace --quiet

test-quick: unit-test build
	$(SUITE) --on soft:ib --quick

test: lint check-aarch64 unit-test build-portable
	$(CARGO) test --locked --workspace --quiet --test soft_in_lab --test fabric
	$(SUITE) all

# What cargo-fuzz does, on a stable compiler. Naming the target keeps build scripts uninstrumented.
fuzz: fuzz-settings fuzz-wire

fuzz-%: setup
	mkdir -p target/fuzz/$*
	FUZZ_PART=$* RUSTFLAGS="$(COVERAGE)" $(CARGO) run --quiet --locked --config profile.dev.opt-level=2 --package btl-verbs-fuzz \
	    --features libfuzzer-sys --target "$$(rustc --print host-tuple)" --target-dir target/fuzz -- \
	    -max_total_time=$(FUZZ_SECONDS) -max_len=600 -timeout=10 -verbosity=0 -print_final_stats=1 -artifact_prefix=target/fuzz/ \
	    target/fuzz/$* tools/fuzz/seeds

soak: fuzz build-portable
	SIMULATION_SCHEDULES=200000 SIMULATION_TOPOLOGIES=30000 SIMULATION_FULL_SCALE=1 $(CARGO) test --locked --quiet --lib simulation
	$(SUITE) all --soak $(if $(ROUNDS),--rounds $(ROUNDS))

compare: build-portable
	$(SUITE) compare --on lab:rxe
	$(SUITE) compare --on lab:siw

ifdef HOSTS
bench: setup-demo build
	$(SUITE) bench --on 'hosts:$(HOSTS)'
else
bench: build-portable
	$(SUITE) bench --host 4.1 --on soft:ib
	$(SUITE) bench --host 5.0 --on soft:ib
	$(SUITE) bench --host 4.1 --on lab:rxe
	$(SUITE) bench --host 4.1 --on lab:siw
endif

hardware: setup build
	$(if $(HOSTS),,$(error name two machines with RDMA devices, as in `make hardware HOSTS=a,b`))
	$(SUITE) hardware --hosts '$(HOSTS)'

setup: setup-test

setup-%:
	@tools/setup $*
