# Builds the programs that use libibverbs and librdmacm directly into $(OUT).
OUT ?= ../../target/c-tests/verbs
CFLAGS := -std=gnu11 -D_GNU_SOURCE -O1 -g -Wall -Wextra -Werror -pthread

all: $(OUT)/conformance $(OUT)/scenarios $(OUT)/routes $(OUT)/drivers

$(OUT)/conformance: conformance.c resources.c transfers.c connections.c
$(OUT)/scenarios: scenarios.c
$(OUT)/routes: routes.c
$(OUT)/drivers: drivers.c

$(OUT)/%: fixture.c fixture.h Makefile
	@mkdir -p $(OUT)
	$(CC) $(CFLAGS) -o $@ $(filter %.c,$^) -libverbs -lrdmacm
