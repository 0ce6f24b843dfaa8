// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* The device, the context, and the objects that have no ring. */

#include <stdio.h>
#include <sys/mman.h>

#include "provider.h"

static void *ehca_map(struct ibv_context *context, size_t size, uint64_t key)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, context->cmd_fd, key);

	if (memory == MAP_FAILED)
		return NULL;
	/* A child that held the register page would keep the queue from being freed. */
	madvise(memory, size, MADV_DONTFORK);
	return memory;
}

int ehca_map_queue(struct ibv_context *context, const struct ehca_queue_info *info,
		   bool registers, struct ehca_queue *queue)
{
	queue->size = info->memory_size;
	queue->page = ehca_map(context, queue->size, info->memory_key);
	if (!queue->page)
		return errno;
	if (registers) {
		queue->registers = ehca_map(context, EHCA_PAGE_SIZE, info->registers_key);
		if (!queue->registers) {
			int err = errno;

			munmap(queue->page, queue->size);
			return err;
		}
	}
	return 0;
}

void ehca_unmap_queue(struct ehca_queue *queue)
{
	if (queue->page)
		munmap(queue->page, queue->size);
	if (queue->registers)
		munmap(queue->registers, EHCA_PAGE_SIZE);
}

static int ehca_query_device(struct ibv_context *context,
			     const struct ibv_query_device_ex_input *input,
			     struct ibv_device_attr_ex *attr, size_t attr_size)
{
	struct ib_uverbs_ex_query_device_resp response;
	size_t size = sizeof(response);
	int err = ibv_cmd_query_device_any(context, input, attr, attr_size, &response, &size);

	if (!err)
		snprintf(attr->orig_attr.fw_ver, sizeof(attr->orig_attr.fw_ver), "%u.0.0",
			 (unsigned int)(response.base.fw_ver >> 32));
	return err;
}

static int ehca_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr)
{
	struct ibv_query_port command;

	return ibv_cmd_query_port(context, port, attr, &command, sizeof(command));
}

static struct ibv_pd *ehca_alloc_pd(struct ibv_context *context)
{
	struct ibv_pd *pd = calloc(1, sizeof(*pd));
	struct ib_uverbs_alloc_pd_resp response;
	struct ibv_alloc_pd command;

	if (!pd)
		return NULL;
	return ehca_made(pd, ibv_cmd_alloc_pd(context, pd, &command, sizeof(command), &response,
					      sizeof(response)));
}

static int ehca_dealloc_pd(struct ibv_pd *pd)
{
	return ehca_gone(pd, ibv_cmd_dealloc_pd(pd));
}

static struct ibv_mr *ehca_reg_mr(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
				  int access)
{
	struct verbs_mr *mr = calloc(1, sizeof(*mr));
	struct ib_uverbs_reg_mr_resp response;
	struct ibv_reg_mr command;

	if (!mr)
		return NULL;
	return ehca_made(mr, ibv_cmd_reg_mr(pd, address, length, iova, access, mr, &command,
					    sizeof(command), &response, sizeof(response)));
}

static int ehca_rereg_mr(struct verbs_mr *mr, int flags, struct ibv_pd *pd, void *address,
			 size_t length, int access)
{
	struct ib_uverbs_rereg_mr_resp response;
	struct ibv_rereg_mr command;

	return ibv_cmd_rereg_mr(mr, flags, address, length, (uintptr_t)address, access, pd,
				&command, sizeof(command), &response, sizeof(response));
}

static int ehca_dereg_mr(struct verbs_mr *mr)
{
	return ehca_gone(mr, ibv_cmd_dereg_mr(mr));
}

static struct ibv_mw *ehca_alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	struct ibv_mw *mw = calloc(1, sizeof(*mw));
	struct ib_uverbs_alloc_mw_resp response;
	struct ibv_alloc_mw command;

	if (!mw)
		return NULL;
	return ehca_made(mw, ibv_cmd_alloc_mw(pd, type, mw, &command, sizeof(command), &response,
					      sizeof(response)));
}

