// SPDX-License-Identifier: GPL-2.0-only OR BSD-3-Clause
/* Probe and removal. */

#include <linux/module.h>

#include "ib_ehca.h"

#define EHCA_FEATURES								\
	(EHCA_FEATURE_FLUSH_COMPLETIONS | EHCA_FEATURE_QP_ACCESS_FLAGS |	\
	 EHCA_FEATURE_SHADOW_DOORBELLS | EHCA_FEATURE_DIRECT_REGIONS |		\
	 EHCA_FEATURE_FAST_REGISTRATION | EHCA_FEATURE_DEEP_READS |		\
	 EHCA_FEATURE_RESIZE_CQ | EHCA_FEATURE_EMPTY_REGIONS |			\
	 EHCA_FEATURE_WIDE_FLOW_LABELS | EHCA_FEATURE_SUBNET_MANAGEMENT |	\
	 (IS_ENABLED(CONFIG_CPU_BIG_ENDIAN) ? 0 : EHCA_FEATURE_LITTLE_ENDIAN_ATOMICS))

static int ehca_negotiate(struct ehca_dev *dev)
{
	struct device *device = &dev->pci->dev;
	u64 magic = ehca_load(dev->bar0 + EHCA_BAR0_MAGIC);
	u64 missing;

	if ((magic ^ EHCA_PCI_MAGIC) & EHCA_BAR0_MAGIC_SIGNATURE_MASK)
		return dev_err_probe(device, -ENODEV, "not an eHCA: its magic is %#llx\n", magic);
	if (magic != EHCA_PCI_MAGIC)
		return dev_err_probe(device, -ENODEV,
				     "the device has contract version %llu; this driver needs %llu\n",
				     EHCA_GET(EHCA_BAR0_MAGIC_VERSION, magic),
				     EHCA_GET(EHCA_BAR0_MAGIC_VERSION, EHCA_PCI_MAGIC));

	/* After a kexec, the previous kernel's queues may still be running. */
	pci_reset_function_locked(dev->pci);

	missing = EHCA_FEATURES & ~ehca_load(dev->bar0 + EHCA_BAR0_FEATURES);
	if (missing)
		return dev_err_probe(device, -ENODEV, "the device lacks extensions %#llx\n", missing);
	ehca_store(dev->bar0 + EHCA_BAR0_FEATURES_ON, EHCA_FEATURES);
	dev->adapter = ehca_load(dev->bar0 + EHCA_BAR0_ADAPTER_HANDLE);
	return 0;
}

/* All of these resources are device-managed, so unbinding the driver releases them. */
static int ehca_attach(struct ehca_dev *dev)
{
	struct pci_dev *pci = dev->pci;
	int err;

	err = pcim_enable_device(pci);
	if (!err)
		err = dma_set_mask_and_coherent(&pci->dev, DMA_BIT_MASK(64));
	if (!err)
		err = pcim_iomap_regions(pci, BIT(0) | BIT(2), KBUILD_MODNAME);
	if (err)
		return err;
	dma_set_max_seg_size(&pci->dev, UINT_MAX);
	dev->bar0 = pcim_iomap_table(pci)[0];
	dev->bar2 = pcim_iomap_table(pci)[2];

	dev->block = dmam_alloc_coherent(&pci->dev, EHCA_PAGE_SIZE, &dev->block_dma, GFP_KERNEL);
	if (!dev->block)
		return -ENOMEM;
	err = ehca_negotiate(dev);
	if (err)
		return err;
	pci_set_master(pci);
	return ehca_read_limits(dev);
}

static int ehca_register(struct ehca_dev *dev)
{
	struct ib_device *ib = &dev->ib;

	ib->node_type = RDMA_NODE_IB_CA;
	ib->node_guid = dev->limits.node_guid;
	ib->phys_port_cnt = min_t(u32, be32_to_cpu(dev->limits.num_ports), EHCA_MAX_PORTS);
	ib->dev.parent = &dev->pci->dev;
	strscpy(ib->node_desc, "Emulated eHCA", sizeof(ib->node_desc));

	ib_set_device_ops(ib, &ehca_cq_ops);
	ib_set_device_ops(ib, &ehca_device_ops);
	ib_set_device_ops(ib, &ehca_mad_ops);
	ib_set_device_ops(ib, &ehca_memory_ops);
	ib_set_device_ops(ib, &ehca_mmap_ops);
	ib_set_device_ops(ib, &ehca_post_ops);
	ib_set_device_ops(ib, &ehca_qp_attr_ops);
	ib_set_device_ops(ib, &ehca_qp_ops);
	return ib_register_device(ib, "ehca%d", &dev->pci->dev);
}

static int ehca_probe(struct pci_dev *pci, const struct pci_device_id *id)
{
	struct ehca_dev *dev = ib_alloc_device(ehca_dev, ib);
	int err;

	if (!dev)
		return -ENOMEM;
	dev->pci = pci;
	pci_set_drvdata(pci, dev);
	mutex_init(&dev->mailbox_lock);
	mutex_init(&dev->block_lock);
	ida_init(&dev->pds);
	xa_init_flags(&dev->cqs.objects, XA_FLAGS_ALLOC | XA_FLAGS_LOCK_IRQ);
	xa_init_flags(&dev->qps.objects, XA_FLAGS_ALLOC | XA_FLAGS_LOCK_IRQ);
	xa_init_flags(&dev->srqs.objects, XA_FLAGS_ALLOC | XA_FLAGS_LOCK_IRQ);

	err = ehca_attach(dev);
	if (!err)
		err = ehca_start_events(dev);
	if (err)
		goto dealloc;
	err = ehca_register(dev);
	if (err)
		goto stop_events;
	err = ehca_start_port_events(dev);
	if (!err)
		return 0;

	ib_unregister_device(&dev->ib);
stop_events:
	ehca_stop_events(dev);
dealloc:
	ib_dealloc_device(&dev->ib);
	return err;
}

static void ehca_remove(struct pci_dev *pci)
{
	struct ehca_dev *dev = pci_get_drvdata(pci);

	ehca_stop_port_events(dev);
	ib_unregister_device(&dev->ib);
	ehca_stop_events(dev);
	WARN_ON(!xa_empty(&dev->cqs.objects) || !xa_empty(&dev->qps.objects) ||
		!xa_empty(&dev->srqs.objects) || !ida_is_empty(&dev->pds));
	ib_dealloc_device(&dev->ib);
}

static const struct pci_device_id ehca_ids[] = {
	{ PCI_DEVICE(EHCA_PCI_VENDOR_ID, EHCA_PCI_DEVICE_ID) },
	{}
};
MODULE_DEVICE_TABLE(pci, ehca_ids);

static struct pci_driver ehca_driver = {
	.name = KBUILD_MODNAME,
	.id_table = ehca_ids,
	.probe = ehca_probe,
	.remove = ehca_remove,
};
module_pci_driver(ehca_driver);

MODULE_DESCRIPTION("InfiniBand driver for the emulated eHCA");
MODULE_LICENSE("Dual BSD/GPL");
