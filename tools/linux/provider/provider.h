/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/*
 * The rdma-core provider for the emulated eHCA. Control verbs go to the module.
 * Posting, polling and arming use only memory that the module has mapped.
 */
#ifndef EHCA_PROVIDER_H
#define EHCA_PROVIDER_H

#include <endian.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include <infiniband/driver.h>

/* What ehca_rings.h takes from the kernel. */
#define VERB(name) IBV_##name
#define verb(name) ibv_##name
#define __iomem
#define cpu_to_be32 htobe32
#define cpu_to_be64 htobe64
#define be16_to_cpu be16toh
#define be32_to_cpu be32toh
#define be64_to_cpu be64toh
#define READ_ONCE(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define WRITE_ONCE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELAXED)
#define smp_store_release(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
#define writeq(value, address) (*(volatile uint64_t *)(address) = (value))
#define dma_rmb() __atomic_thread_fence(__ATOMIC_ACQUIRE)
#define dma_wmb() __atomic_thread_fence(__ATOMIC_RELEASE)
#ifdef __x86_64__
/* The compiler's fence is a locked instruction, which TCG runs unlocked on a single vCPU. */
#define mb() __asm__ volatile("mfence" ::: "memory")
#else
#define mb() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#endif

#include "ehca_rings.h"

/* An optional argument that libibverbs' commands have taken since private ABI 57, 59 or 64. */
#if IBVERBS_PABI_VERSION >= 57
#define NULL_SINCE_57 , NULL
#else
#define NULL_SINCE_57
#endif
#if IBVERBS_PABI_VERSION >= 59
#define NULL_SINCE_59 , NULL
#else
#define NULL_SINCE_59
#endif
#if IBVERBS_PABI_VERSION >= 64
#define NULL_SINCE_64 , NULL
#else
#define NULL_SINCE_64
#endif

/* The device's queue pair numbers are below this. */
#define EHCA_QP_NUMBERS 65536

struct ehca_context {
	struct verbs_context verbs;
	struct ehca_qp **qps;	/* by number */
};

/* What the module mapped for a CQ, QP or SRQ. */
struct ehca_queue {
	struct ehca_queue_page *page;
	size_t size;
	void *registers;
};

struct ehca_ah {
	struct ibv_ah ah;
	struct ehca_ud_av av;
};

struct ehca_cq {
	struct verbs_cq verbs;
	struct ehca_queue queue;
	struct ehca_queue resized;	/* holds the ring once the queue has been resized */
	pthread_spinlock_t lock;	/* for ring; taken before an SRQ's */
	struct ehca_cq_ring ring;

	/* Between ibv_start_poll and ibv_end_poll. Other verbs may use the ring meanwhile. */
	pthread_spinlock_t batch_lock;
	struct ibv_wc current;
};

struct ehca_srq {
	struct ibv_srq srq;
	struct ehca_queue queue;
	pthread_spinlock_t lock;
	struct ehca_wq rq;
};

struct ehca_qp {
	struct verbs_qp verbs;
	struct ehca_queue queue;
	uint32_t qkey;
	uint32_t max_inline;
	pthread_spinlock_t sq_lock;
	struct ehca_wq sq;
	pthread_spinlock_t rq_lock;
	struct ehca_wq rq;

	/* Between ibv_wr_start and ibv_wr_complete. */
	struct {
		uint32_t first_slot;
		uint32_t first_head;
		struct ehca_wqe_header *wqe;
		int error;
	} batch;
};

#define to_context(object) container_of(object, struct ehca_context, verbs.context)
#define to_ah(object) container_of(object, struct ehca_ah, ah)
#define to_cq(object) container_of(object, struct ehca_cq, verbs.cq)
#define to_srq(object) container_of(object, struct ehca_srq, srq)
#define to_qp(object) container_of(object, struct ehca_qp, verbs.qp)

/* A response from the kernel, with the module's part. */
#define EHCA_RESPONSE(core) struct { struct core verbs; struct ehca_queue_info info; }

/* The end of a constructor: the object, or NULL with errno set and the object freed. */
static inline void *ehca_made(void *object, int err)
{
	if (!err)
		return object;
	free(object);
	errno = err;
	return NULL;
}

/* The end of a destructor: frees the object unless err is set, and returns err. */
static inline int ehca_gone(void *object, int err)
{
	if (!err)
		free(object);
	return err;
}

int ehca_map_queue(struct ibv_context *context, const struct ehca_queue_info *info,
		   bool registers, struct ehca_queue *queue);
void ehca_unmap_queue(struct ehca_queue *queue);
void ehca_set_builders(struct ibv_qp_ex *qp);

extern const struct verbs_context_ops ehca_cq_ops;
extern const struct verbs_context_ops ehca_post_ops;
extern const struct verbs_context_ops ehca_qp_ops;

#endif
