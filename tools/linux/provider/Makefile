# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
#
#     make install RDMA_CORE=/path/to/rdma-core
#
# RDMA_CORE is rdma-core's source, version 44 or later, for the private headers that no package
# ships. It must have the private ABI of the installed libibverbs.
# The public headers must be those of the installed libibverbs: its structures grow between versions.

LIBIBVERBS ?= -libverbs
LIBDIR ?= /usr/lib/$(shell $(CC) -print-multiarch)/libibverbs
CFLAGS ?= -O2 -g

# The folder `private` remembers its source, so later commands need no RDMA_CORE.
settings := $(if $(RDMA_CORE),$(RDMA_CORE),private)/CMakeLists.txt
abi := $(shell sed -n 's/^set.IBVERBS_PABI_VERSION "\([0-9]*\)".*/\1/p' "$(settings)" 2>/dev/null)
provider := libehca-rdmav$(abi).so
sources := context.c cq.c post.c qp.c

$(provider): $(sources) $(wildcard *.h ../include/*.h) private/abi-$(abi)
	$(CC) -std=gnu11 -Wall -fPIC -fvisibility=hidden -fno-strict-aliasing -shared \
		-DIBVERBS_PABI_VERSION=$(abi) -I. -I../include -isystem private \
		$(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -o $@ $(sources) $(LIBIBVERBS)

private/abi-$(abi):
	@test -n "$(abi)" -a -f "$(RDMA_CORE)/libibverbs/driver.h" || \
		{ echo "Set RDMA_CORE to rdma-core's source folder." >&2; exit 1; }
	rm -rf private
	mkdir -p private/infiniband private/kernel-abi
	cp -R $(foreach name,CMakeLists.txt ccan util kernel-headers/rdma,"$(RDMA_CORE)"/$(name)) private
	cp $(foreach name,cmd_ioctl driver kern-abi,"$(RDMA_CORE)"/libibverbs/$(name).h) private/infiniband
	python3 "$(RDMA_CORE)"/buildlib/make_abi_structs.py \
		private/rdma/ib_user_verbs.h private/kernel-abi/ib_user_verbs.h
	touch $@

install: $(provider)
	install -D -m 644 $(provider) $(DESTDIR)$(LIBDIR)/$(provider)
	install -d $(DESTDIR)/etc/libibverbs.d
	echo 'driver ehca' >$(DESTDIR)/etc/libibverbs.d/ehca.driver

clean:
	rm -rf libehca-rdmav*.so private

.PHONY: install clean
