/* Verbs that need the header of rdma-core 65. */
#include "rig.h"

int main(void)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_buf *buffer;
	uint64_t speed;

	CHECK(!ibv_query_port_speed(context, 1, &speed) && speed == 200);
	CHECK(ibv_query_port_speed(context, 257, &speed) == EINVAL);
	char *start = ibv_alloc_buf(pd, BUFFER, &buffer);
	REFUSED(ibv_reg_buf_mr(pd, buffer, start + 1, BUFFER, 0), EINVAL);
	REFUSED(ibv_reg_buf_mr(ibv_alloc_pd(context), buffer, start, 1, 0), EINVAL);
	struct ibv_mr_init_attr init = {
		.length = 8, .access = ALL_ACCESS, .addr = start + 8, .iova = 8, .buf = buffer,
		.comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA | IBV_REG_MR_MASK_BUF,
	};
	struct ibv_mr *mr = ibv_reg_mr_ex(pd, &init);
	CHECK(mr && mr->addr == start + 8 && mr->length == 8 && !ibv_dereg_mr(mr));
	init.iova++;
	REFUSED(ibv_reg_mr_ex(pd, &init), EINVAL);
	init.comp_mask = IBV_REG_MR_MASK_FD;
	REFUSED(ibv_reg_mr_ex(pd, &init), EOPNOTSUPP);
	ibv_free_buf(buffer);

	/* The emulator has never heard of these. */
	REFUSED(ibv_create_comp_cntr(context, &(struct ibv_comp_cntr_init_attr){ 0 }), EOPNOTSUPP);
	CHECK(ibv_query_comp_cntr_caps(context, &(struct ibv_comp_cntr_caps){ 0 }) == EOPNOTSUPP);
	puts("passed");
	return 0;
}
