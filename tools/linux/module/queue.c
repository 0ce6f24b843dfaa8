// SPDX-License-Identifier: GPL-2.0-only OR BSD-3-Clause
/* The memory and the register page of a queue, and their mappings into a process. */

#include <linux/mm.h>
#include <linux/vmalloc.h>

#include "ib_ehca.h"

static_assert(PAGE_SIZE == EHCA_PAGE_SIZE, "a larger page would expose other queues' registers");

void ehca_buffer_free(struct ehca_dev *dev, struct ehca_buffer *buffer)
{
	vunmap(buffer->cpu);
	while (buffer->count--) {
		dma_unmap_page(&dev->pci->dev, buffer->dma[buffer->count], PAGE_SIZE,
			       DMA_BIDIRECTIONAL);
		/* A process that still maps the page holds its own reference. */
		put_page(buffer->pages[buffer->count]);
	}
	kvfree(buffer->pages);
	kvfree(buffer->dma);
	*buffer = (struct ehca_buffer) {};
}

int ehca_buffer_alloc(struct ehca_dev *dev, struct ehca_buffer *buffer, unsigned int count)
{
	struct device *device = &dev->pci->dev;

	buffer->pages = kvcalloc(count, sizeof(*buffer->pages), GFP_KERNEL_ACCOUNT);
	buffer->dma = kvcalloc(count, sizeof(*buffer->dma), GFP_KERNEL_ACCOUNT);
	if (!buffer->pages || !buffer->dma)
		goto fail;

	while (buffer->count < count) {
		struct page *page = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_NOWARN |
					       __GFP_RETRY_MAYFAIL);
		dma_addr_t dma;

		if (!page)
			goto fail;
		dma = dma_map_page(device, page, 0, PAGE_SIZE, DMA_BIDIRECTIONAL);
		if (dma_mapping_error(device, dma)) {
			put_page(page);
			goto fail;
		}
		buffer->pages[buffer->count] = page;
		buffer->dma[buffer->count++] = dma;
		/*
		 * Rings are never synced, so one in a bounce buffer cannot work. Behind an
		 * IOMMU dma_need_sync() may be true too, but a whole page is never bounced.
		 */
		if (!device_iommu_mapped(device) && dma_need_sync(device, dma))
			goto fail;
	}

	buffer->cpu = vmap(buffer->pages, count, VM_MAP, PAGE_KERNEL);
	if (buffer->cpu)
		return 0;
fail:
	ehca_buffer_free(dev, buffer);
	return -ENOMEM;
}

int ehca_register_pages(struct ehca_dev *dev, u64 handle, u8 type, const dma_addr_t *pages,
			unsigned int count)
{
	int err = 0;

	while (count && !err) {
		unsigned int i, batch = min_t(unsigned int, count, EHCA_LIST_ENTRIES);
		__be64 *list = ehca_lock_block(dev);

		for (i = 0; i < batch; i++)
			list[i] = cpu_to_be64(pages[i]);
		/* A lone page is passed itself, not in a list. */
		err = ehca_call(dev, EHCA_H_REGISTER_RPAGES, type, handle,
				batch == 1 ? pages[0] : dev->block_dma, batch);
		ehca_unlock_block(dev);
		pages += batch;
		count -= batch;
	}
	return err;
}

static void ehca_queue_put(struct ehca_queue *queue);

static void ehca_queue_release(struct kref *kref)
{
	struct ehca_queue *queue = container_of(kref, struct ehca_queue, kref);
	struct ehca_dev *dev = queue->dev;
	unsigned int i;

	if (queue->handle && ehca_free(dev, queue->handle))
		dev_err(&dev->pci->dev, "the device kept a queue, so its memory is lost\n");
	else
		ehca_buffer_free(dev, &queue->memory);
	for (i = 0; i < ARRAY_SIZE(queue->uses); i++)
		if (queue->uses[i])
			ehca_queue_put(queue->uses[i]);
	kfree(queue);
}

static void ehca_queue_put(struct ehca_queue *queue)
{
	kref_put(&queue->kref, ehca_queue_release);
}

static unsigned int ehca_ring_pages(const struct ehca_ring_info *ring)
{
	return (u64)ring->slots * ring->entry_size / PAGE_SIZE;
}

/* Takes over a resource fresh from H_ALLOC_RESOURCE, and gives it the rings in info. */
struct ehca_queue *ehca_queue_create_unshadowed(struct ehca_dev *dev, u64 handle, u64 registers,
						const struct ehca_queue_info *info)
{
	unsigned int primary = ehca_ring_pages(&info->primary);
	unsigned int receive = ehca_ring_pages(&info->receive);
	struct ehca_queue *queue;
	const dma_addr_t *pages;
	int err;

	queue = kzalloc(sizeof(*queue), GFP_KERNEL_ACCOUNT);
	if (!queue) {
		ehca_free(dev, handle);
		return ERR_PTR(-ENOMEM);
	}
	kref_init(&queue->kref);
	queue->dev = dev;
	queue->handle = handle;
	queue->registers = registers;
	queue->info = *info;
	queue->info.primary.offset = PAGE_SIZE;
	queue->info.receive.offset = (1 + primary) * PAGE_SIZE;
	queue->info.memory_size = (1 + primary + receive) * PAGE_SIZE;

	err = ehca_buffer_alloc(dev, &queue->memory, 1 + primary + receive);
	pages = queue->memory.dma;
	if (!err)
		err = ehca_register_pages(dev, handle, EHCA_QUEUE_TYPE_PRIMARY, pages + 1, primary);
	if (!err)
		err = ehca_register_pages(dev, handle, EHCA_QUEUE_TYPE_RECEIVE,
					  pages + 1 + primary, receive);
	if (err) {
		ehca_queue_put(queue);
		return ERR_PTR(err);
	}
	return queue;
}

