// SPDX-License-Identifier: GPL-2.0-only OR BSD-3-Clause
/* The adapter, its ports, and the objects that need nothing from the device. */

#include <rdma/ib_mad.h>

#include "ib_ehca.h"

int ehca_read_limits(struct ehca_dev *dev)
{
	struct ehca_query_hca *block = ehca_lock_block(dev);
	int err = ehca_call(dev, EHCA_H_QUERY_HCA, dev->block_dma);

	dev->limits = *block;
	ehca_unlock_block(dev);
	return err;
}

static int ehca_query_device(struct ib_device *ibdev, struct ib_device_attr *attr,
			     struct ib_udata *udata)
{
	struct ehca_dev *dev = to_ehca(dev, ibdev);
	const struct ehca_query_hca *hca = &dev->limits;

	if (READ_ONCE(dev->failed))
		return -EIO;

	*attr = (struct ib_device_attr) {
		.fw_ver = EHCA_GET(EHCA_BAR0_MAGIC_VERSION, EHCA_PCI_MAGIC) << 32,
		.sys_image_guid = hca->node_guid,
		.vendor_id = be32_to_cpu(hca->vendor_id) >> 8,
		.vendor_part_id = be32_to_cpu(hca->vendor_part_id) >> 16,
		.hw_ver = be32_to_cpu(hca->hw_ver),
		.device_cap_flags = IB_DEVICE_AUTO_PATH_MIG | IB_DEVICE_PORT_ACTIVE_EVENT |
				    IB_DEVICE_SYS_IMAGE_GUID | IB_DEVICE_RC_RNR_NAK_GEN |
				    IB_DEVICE_MEM_WINDOW | IB_DEVICE_MEM_WINDOW_TYPE_2B |
				    IB_DEVICE_MEM_MGT_EXTENSIONS,
		.max_fast_reg_page_list_len = EHCA_EXTENSION_MAX_FAST_PAGES,
		.max_mr_size = be64_to_cpu(hca->max_mr_size),
		.page_size_cap = SZ_4K,
		.max_pd = be32_to_cpu(hca->max_pd),
		.max_ah = be32_to_cpu(hca->max_ah),
		.max_mr = be32_to_cpu(hca->max_mr),
		.max_mw = be32_to_cpu(hca->max_mw),
		.max_cq = be32_to_cpu(hca->max_cq),
		.max_cqe = be32_to_cpu(hca->max_cqe),
		.max_qp = be32_to_cpu(hca->max_qp),
		.max_qp_wr = be32_to_cpu(hca->max_wqes_wq),
		.max_send_sge = EHCA_MAX_SGE,
		.max_recv_sge = EHCA_MAX_SGE,
		.max_sge_rd = EHCA_MAX_SGE,
		.max_qp_rd_atom = be32_to_cpu(hca->max_rr_qp),
		.max_qp_init_rd_atom = be32_to_cpu(hca->max_act_wqs_qp),
		.max_res_rd_atom = be32_to_cpu(hca->max_rr_hca),
		.atomic_cap = IB_ATOMIC_HCA,
		.max_srq = be32_to_cpu(hca->max_shared_rq),
		.max_srq_wr = be32_to_cpu(hca->max_wqes_wq),
		.max_srq_sge = EHCA_MAX_SRQ_SGE,
		.max_mcast_grp = be32_to_cpu(hca->max_mcast_grp),
		.max_mcast_qp_attach = be32_to_cpu(hca->max_mcast_qp_attach),
		.max_total_mcast_qp_attach = be32_to_cpu(hca->max_total_mcast_qp_attach),
		.max_pkeys = ARRAY_SIZE(dev->ports[0].pkeys),
		.local_ca_ack_delay = be32_to_cpu(hca->local_ca_ack_delay),
	};
	return 0;
}

/* Fills the control block, which the caller has locked. */
static int ehca_fetch_port(struct ehca_dev *dev, u32 port)
{
	return ehca_call(dev, EHCA_H_QUERY_PORT, port, dev->block_dma);
}

int ehca_read_port(struct ehca_dev *dev, u32 number, struct ehca_port *port)
{
	struct ehca_query_port *block = ehca_lock_block(dev);
	int err = ehca_fetch_port(dev, number);

	port->lid = be32_to_cpu(block->lid);
	port->sm_lid = be32_to_cpu(block->sm_lid);
	port->sm_sl = be32_to_cpu(block->sm_sl);
	port->gid_prefix = block->gid_prefix;
	memcpy(port->pkeys, block->pkey_entries, sizeof(port->pkeys));
	ehca_unlock_block(dev);
	return err;
}

