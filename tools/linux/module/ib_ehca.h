/* SPDX-License-Identifier: GPL-2.0-only OR BSD-3-Clause */
/*
 * A driver for the emulated eHCA's PCI function.
 *
 * Control goes through hypercalls in BAR0's mailbox. Data goes through rings and
 * shadow doorbells in ordinary memory. The module never reads the memory of a
 * queue that belongs to a process.
 */
#ifndef IB_EHCA_H
#define IB_EHCA_H

#include <linux/io-64-nonatomic-lo-hi.h>
#include <linux/kref.h>
#include <linux/pci.h>
#include <linux/xarray.h>
#include <rdma/ib_verbs.h>
#include <rdma/uverbs_ioctl.h>

#include "compat.h"

#define VERB(name) IB_##name
#define verb(name) ib_##name
#include "ehca_rings.h"

#define EHCA_LIST_ENTRIES	(EHCA_PAGE_SIZE / sizeof(__be64))
#define EHCA_MAX_PORTS		2
/* The device has 16 event queues, and one is for notifications. */
#define EHCA_MAX_VECTORS	15
#define EHCA_MAX_SGE		32
#define EHCA_MAX_SRQ_SGE	4
/* The space after the header and address vector in a UD send entry of 1 KiB. */
#define EHCA_MAX_INLINE		(1024 - EHCA_WQE_UD_SGE_OFFSET)

/* Events name QPs and SRQs in one space of 25-bit tokens. */
#define EHCA_FIRST_SRQ_TOKEN	BIT(24)
#define EHCA_TOKENS		XA_LIMIT(0, EHCA_FIRST_SRQ_TOKEN - 1)
#define EHCA_SRQ_TOKENS		XA_LIMIT(EHCA_FIRST_SRQ_TOKEN, 2 * EHCA_FIRST_SRQ_TOKEN - 1)

/* Pages that are DMA-mapped one by one, and mapped contiguously for the CPU by vmap(). */
struct ehca_buffer {
	void *cpu;
	struct page **pages;
	dma_addr_t *dma;
	unsigned int count;
};

struct ehca_mapping {
	struct rdma_user_mmap_entry entry;
	struct ehca_queue *queue;
	bool inserted;
};

/*
 * The device's side of a CQ, QP or SRQ. It outlives the verbs object for as long
 * as a process keeps the register page mapped: freeing it would let the device
 * give that page to somebody else.
 */
struct ehca_queue {
	struct kref kref;
	struct ehca_dev *dev;
	u64 handle;			/* 0 if the device's resource is already freed */
	u64 registers;			/* an offset in BAR2 */
	struct ehca_buffer memory;	/* starts with a struct ehca_queue_page */
	struct ehca_queue_info info;
	struct ehca_queue *uses[3];	/* a QP's CQs and SRQ, or a resized CQ's ring */
	struct ehca_mapping memory_map;
	struct ehca_mapping registers_map;
};

struct ehca_eq {
	struct ehca_dev *dev;
	u64 handle;
	struct ehca_buffer ring;
	u32 slot;
	bool valid;	/* the valid bit on this lap */
	int irq;
};

/* What a configuration event can change. */
struct ehca_port {
	u32 lid;
	u32 sm_lid;
	u32 sm_sl;
	__be64 gid_prefix;
	__be16 pkeys[16];
};

/* Verbs objects by the token that the device reports. Event handlers run under the xarray's lock. */
struct ehca_table {
	struct xarray objects;
	u32 next;
};

struct ehca_dev {
	struct ib_device ib;
	struct pci_dev *pci;
	void __iomem *bar0;
	void __iomem *bar2;
	u64 adapter;
	bool failed;

	struct mutex mailbox_lock;	/* one hypercall at a time */
	struct mutex block_lock;	/* taken before mailbox_lock */
	void *block;			/* the control block of a query or a modify */
	dma_addr_t block_dma;

	struct ehca_query_hca limits;
	struct ehca_port ports[EHCA_MAX_PORTS];
	struct ehca_eq eqs[EHCA_MAX_VECTORS];	/* the first also takes QP and SRQ events */
	struct ehca_eq neq;
	bool neq_is_disarmed;		/* H_RESET_EVENTS failed, so the watchdog tries again */
	struct delayed_work watchdog;

	struct ida pds;
	struct ehca_table cqs;
	struct ehca_table qps;
	struct ehca_table srqs;
};

struct ehca_ucontext {
	struct ib_ucontext ib;
};

struct ehca_pd {
	struct ib_pd ib;
	u32 number;
};

struct ehca_ah {
	struct ib_ah ib;
	struct rdma_ah_attr attr;
	struct ehca_ud_av av;
};

struct ehca_mr {
	struct ib_mr ib;
	u64 handle;

	/* A process's region. */
	struct ib_umem *umem;	/* NULL if it is empty */
	u64 start;
	u64 iova;		/* ib.iova is the core's, and is not 0 for a zero-based region */
	int access;

	/* A fast-registration region. */
	__be64 *pages;
	dma_addr_t pages_dma;
	u32 page_count;
	u32 max_pages;
};

struct ehca_mw {
	struct ib_mw ib;
	u64 handle;
};

struct ehca_cq {
	struct ib_cq ib;
	struct ehca_queue *queue;
	u32 token;
	spinlock_t lock;	/* for ring; taken before a work queue's lock */
	struct ehca_cq_ring ring;
	struct mutex resize_lock;
};

struct ehca_srq {
	struct ib_srq ib;
	struct ehca_queue *queue;
	u32 token;
	u32 number;
	spinlock_t lock;	/* for rq */
	struct ehca_wq rq;
};

