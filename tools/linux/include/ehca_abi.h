/* SPDX-License-Identifier: (GPL-2.0-only WITH Linux-syscall-note) OR BSD-3-Clause */
/* What the module tells the provider. */
#ifndef EHCA_ABI_H
#define EHCA_ABI_H

#include <linux/types.h>

#include "ehca.h"

#define EHCA_UVERBS_ABI_VERSION 1

/* The start of a queue's memory. Its rings follow, from the next page. */
struct ehca_queue_page {
	union {
		struct ehca_qp_shadow qp;
		struct ehca_cq_shadow cq;
	};
	/* Set by the module once the device will never serve this queue again. */
	__u32 stopped;
};

struct ehca_ring_info {
	__u32 offset;		/* in the queue's memory */
	__u32 slots;		/* 0 if the queue has no such ring */
	__u32 entry_size;
	__u32 capacity;		/* entries that may be outstanding */
};

/* Follows the response to the creation of a CQ, QP or SRQ, and to the resizing of a CQ. */
struct ehca_queue_info {
	__aligned_u64 memory_key;	/* an offset for mmap */
	__aligned_u64 memory_size;
	__aligned_u64 registers_key;	/* the same, for one page; not for a CQ */
	struct ehca_ring_info primary;	/* sends or completions */
	struct ehca_ring_info receive;
};

/* The response to the creation of an AH is followed by a struct ehca_ud_av. */

#endif