static int ehca_query_port(struct ib_device *ibdev, u32 port, struct ib_port_attr *attr)
{
	struct ehca_dev *dev = to_ehca(dev, ibdev);
	struct ehca_query_port *block = ehca_lock_block(dev);
	int err = ehca_fetch_port(dev, port);

	attr->state = be32_to_cpu(block->state);
	attr->phys_state = be32_to_cpu(block->phys_pstate);
	attr->active_width = be32_to_cpu(block->phys_width);
	attr->active_speed = (u8)be32_to_cpu(block->phys_speed);
	attr->max_mtu = be32_to_cpu(block->max_mtu);
	attr->active_mtu = attr->max_mtu;
	attr->max_msg_sz = min_t(u64, be64_to_cpu(block->max_msg_sz), SZ_2G) ?: SZ_2G;
	attr->max_vl_num = be32_to_cpu(block->vl_cap);
	attr->gid_tbl_len = be32_to_cpu(block->gid_tbl_len);
	attr->pkey_tbl_len = be32_to_cpu(block->pkey_tbl_len);
	attr->port_cap_flags = be32_to_cpu(block->capability_mask);
	attr->bad_pkey_cntr = be32_to_cpu(block->bad_pkey_cntr);
	attr->qkey_viol_cntr = be32_to_cpu(block->qkey_viol_cntr);
	attr->lid = be32_to_cpu(block->lid);
	attr->lmc = be32_to_cpu(block->lmc);
	attr->sm_lid = be32_to_cpu(block->sm_lid);
	attr->sm_sl = be32_to_cpu(block->sm_sl);
	attr->subnet_timeout = be32_to_cpu(block->subnet_timeout);
	attr->init_type_reply = be32_to_cpu(block->init_type_reply);
	ehca_unlock_block(dev);
	return err;
}

static int ehca_modify_port(struct ib_device *ibdev, u32 port, int mask,
			    struct ib_port_modify *modify)
{
	const u32 changeable = EHCA_PORT_CAPABILITY_SM | EHCA_PORT_CAPABILITY_LED_INFO_SUP |
		EHCA_PORT_CAPABILITY_CM_SUP | EHCA_PORT_CAPABILITY_SNMP_TUNNEL_SUP |
		EHCA_PORT_CAPABILITY_DEVICE_MGMT_SUP | EHCA_PORT_CAPABILITY_VENDOR_CLASS_SUP;
	struct ehca_dev *dev = to_ehca(dev, ibdev);
	struct ehca_query_port *block;
	u64 word;
	int err;

	if (mask & ~IB_PORT_RESET_QKEY_CNTR ||
	    (modify->set_port_cap_mask | modify->clr_port_cap_mask) & ~changeable)
		return -EOPNOTSUPP;

	block = ehca_lock_block(dev);
	err = ehca_fetch_port(dev, port);
	word = be32_to_cpu(block->capability_mask) & changeable;
	word = (word | modify->set_port_cap_mask) & ~modify->clr_port_cap_mask;
	word |= mask ? EHCA_MODIFY_PORT_RESET_QKEY_COUNTER_MASK : 0;
	if (!err)
		err = ehca_call(dev, EHCA_H_MODIFY_PORT, port, word);
	ehca_unlock_block(dev);
	return err;
}

static int ehca_query_pkey(struct ib_device *ibdev, u32 number, u16 index, u16 *pkey)
{
	struct ehca_port port;
	int err;

	if (index >= ARRAY_SIZE(port.pkeys))
		return -EINVAL;
	err = ehca_read_port(to_ehca(dev, ibdev), number, &port);
	*pkey = be16_to_cpu(port.pkeys[index]);
	return err;
}

static int ehca_query_gid(struct ib_device *ibdev, u32 port, int index, union ib_gid *gid)
{
	struct ehca_dev *dev = to_ehca(dev, ibdev);
	struct ehca_query_port *block;
	int err;

	if (index < 0 || index >= ARRAY_SIZE(block->guid_entries))
		return -EINVAL;
	block = ehca_lock_block(dev);
	err = ehca_fetch_port(dev, port);
	gid->global.subnet_prefix = block->gid_prefix;
	gid->global.interface_id = block->guid_entries[index];
	ehca_unlock_block(dev);
	return err;
}

static int ehca_get_port_immutable(struct ib_device *ibdev, u32 port,
				   struct ib_port_immutable *immutable)
{
	struct ehca_dev *dev = to_ehca(dev, ibdev);
	struct ib_port_attr attr = {};
	int err = ehca_query_port(ibdev, port, &attr);

	immutable->core_cap_flags = RDMA_CORE_PORT_IBA_IB;
	immutable->max_mad_size = IB_MGMT_MAD_SIZE;
	immutable->pkey_tbl_len = attr.pkey_tbl_len;
	immutable->gid_tbl_len = attr.gid_tbl_len;
	return err ?: ehca_read_port(dev, port, &dev->ports[port - 1]);
}

static void ehca_get_dev_fw_str(struct ib_device *ibdev, char *text)
{
	snprintf(text, IB_FW_VERSION_NAME_MAX, "%llu.0.0", ibdev->attrs.fw_ver >> 32);
}

/* ibstat shows these two. */
static ssize_t hca_type_show(struct device *device, struct device_attribute *attr, char *text)
{
	return sysfs_emit(text, "eHCA\n");
}
static DEVICE_ATTR_RO(hca_type);

static ssize_t hw_rev_show(struct device *device, struct device_attribute *attr, char *text)
{
	return sysfs_emit(text, "%#x\n", container_of(device, struct ib_device, dev)->attrs.hw_ver);
}
static DEVICE_ATTR_RO(hw_rev);

