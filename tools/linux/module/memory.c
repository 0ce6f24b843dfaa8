// SPDX-License-Identifier: GPL-2.0-only OR BSD-3-Clause
/* Memory regions and windows. */

#include <rdma/ib_umem.h>

#include "ib_ehca.h"

#define EHCA_ACCESS_FLAGS							\
	(IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE | IB_ACCESS_REMOTE_READ | \
	 IB_ACCESS_REMOTE_ATOMIC | IB_ACCESS_MW_BIND | IB_ZERO_BASED | IB_ACCESS_HUGETLB | \
	 IB_ACCESS_OPTIONAL)

/* For a fast-registration region, length is the maximum number of pages. */
static struct ehca_mr *ehca_mr_create(struct ib_pd *pd, u64 iova, u64 length, int access,
				      u8 page_size)
{
	u64 controls = EHCA_PUT(EHCA_REGION_CONTROLS_ACCESS_WORD, ehca_rights(access)) |
		       EHCA_PUT(EHCA_REGION_CONTROLS_PAGE_SIZE, page_size);
	struct ehca_mr *mr = kzalloc(sizeof(*mr), GFP_KERNEL_ACCOUNT);
	struct ehca_outputs out;
	int err;

	if (!mr)
		return ERR_PTR(-ENOMEM);
	/* r10 is where a direct region starts. */
	err = ehca_allocate(to_ehca(dev, pd->device), &out, MR, 0, iova, length, controls,
			    to_ehca(pd, pd)->number, 0);
	if (err) {
		kfree(mr);
		return ERR_PTR(err);
	}
	mr->handle = out.r4;
	mr->access = access;
	mr->ib.device = pd->device;
	mr->ib.lkey = out.r6;
	mr->ib.rkey = out.r7;
	return mr;
}

static int ehca_dereg_mr(struct ib_mr *ibmr, struct ib_udata *udata)
{
	struct ehca_dev *dev = to_ehca(dev, ibmr->device);
	struct ehca_mr *mr = to_ehca(mr, ibmr);
	/* The device refuses while a window is bound to the region. */
	int err = ehca_free(dev, mr->handle);

	if (err)
		return err;
	if (mr->pages)
		dma_free_coherent(&dev->pci->dev, mr->max_pages * sizeof(*mr->pages), mr->pages,
				  mr->pages_dma);
	ib_umem_release(mr->umem);
	kfree(mr);
	return 0;
}

static struct ib_mr *ehca_get_dma_mr(struct ib_pd *pd, int access)
{
	struct ehca_mr *mr = ehca_mr_create(pd, 0, U64_MAX, access, EHCA_PAGE_SIZE_DIRECT);

	return IS_ERR(mr) ? ERR_CAST(mr) : &mr->ib;
}

static struct ib_mr *ehca_alloc_mr(struct ib_pd *pd, enum ib_mr_type type, u32 max_pages)
{
	struct ehca_mr *mr;

	if (type != IB_MR_TYPE_MEM_REG || !max_pages || max_pages > EHCA_EXTENSION_MAX_FAST_PAGES)
		return ERR_PTR(-EINVAL);
	mr = ehca_mr_create(pd, 0, max_pages, 0, EHCA_PAGE_SIZE_FAST);
	if (IS_ERR(mr))
		return ERR_CAST(mr);
	mr->max_pages = max_pages;
	mr->pages = dma_alloc_coherent(&to_ehca(dev, pd->device)->pci->dev,
				       max_pages * sizeof(*mr->pages), &mr->pages_dma, GFP_KERNEL);
	if (mr->pages)
		return &mr->ib;
	ehca_dereg_mr(&mr->ib, NULL);
	return ERR_PTR(-ENOMEM);
}

static int ehca_add_page(struct ib_mr *ibmr, u64 address)
{
	struct ehca_mr *mr = to_ehca(mr, ibmr);

	if (mr->page_count == mr->max_pages)
		return -ENOMEM;
	mr->pages[mr->page_count++] = cpu_to_be64(address);
	return 0;
}

/* The device reads the list when it comes to the IB_WR_REG_MR that follows. */
static int ehca_map_mr_sg(struct ib_mr *ibmr, struct scatterlist *list, int count,
			  unsigned int *offset)
{
	if (ibmr->page_size != EHCA_PAGE_SIZE)
		return -EINVAL;
	to_ehca(mr, ibmr)->page_count = 0;
	return ib_sg_to_pages(ibmr, list, count, offset, ehca_add_page);
}

static int ehca_register_umem(struct ehca_dev *dev, struct ehca_mr *mr)
{
	size_t left = ib_umem_num_pages(mr->umem);
	struct sg_dma_page_iter iter;
	unsigned int count = 0;
	__be64 *list = NULL;
	int err;

	for_each_sgtable_dma_page(&mr->umem->sgt_append.sgt, &iter, 0) {
		dma_addr_t page = sg_page_iter_dma_address(&iter);

		if (!count)
			list = ehca_lock_block(dev);
		list[count++] = cpu_to_be64(page);
		if (--left && count < EHCA_LIST_ENTRIES)
			continue;

		/* A lone page is passed itself, not in a list. */
		err = ehca_call(dev, EHCA_H_REGISTER_RPAGES, EHCA_QUEUE_TYPE_PRIMARY, mr->handle,
				count == 1 ? page : dev->block_dma, count);
		ehca_unlock_block(dev);
		if (err || !left)
			return err;
		count = 0;
	}
	if (count)
		ehca_unlock_block(dev);
	return -EINVAL;
}