static int ehca_dealloc_mw(struct ibv_mw *mw)
{
	return ehca_gone(mw, ibv_cmd_dealloc_mw(mw));
}

static struct ibv_ah *ehca_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	struct ehca_ah *ah = calloc(1, sizeof(*ah));
	struct {
		struct ib_uverbs_create_ah_resp verbs;
		char av[sizeof(struct ehca_ud_av)];	/* follows at once, unaligned */
	} response = {};
	int err;

	if (!ah)
		return NULL;
	err = ibv_cmd_create_ah(pd, &ah->ah, attr, &response.verbs, sizeof(response));
	memcpy(&ah->av, response.av, sizeof(ah->av));
	return ehca_made(ah, err);
}

static int ehca_destroy_ah(struct ibv_ah *ah)
{
	return ehca_gone(to_ah(ah), ibv_cmd_destroy_ah(ah));
}

static void ehca_free_context(struct ibv_context *ibv_context)
{
	struct ehca_context *context = to_context(ibv_context);

	verbs_uninit_context(&context->verbs);
	free(context->qps);
	free(context);
}

static const struct verbs_context_ops ehca_context_ops = {
	.alloc_mw = ehca_alloc_mw,
	.alloc_pd = ehca_alloc_pd,
	.create_ah = ehca_create_ah,
	.dealloc_mw = ehca_dealloc_mw,
	.dealloc_pd = ehca_dealloc_pd,
	.dereg_mr = ehca_dereg_mr,
	.destroy_ah = ehca_destroy_ah,
	.free_context = ehca_free_context,
	.query_device_ex = ehca_query_device,
	.query_port = ehca_query_port,
	.reg_mr = ehca_reg_mr,
	.rereg_mr = ehca_rereg_mr,
};

static struct verbs_context *ehca_alloc_context(struct ibv_device *device, int fd, void *data)
{
	struct ib_uverbs_get_context_resp response;
	struct ibv_get_context command;
	struct ehca_context *context;

	context = verbs_init_and_alloc_context(device, fd, context, verbs, RDMA_DRIVER_UNKNOWN);
	if (!context)
		return NULL;
	/* Pages of the table that hold no queue pair are never touched. */
	context->qps = calloc(EHCA_QP_NUMBERS, sizeof(*context->qps));
	if (!context->qps ||
	    ibv_cmd_get_context(&context->verbs, &command, sizeof(command) NULL_SINCE_57, &response,
				sizeof(response))) {
		ehca_free_context(&context->verbs.context);
		return NULL;
	}
	verbs_set_ops(&context->verbs, &ehca_context_ops);
	verbs_set_ops(&context->verbs, &ehca_cq_ops);
	verbs_set_ops(&context->verbs, &ehca_post_ops);
	verbs_set_ops(&context->verbs, &ehca_qp_ops);
	return &context->verbs;
}

static struct verbs_device *ehca_alloc_device(struct verbs_sysfs_dev *sysfs)
{
	return calloc(1, sizeof(struct verbs_device));
}

static void ehca_free_device(struct verbs_device *device)
{
	free(device);
}

static const struct verbs_match_ent ehca_ids[] = {
	VERBS_PCI_MATCH(EHCA_PCI_VENDOR_ID, EHCA_PCI_DEVICE_ID, NULL),
	{},
};

static const struct verbs_device_ops ehca_device_ops = {
	.name = "ehca",
	.match_min_abi_version = EHCA_UVERBS_ABI_VERSION,
	.match_max_abi_version = EHCA_UVERBS_ABI_VERSION,
	.match_table = ehca_ids,
	.alloc_device = ehca_alloc_device,
	.uninit_device = ehca_free_device,
	.alloc_context = ehca_alloc_context,
};

static __attribute__((constructor)) void ehca_register(void)
{
	verbs_register_driver(&ehca_device_ops);
}