static struct attribute *ehca_attributes[] = { &dev_attr_hca_type.attr, &dev_attr_hw_rev.attr, NULL };
static const struct attribute_group ehca_attribute_group = { .attrs = ehca_attributes };

static int ehca_alloc_ucontext(struct ib_ucontext *context, struct ib_udata *udata)
{
	return READ_ONCE(to_ehca(dev, context->device)->failed) ? -EIO : 0;
}

static void ehca_dealloc_ucontext(struct ib_ucontext *context)
{
}

/* To the device a protection domain is only a number that must match. */
static int ehca_alloc_pd(struct ib_pd *ibpd, struct ib_udata *udata)
{
	struct ehca_dev *dev = to_ehca(dev, ibpd->device);
	int number = ida_alloc_range(&dev->pds, 1, dev->ib.attrs.max_pd, GFP_KERNEL);

	if (number < 0)
		return -ENOMEM;
	to_ehca(pd, ibpd)->number = number;
	return 0;
}

static int ehca_dealloc_pd(struct ib_pd *ibpd, struct ib_udata *udata)
{
	ida_free(&to_ehca(dev, ibpd->device)->pds, to_ehca(pd, ibpd)->number);
	return 0;
}

static int ehca_create_ah(struct ib_ah *ibah, struct rdma_ah_init_attr *init,
			  struct ib_udata *udata)
{
	const struct rdma_ah_attr *attr = init->ah_attr;
	const struct ib_global_route *grh = rdma_ah_read_grh(attr);
	struct ehca_ah *ah = to_ehca(ah, ibah);
	struct ehca_ud_av *av = &ah->av;

	if (rdma_ah_get_sl(attr) > 15 || (udata && udata->outlen < sizeof(*av)))
		return -EINVAL;

	ah->attr = *attr;
	/* Only the core holds a reference to sgid_attr, so our copy must not keep it. */
	ah->attr.grh.sgid_attr = NULL;

	av->sl = rdma_ah_get_sl(attr);
	av->dlid = cpu_to_be16(rdma_ah_get_dlid(attr));
	av->slid_path_bits = rdma_ah_get_path_bits(attr);
	av->pmtu = EHCA_MTU_BYTES_4096;
	if (rdma_ah_get_ah_flags(attr) & IB_AH_GRH) {
		av->lnh = EHCA_WQE_LNH_GRH | EHCA_WQE_LNH_WIRE_GRH;
		av->grh_word_0 = cpu_to_be64(EHCA_PUT(EHCA_QPEDX_PHH_TRAFFIC_CLASS, grh->traffic_class) |
					     EHCA_PUT(EHCA_QPEDX_PHH_FLOW_LABEL, grh->flow_label) |
					     EHCA_PUT(EHCA_QPEDX_PHH_HOP_LIMIT, grh->hop_limit));
		av->grh_word_1 = grh->sgid_attr->gid.global.subnet_prefix;
		av->grh_word_2 = grh->sgid_attr->gid.global.interface_id;
		av->grh_word_3 = grh->dgid.global.subnet_prefix;
		av->grh_word_4 = grh->dgid.global.interface_id;
	}
	return udata ? ib_copy_to_udata(udata, av, sizeof(*av)) : 0;
}

/* The MAD layer needs this to send SA queries and to match their replies. */
static int ehca_query_ah(struct ib_ah *ibah, struct rdma_ah_attr *attr)
{
	*attr = to_ehca(ah, ibah)->attr;
	return 0;
}

static int ehca_destroy_ah(struct ib_ah *ibah, u32 flags)
{
	return 0;
}

const struct ib_device_ops ehca_device_ops = {
	.owner = THIS_MODULE,
	/* Linux has no id for this driver. The provider matches on the PCI id. */
	.driver_id = RDMA_DRIVER_UNKNOWN,
	.uverbs_abi_ver = EHCA_UVERBS_ABI_VERSION,
	.device_group = &ehca_attribute_group,

	.alloc_pd = ehca_alloc_pd,
	.alloc_ucontext = ehca_alloc_ucontext,
	.create_ah = ehca_create_ah,
	.create_user_ah = ehca_create_ah,
	.dealloc_pd = ehca_dealloc_pd,
	.dealloc_ucontext = ehca_dealloc_ucontext,
	.destroy_ah = ehca_destroy_ah,
	.get_dev_fw_str = ehca_get_dev_fw_str,
	.get_port_immutable = ehca_get_port_immutable,
	.modify_port = ehca_modify_port,
	.query_ah = ehca_query_ah,
	.query_device = ehca_query_device,
	.query_gid = ehca_query_gid,
	.query_pkey = ehca_query_pkey,
	.query_port = ehca_query_port,

	INIT_RDMA_OBJ_SIZE(ib_ah, ehca_ah, ib),
	INIT_RDMA_OBJ_SIZE(ib_pd, ehca_pd, ib),
	INIT_RDMA_OBJ_SIZE(ib_ucontext, ehca_ucontext, ib),
};