static struct ib_mr *ehca_pin_region(struct ib_pd *pd, u64 start, u64 length, u64 iova, int access)
{
	struct ib_umem *umem = NULL;
	struct ehca_mr *mr;
	int err;

	if (access & ~EHCA_ACCESS_FLAGS)
		return ERR_PTR(-EOPNOTSUPP);
	if (access & IB_ZERO_BASED)
		iova = 0;
	if (offset_in_page(start ^ iova))
		return ERR_PTR(-EINVAL);

	if (length)
		umem = ib_umem_get_va(pd->device, start, length, access);
	if (IS_ERR(umem))
		return ERR_CAST(umem);
	mr = ehca_mr_create(pd, iova, length, access, EHCA_PAGE_SIZE_SIZE_4K);
	if (IS_ERR(mr)) {
		ib_umem_release(umem);
		return ERR_CAST(mr);
	}
	mr->umem = umem;
	mr->start = start;
	mr->iova = iova;
	mr->ib.iova = iova;
	mr->ib.length = length;
	err = umem ? ehca_register_umem(to_ehca(dev, pd->device), mr) : 0;
	if (err) {
		ehca_dereg_mr(&mr->ib, NULL);
		return ERR_PTR(err);
	}
	return &mr->ib;
}

static struct ib_mr *ehca_reg_user_mr(struct ib_pd *pd, u64 start, u64 length, u64 iova,
				      int access, EHCA_DMAH_PARAMETER struct ib_udata *udata)
{
	return ehca_pin_region(pd, start, length, iova, access);
}

/* Keeps the keys if the pinned pages will do. Otherwise the core frees the old region. */
static struct ib_mr *ehca_rereg_user_mr(struct ib_mr *ibmr, int flags, u64 start, u64 length,
					u64 iova, int access, struct ib_pd *pd,
					struct ib_udata *udata)
{
	struct ehca_mr *old = to_ehca(mr, ibmr);
	int err;

	if (!(flags & IB_MR_REREG_PD))
		pd = ibmr->pd;
	if (!(flags & IB_MR_REREG_ACCESS))
		access = old->access;
	if (access & ~EHCA_ACCESS_FLAGS)
		return ERR_PTR(-EOPNOTSUPP);
	if (flags & IB_MR_REREG_TRANS)
		return ehca_pin_region(pd, start, length, iova, access);
	if (!old->umem || (access ^ old->access) & IB_ZERO_BASED)
		return ehca_pin_region(pd, old->start, ibmr->length, old->start, access);
	/* Pages that were pinned for reading may be shared with a file or another process. */
	if (ib_access_writable(access) && !old->umem->writable)
		return ehca_pin_region(pd, old->start, ibmr->length, old->iova, access);

	/* A page list of 0 keeps the pages, but only if the address and length are unchanged. */
	err = ehca_call(to_ehca(dev, pd->device), EHCA_H_REREGISTER_PMR, old->handle, old->iova,
			ibmr->length,
			EHCA_PUT(EHCA_REGION_CONTROLS_ACCESS_WORD, ehca_rights(access)) |
			EHCA_PUT(EHCA_REGION_CONTROLS_PD, to_ehca(pd, pd)->number), 0);
	if (err)
		return ERR_PTR(err);
	old->access = access;
	return NULL;
}

static int ehca_alloc_mw(struct ib_mw *ibmw, struct ib_udata *udata)
{
	struct ehca_outputs out;
	int err;

	err = ehca_allocate(to_ehca(dev, ibmw->device), &out, MW,
			    EHCA_PUT(EHCA_ALLOC_CONTROLS_TYPE_2_WINDOW, ibmw->type == IB_MW_TYPE_2),
			    to_ehca(pd, ibmw->pd)->number);
	if (err)
		return err;
	to_ehca(mw, ibmw)->handle = out.r4;
	ibmw->rkey = out.r7;
	return 0;
}

static int ehca_dealloc_mw(struct ib_mw *ibmw)
{
	return ehca_free(to_ehca(dev, ibmw->device), to_ehca(mw, ibmw)->handle);
}

const struct ib_device_ops ehca_memory_ops = {
	.alloc_mr = ehca_alloc_mr,
	.alloc_mw = ehca_alloc_mw,
	.dealloc_mw = ehca_dealloc_mw,
	.dereg_mr = ehca_dereg_mr,
	.get_dma_mr = ehca_get_dma_mr,
	.map_mr_sg = ehca_map_mr_sg,
	.reg_user_mr = ehca_reg_user_mr,
	.rereg_user_mr = ehca_rereg_user_mr,

	INIT_RDMA_OBJ_SIZE(ib_mw, ehca_mw, ib),
};