struct ehca_qp {
	struct ib_qp ib;
	struct ehca_queue *queue;
	u32 token;
	u32 number;		/* the device's, which for QP0 and QP1 is not 0 or 1 */
	struct ib_qp_cap cap;
	enum ib_sig_type signalling;

	struct mutex modify_lock;	/* held to change the next three */
	enum ib_qp_state state;		/* as last set; the device may have failed it since */
	u32 qkey;
	bool report_drain;

	spinlock_t sq_lock;	/* for sq */
	struct ehca_wq sq;
	spinlock_t rq_lock;	/* for rq */
	struct ehca_wq rq;
};

#define to_ehca(kind, object) container_of(object, struct ehca_##kind, ib)

static inline u64 ehca_load(const void __iomem *address)
{
	return be64_to_cpu((__force __be64)__raw_readq(address));
}

static inline void ehca_store(void __iomem *address, u64 value)
{
	/* The device may read memory as a result of this store. */
	dma_wmb();
	__raw_writeq((__force u64)cpu_to_be64(value), address);
}

static inline void __iomem *ehca_registers(const struct ehca_queue *queue)
{
	return queue->dev->bar2 + queue->registers;
}

static inline u32 ehca_rights(int access)
{
	return (access & IB_ACCESS_LOCAL_WRITE ? EHCA_RIGHTS_LOCAL_WRITE : 0) |
	       (access & IB_ACCESS_REMOTE_WRITE ? EHCA_RIGHTS_REMOTE_WRITE : 0) |
	       (access & IB_ACCESS_REMOTE_READ ? EHCA_RIGHTS_REMOTE_READ : 0) |
	       (access & IB_ACCESS_REMOTE_ATOMIC ? EHCA_RIGHTS_REMOTE_ATOMIC : 0) |
	       (access & IB_ACCESS_MW_BIND ? EHCA_RIGHTS_BIND : 0);
}

/* hypercall.c */

/* The outputs of H_ALLOC_RESOURCE, by register. */
struct ehca_outputs {
	u64 r4, r5, r6, r7, r8, r9, r10;
};

int ehca_hypercall(struct ehca_dev *dev, u64 opcode, const u64 *args, size_t count,
		   struct ehca_outputs *outputs);

/* The arguments are r5 onwards. */
#define ehca_call_for(dev, opcode, outputs, ...) ({				\
	const u64 args_[] = { __VA_ARGS__ };					\
	ehca_hypercall(dev, opcode, args_, ARRAY_SIZE(args_), outputs);		\
})
#define ehca_call(dev, opcode, ...) ehca_call_for(dev, opcode, NULL, __VA_ARGS__)
#define ehca_allocate(dev, outputs, type, controls, ...)			\
	ehca_call_for(dev, EHCA_H_ALLOC_RESOURCE, outputs,			\
		      EHCA_RESOURCE_TYPE_##type | (controls), __VA_ARGS__)

void *ehca_lock_block(struct ehca_dev *dev) __acquires(&dev->block_lock);
void ehca_unlock_block(struct ehca_dev *dev) __releases(&dev->block_lock);
bool ehca_is_gone(struct ehca_dev *dev);
int ehca_free(struct ehca_dev *dev, u64 handle);

/* queue.c */
int ehca_buffer_alloc(struct ehca_dev *dev, struct ehca_buffer *buffer, unsigned int count);
void ehca_buffer_free(struct ehca_dev *dev, struct ehca_buffer *buffer);
int ehca_register_pages(struct ehca_dev *dev, u64 handle, u8 type, const dma_addr_t *pages,
			unsigned int count);
struct ehca_queue *ehca_queue_create(struct ehca_dev *dev, u64 handle, u64 registers,
				     const struct ehca_queue_info *info);
struct ehca_queue *ehca_queue_create_unshadowed(struct ehca_dev *dev, u64 handle, u64 registers,
						const struct ehca_queue_info *info);
void ehca_queue_use(struct ehca_queue *queue, unsigned int index, struct ehca_queue *other);
int ehca_queue_export(struct ehca_queue *queue, struct ib_udata *udata, bool registers);
void ehca_queue_stop(struct ehca_queue *queue);
void ehca_queue_withdraw(struct ehca_queue *queue);
void ehca_queue_destroy(struct ehca_queue *queue);
int ehca_table_reserve(struct ehca_table *table, struct xa_limit limit, u32 *token);
void ehca_table_fill(struct ehca_table *table, u32 token, void *object);
extern const struct ib_device_ops ehca_mmap_ops;

/* events.c */
int ehca_start_events(struct ehca_dev *dev);
void ehca_stop_events(struct ehca_dev *dev);
int ehca_start_port_events(struct ehca_dev *dev);
void ehca_stop_port_events(struct ehca_dev *dev);

/* device.c */
int ehca_read_limits(struct ehca_dev *dev);
int ehca_read_port(struct ehca_dev *dev, u32 number, struct ehca_port *port);
extern const struct ib_device_ops ehca_device_ops;

/* qp.c, qp_attr.c */
int ehca_set_word(struct ehca_queue *queue, u64 mask, size_t offset, u32 value);
#define ehca_set_attribute(queue, bit, member, value)				\
	ehca_set_word(queue, EHCA_QP_MASK_##bit,				\
		      offsetof(struct ehca_modify_qp_control_block, member), value)
void ehca_qp_forget_work(struct ehca_qp *qp);
extern const struct ib_device_ops ehca_qp_ops;
extern const struct ib_device_ops ehca_qp_attr_ops;

extern const struct ib_device_ops ehca_cq_ops;
extern const struct ib_device_ops ehca_mad_ops;
extern const struct ib_device_ops ehca_memory_ops;
extern const struct ib_device_ops ehca_post_ops;

#endif
