// SPDX-License-Identifier: GPL-2.0-only OR BSD-3-Clause
/* The management agents, which are in the firmware. */

#include <rdma/ib_mad.h>

#include "ib_ehca.h"

/*
 * The firmware answers what comes over the link by itself. This is for a directed route to
 * the port itself, and for the counters in sysfs. The core offers it every other datagram too.
 */
static int ehca_process_mad(struct ib_device *ibdev, int flags, u32 port, const struct ib_wc *wc,
			    const struct ib_grh *grh, const struct ib_mad *in, struct ib_mad *out,
			    size_t *out_size, u16 *out_pkey_index)
{
	struct ehca_dev *dev = to_ehca(dev, ibdev);
	u8 class = in->mad_hdr.mgmt_class, method = in->mad_hdr.method;
	struct ehca_outputs outputs;
	struct ib_mad *block;
	int err;

	if (class != IB_MGMT_CLASS_SUBN_DIRECTED_ROUTE && class != IB_MGMT_CLASS_PERF_MGMT)
		return IB_MAD_RESULT_SUCCESS;
	if (method != IB_MGMT_METHOD_GET && method != IB_MGMT_METHOD_SET)
		return IB_MAD_RESULT_SUCCESS;

	block = ehca_lock_block(dev);
	*block = *in;
	err = ehca_call_for(dev, EHCA_H_PROCESS_MAD, &outputs, port, dev->block_dma);
	*out = *block;
	ehca_unlock_block(dev);
	if (err)
		return err;

	switch (outputs.r4) {
	case EHCA_MAD_VERDICT_ANSWERED:
		return IB_MAD_RESULT_SUCCESS | IB_MAD_RESULT_REPLY;
	case EHCA_MAD_VERDICT_DROPPED:
		return IB_MAD_RESULT_SUCCESS | IB_MAD_RESULT_CONSUMED;
	default:
		return IB_MAD_RESULT_SUCCESS;
	}
}

const struct ib_device_ops ehca_mad_ops = {
	.process_mad = ehca_process_mad,
};