/* The same, and the queue's first page becomes its shadow. */
struct ehca_queue *ehca_queue_create(struct ehca_dev *dev, u64 handle, u64 registers,
				     const struct ehca_queue_info *info)
{
	struct ehca_queue *queue = ehca_queue_create_unshadowed(dev, handle, registers, info);
	int err;

	if (IS_ERR(queue))
		return queue;
	err = ehca_register_pages(dev, handle, EHCA_QUEUE_TYPE_SHADOW, queue->memory.dma, 1);
	if (!err)
		return queue;
	ehca_queue_put(queue);
	return ERR_PTR(err);
}

/* Holds a reference to another queue until this one is released. */
void ehca_queue_use(struct ehca_queue *queue, unsigned int index, struct ehca_queue *other)
{
	kref_get(&other->kref);
	queue->uses[index] = other;
}

static int ehca_offer(struct ehca_queue *queue, struct ib_ucontext *context,
		      struct ehca_mapping *mapping, size_t size, u64 *key)
{
	int err;

	mapping->queue = queue;
	err = rdma_user_mmap_entry_insert(context, &mapping->entry, size);
	if (err)
		return err;
	kref_get(&queue->kref);
	mapping->inserted = true;
	*key = rdma_user_mmap_get_offset(&mapping->entry);
	return 0;
}

/* Lets the context that is creating the queue map it, and no other. */
int ehca_queue_export(struct ehca_queue *queue, struct ib_udata *udata, bool registers)
{
	struct ehca_ucontext *context = rdma_udata_to_drv_context(udata, struct ehca_ucontext, ib);
	struct ehca_queue_info *info = &queue->info;
	int err;

	if (udata->outlen < sizeof(*info))
		return -EINVAL;
	err = ehca_offer(queue, &context->ib, &queue->memory_map, info->memory_size,
			 &info->memory_key);
	if (!err && registers)
		err = ehca_offer(queue, &context->ib, &queue->registers_map, PAGE_SIZE,
				 &info->registers_key);
	return err ?: ib_copy_to_udata(udata, info, sizeof(*info));
}

/* Makes posting and polling fail, since neither enters the kernel to find out. */
void ehca_queue_stop(struct ehca_queue *queue)
{
	struct ehca_queue_page *page = queue->memory.cpu;

	WRITE_ONCE(page->stopped, 1);
}

/* Undoes ehca_queue_export(). Mappings that exist stay. */
void ehca_queue_withdraw(struct ehca_queue *queue)
{
	if (queue->memory_map.inserted)
		rdma_user_mmap_entry_remove(&queue->memory_map.entry);
	if (queue->registers_map.inserted)
		rdma_user_mmap_entry_remove(&queue->registers_map.entry);
}

void ehca_queue_destroy(struct ehca_queue *queue)
{
	ehca_queue_stop(queue);
	ehca_queue_withdraw(queue);
	ehca_queue_put(queue);
}

static int ehca_map_memory(struct ehca_buffer *memory, struct vm_area_struct *vma)
{
	unsigned long count = memory->count;

	return vm_insert_pages(vma, vma->vm_start, memory->pages, &count);
}

static int ehca_mmap(struct ib_ucontext *context, struct vm_area_struct *vma)
{
	struct rdma_user_mmap_entry *entry;
	struct ehca_mapping *mapping;
	struct ehca_queue *queue;
	phys_addr_t bar2;
	int err;

	/* This also requires a shared mapping of exactly the entry's size. */
	entry = rdma_user_mmap_entry_get(context, vma);
	if (!entry)
		return -EINVAL;
	mapping = container_of(entry, struct ehca_mapping, entry);
	queue = mapping->queue;
	bar2 = pci_resource_start(queue->dev->pci, 2);

	if (mapping == &queue->memory_map)
		err = ehca_map_memory(&queue->memory, vma);
	else
		err = rdma_user_mmap_io(context, vma, PHYS_PFN(bar2 + queue->registers), PAGE_SIZE,
					pgprot_noncached(vma->vm_page_prot), entry);
	rdma_user_mmap_entry_put(entry);
	return err;
}

static void ehca_mmap_free(struct rdma_user_mmap_entry *entry)
{
	ehca_queue_put(container_of(entry, struct ehca_mapping, entry)->queue);
}

/* Lets the device be removed while contexts are open. The core unmaps the register pages. */
static void ehca_disassociate_ucontext(struct ib_ucontext *context)
{
}

/* Tokens are not reused soon, so that a late event finds nothing. */
int ehca_table_reserve(struct ehca_table *table, struct xa_limit limit, u32 *token)
{
	int err = xa_alloc_cyclic_irq(&table->objects, token, NULL, limit, &table->next,
				      GFP_KERNEL);

	return min(err, 0);
}

/* Cannot fail, since the token is reserved. */
void ehca_table_fill(struct ehca_table *table, u32 token, void *object)
{
	xa_store_irq(&table->objects, token, object, GFP_KERNEL);
}

const struct ib_device_ops ehca_mmap_ops = {
	.disassociate_ucontext = ehca_disassociate_ucontext,
	.mmap = ehca_mmap,
	.mmap_free = ehca_mmap_free,
};
