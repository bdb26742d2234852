# Builds the MPI programs into $(OUT), for the Open MPI that $(MPICC) belongs to.
MPICC ?= mpicc
OUT ?= ../../target/c-tests/system
CFLAGS := -std=gnu11 -D_GNU_SOURCE -O2 -g -Wall -Wextra -Werror -pthread -Wl,--as-needed

all: $(patsubst %.c,$(OUT)/%,$(wildcard *.c))

$(OUT)/%: %.c $(wildcard *.h */*.h) Makefile
	@mkdir -p $(OUT)
	$(MPICC) $(CFLAGS) -o $@ $<
