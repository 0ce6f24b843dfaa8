// SPDX-License-Identifier: GPL-2.0-only OR BSD-3-Clause
/* The start of a driver for the emulated eHCA. The tutorial explains it, and how to run it. */

#include <linux/module.h>
#include <linux/pci.h>

#include <ehca.h>

#define EQ_ENTRIES (EHCA_PAGE_SIZE / sizeof(struct ehca_eqe))

struct skeleton {
	struct pci_dev *pci;
	void __iomem *bar0;
	u64 adapter;
	u64 event_queue;
};

/* Registers are big-endian, and take only accesses of 64 bits. */
static u64 skeleton_load(struct skeleton *dev, unsigned int offset)
{
	return swab64(readq(dev->bar0 + offset));
}

static void skeleton_store(struct skeleton *dev, unsigned int offset, u64 value)
{
	writeq(swab64(value), dev->bar0 + offset);
}

/* The store to r3 makes the call. The outputs stay in r4 to r12 until the next one. */
static int skeleton_hypercall(struct skeleton *dev, u64 opcode, u64 r5, u64 r6, u64 r7, u64 r8)
{
	s64 code;

	skeleton_store(dev, EHCA_BAR0_R4, dev->adapter);
	skeleton_store(dev, EHCA_BAR0_R5, r5);
	skeleton_store(dev, EHCA_BAR0_R6, r6);
	skeleton_store(dev, EHCA_BAR0_R7, r7);
	skeleton_store(dev, EHCA_BAR0_R8, r8);
	skeleton_store(dev, EHCA_BAR0_R3, opcode);

	code = skeleton_load(dev, EHCA_BAR0_R3);
	if (code == EHCA_H_SUCCESS || code == EHCA_H_PAGE_REGISTERED)
		return 0;
	dev_err(&dev->pci->dev, "hypercall %#llx returned %lld\n", opcode, code);
	return -EIO;
}

/* A page of zeros that the adapter can reach at *address. It is freed when the driver is unbound. */
static void *skeleton_page(struct skeleton *dev, dma_addr_t *address)
{
	return dmam_alloc_coherent(&dev->pci->dev, EHCA_PAGE_SIZE, address, GFP_KERNEL);
}

static int skeleton_query_port(struct skeleton *dev, u32 port)
{
	dma_addr_t address;
	struct ehca_query_port *block = skeleton_page(dev, &address);
	int err;

	if (!block)
		return -ENOMEM;
	err = skeleton_hypercall(dev, EHCA_H_QUERY_PORT, port, address, 0, 0);
	if (!err)
		dev_info(&dev->pci->dev, "port %u has LID %u\n", port, be32_to_cpu(block->lid));
	return err;
}

static int skeleton_create_event_queue(struct skeleton *dev)
{
	u64 controls = EHCA_PUT(EHCA_ALLOC_CONTROLS_RESOURCE_TYPE, EHCA_RESOURCE_TYPE_EQ);
	dma_addr_t ring;
	int err;

	if (!skeleton_page(dev, &ring))
		return -ENOMEM;
	err = skeleton_hypercall(dev, EHCA_H_ALLOC_RESOURCE, controls, EQ_ENTRIES, 0, 0);
	if (err)
		return err;
	dev->event_queue = skeleton_load(dev, EHCA_BAR0_R4);
	dev_info(&dev->pci->dev, "the event queue has %llu entries\n",
		 skeleton_load(dev, EHCA_BAR0_R7));

	err = skeleton_hypercall(dev, EHCA_H_REGISTER_RPAGES, 0, dev->event_queue, ring, 1);
	if (err)
		skeleton_hypercall(dev, EHCA_H_FREE_RESOURCE, dev->event_queue, 0, 0, 0);
	return err;
}

static int skeleton_probe(struct pci_dev *pci, const struct pci_device_id *id)
{
	struct skeleton *dev = devm_kzalloc(&pci->dev, sizeof(*dev), GFP_KERNEL);
	int err;

	if (!dev)
		return -ENOMEM;
	dev->pci = pci;
	pci_set_drvdata(pci, dev);

	err = pcim_enable_device(pci);
	if (!err)
		err = dma_set_mask_and_coherent(&pci->dev, DMA_BIT_MASK(64));
	if (!err)
		err = pcim_iomap_regions(pci, BIT(0), KBUILD_MODNAME);
	if (err)
		return err;
	dev->bar0 = pcim_iomap_table(pci)[0];
	if (skeleton_load(dev, EHCA_BAR0_MAGIC) != EHCA_PCI_MAGIC)
		return -ENODEV;
	dev->adapter = skeleton_load(dev, EHCA_BAR0_ADAPTER_HANDLE);
	pci_set_master(pci);

	err = skeleton_query_port(dev, 1);
	if (err)
		return err;
	return skeleton_create_event_queue(dev);
}

static void skeleton_remove(struct pci_dev *pci)
{
	struct skeleton *dev = pci_get_drvdata(pci);

	skeleton_hypercall(dev, EHCA_H_FREE_RESOURCE, dev->event_queue, 0, 0, 0);
}

static const struct pci_device_id skeleton_ids[] = {
	{ PCI_DEVICE(EHCA_PCI_VENDOR_ID, EHCA_PCI_DEVICE_ID) },
	{}
};
MODULE_DEVICE_TABLE(pci, skeleton_ids);

static struct pci_driver skeleton_driver = {
	.name = KBUILD_MODNAME,
	.id_table = skeleton_ids,
	.probe = skeleton_probe,
	.remove = skeleton_remove,
};
module_pci_driver(skeleton_driver);

MODULE_DESCRIPTION("The start of a driver for the emulated eHCA");
MODULE_LICENSE("Dual BSD/GPL");
