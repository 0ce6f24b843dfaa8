// SPDX-License-Identifier: GPL-2.0-only OR BSD-3-Clause
/* The mailbox in BAR0. Every access traps, so only the registers in use are touched. */

#include "ib_ehca.h"

static int ehca_errno(s64 code)
{
	switch (code) {
	case EHCA_H_SUCCESS:
	case EHCA_H_PAGE_REGISTERED:
		return 0;
	case EHCA_H_HARDWARE:	/* also all ones, from a device that has gone */
		return -EIO;
	case EHCA_H_BUSY:
	case EHCA_H_RESOURCE:
	case EHCA_H_LONG_BUSY_ORDER_1_MSEC ... EHCA_H_LONG_BUSY_ORDER_100_SEC:
		return -EBUSY;
	case EHCA_H_CONSTRAINED:
	case EHCA_H_NO_MEM:
	case EHCA_H_MCG_FULL:
	case EHCA_H_NOT_ENOUGH_RESOURCES:
		return -ENOMEM;
	default:
		return -EINVAL;
	}
}

int ehca_hypercall(struct ehca_dev *dev, u64 opcode, const u64 *args, size_t count,
		   struct ehca_outputs *outputs)
{
	s64 code;
	size_t i;

	if (READ_ONCE(dev->failed))
		return -EIO;

	mutex_lock(&dev->mailbox_lock);
	ehca_store(dev->bar0 + EHCA_BAR0_R4, dev->adapter);
	for (i = 0; i < count; i++)
		ehca_store(dev->bar0 + EHCA_BAR0_R5 + i * sizeof(u64), args[i]);
	ehca_store(dev->bar0 + EHCA_BAR0_R3, opcode);
	for (i = 0; outputs && i < sizeof(*outputs) / sizeof(u64); i++)
		((u64 *)outputs)[i] = ehca_load(dev->bar0 + EHCA_BAR0_R4 + i * sizeof(u64));
	/* Read last: if the device goes while we read the outputs, this reports it. */
	code = ehca_load(dev->bar0 + EHCA_BAR0_R3);
	mutex_unlock(&dev->mailbox_lock);

	if (code < 0)
		dev_dbg(&dev->pci->dev, "hypercall %#llx returned %lld\n", opcode, code);
	/* The caller may now read the control block. */
	dma_rmb();
	return ehca_errno(code);
}

/* Returns the control block, cleared. Its address for the device is dev->block_dma. */
void *ehca_lock_block(struct ehca_dev *dev)
{
	mutex_lock(&dev->block_lock);
	return memset(dev->block, 0, EHCA_PAGE_SIZE);
}

void ehca_unlock_block(struct ehca_dev *dev)
{
	mutex_unlock(&dev->block_lock);
}

/* H_HARDWARE does not prove it, since a working device may return that too. */
bool ehca_is_gone(struct ehca_dev *dev)
{
	return READ_ONCE(dev->failed) || ehca_load(dev->bar0 + EHCA_BAR0_MAGIC) != EHCA_PCI_MAGIC;
}

/* Once this succeeds, the device no longer touches the resource's memory. */
int ehca_free(struct ehca_dev *dev, u64 handle)
{
	/* r6 = 1 lets a failed CQ be freed. Other resources ignore it. */
	int err = ehca_call(dev, EHCA_H_FREE_RESOURCE, handle, 1);

	return err && ehca_is_gone(dev) ? 0 : err;
}
