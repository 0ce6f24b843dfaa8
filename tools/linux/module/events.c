// SPDX-License-Identifier: GPL-2.0-only OR BSD-3-Clause
/* The event queues, the notification queue, and the watch for a server that has died. */

#include <linux/interrupt.h>

#include "ib_ehca.h"

#define EHCA_NEQ_ENTRIES	512
#define EHCA_CLIENT_REREGISTER	0x80

static bool ehca_eq_next(struct ehca_eq *eq, u64 *entry)
{
	const __be64 *ring = eq->ring.cpu;

	*entry = be64_to_cpu(READ_ONCE(ring[eq->slot]));
	if (EHCA_GET(EHCA_EQE_VALID, *entry) != eq->valid)
		return false;
	if (++eq->slot == eq->ring.count * (PAGE_SIZE / sizeof(*ring))) {
		eq->slot = 0;
		eq->valid = !eq->valid;
	}
	return true;
}

static void ehca_cq_event(struct ehca_cq *cq, bool completion)
{
	struct ib_event event = {
		.device = cq->ib.device,
		.element.cq = &cq->ib,
		.event = IB_EVENT_CQ_ERR,
	};

	if (completion) {
		/* Acknowledge the event. Until then the device queues no other for this CQ. */
		ehca_store(ehca_registers(cq->queue) + EHCA_CQX_EP, 0);
		if (cq->ib.comp_handler)
			cq->ib.comp_handler(&cq->ib, cq->ib.cq_context);
	} else if (cq->ib.event_handler) {
		cq->ib.event_handler(&event, cq->ib.cq_context);
	}
}

static void ehca_srq_event(struct ehca_srq *srq, u8 code)
{
	struct ib_event event = {
		.device = srq->ib.device,
		.element.srq = &srq->ib,
		.event = code == EHCA_EVENT_SRQ_LIMIT_REACHED ?
			 IB_EVENT_SRQ_LIMIT_REACHED : IB_EVENT_SRQ_ERR,
	};

	if (srq->ib.event_handler)
		srq->ib.event_handler(&event, srq->ib.srq_context);
}

static void ehca_tell_qp(struct ehca_qp *qp, enum ib_event_type type)
{
	struct ib_event event = { .device = qp->ib.device, .element.qp = &qp->ib, .event = type };

	if (qp->ib.event_handler)
		qp->ib.event_handler(&event, qp->ib.qp_context);
}

static enum ib_event_type ehca_qp_fault(struct ehca_qp *qp)
{
	switch (EHCA_GET(EHCA_QPX_AER_CAUSE, ehca_load(ehca_registers(qp->queue) + EHCA_QPX_AER))) {
	case EHCA_ERROR_CAUSE_INVALID_REQUEST:
		return IB_EVENT_QP_REQ_ERR;
	case EHCA_ERROR_CAUSE_ACCESS_VIOLATION:
		return IB_EVENT_QP_ACCESS_ERR;
	default:
		return IB_EVENT_QP_FATAL;
	}
}

static void ehca_qp_event(struct ehca_qp *qp, u8 code)
{
	switch (code) {
	case EHCA_EVENT_PATH_MIGRATED:
		ehca_tell_qp(qp, IB_EVENT_PATH_MIG);
		break;
	case EHCA_EVENT_COMMUNICATION_ESTABLISHED:
		ehca_tell_qp(qp, IB_EVENT_COMM_EST);
		break;
	case EHCA_EVENT_SQ_DRAINED:
		if (READ_ONCE(qp->report_drain))
			ehca_tell_qp(qp, IB_EVENT_SQ_DRAINED);
		break;
	case EHCA_EVENT_QP_ERROR:
		ehca_tell_qp(qp, ehca_qp_fault(qp));
		fallthrough;
	case EHCA_EVENT_LAST_WQE_REACHED:
		if (qp->ib.srq)
			ehca_tell_qp(qp, IB_EVENT_QP_LAST_WQE_REACHED);
		break;
	}
}

static void ehca_dispatch(struct ehca_dev *dev, u64 entry)
{
	bool completion = EHCA_GET(EHCA_EQE_COMPLETION, entry);
	u32 token = EHCA_GET(EHCA_EQE_TOKEN, entry);
	u8 code = EHCA_GET(EHCA_EQE_CODE, entry);
	struct ehca_table *table = &dev->qps;
	void *object;

	if (completion || code == EHCA_EVENT_CQ_ERROR)
		table = &dev->cqs;
	else if (token >= EHCA_FIRST_SRQ_TOKEN)
		table = &dev->srqs;

	xa_lock(&table->objects);
	object = xa_load(&table->objects, token);
	if (object && table == &dev->cqs)
		ehca_cq_event(object, completion);
	else if (object && table == &dev->srqs)
		ehca_srq_event(object, code);
	else if (object)
		ehca_qp_event(object, code);
	xa_unlock(&table->objects);
}

static irqreturn_t ehca_eq_interrupt(int irq, void *data)
{
	struct ehca_eq *eq = data;
	u64 entry;

	while (ehca_eq_next(eq, &entry))
		ehca_dispatch(eq->dev, entry);
	return IRQ_HANDLED;
}

static void ehca_tell_port(struct ehca_dev *dev, u32 port, enum ib_event_type type)
{
	struct ib_event event = { .device = &dev->ib, .element.port_num = port, .event = type };

	ib_dispatch_event(&event);
}

static void ehca_port_changed(struct ehca_dev *dev, u32 number)
{
	struct ehca_port *old = &dev->ports[number - 1];
	struct ehca_port new;

	if (ehca_read_port(dev, number, &new))
		return;
	if (new.lid != old->lid)
		ehca_tell_port(dev, number, IB_EVENT_LID_CHANGE);
	if (new.gid_prefix != old->gid_prefix)
		ehca_tell_port(dev, number, IB_EVENT_GID_CHANGE);
	if (new.sm_lid != old->sm_lid || new.sm_sl != old->sm_sl)
		ehca_tell_port(dev, number, IB_EVENT_SM_CHANGE);
	if (memcmp(new.pkeys, old->pkeys, sizeof(new.pkeys)))
		ehca_tell_port(dev, number, IB_EVENT_PKEY_CHANGE);
	*old = new;
}

static void ehca_notify(struct ehca_dev *dev, u64 entry)
{
	u32 port = EHCA_GET(EHCA_NEQE_PORT, entry);
	bool flag = EHCA_GET(EHCA_NEQE_FLAG, entry);

	if (!rdma_is_port_valid(&dev->ib, port))
		return;

	switch (EHCA_GET(EHCA_NEQE_CODE, entry)) {
	case EHCA_NOTIFICATION_PORT_AVAILABILITY:
		ehca_tell_port(dev, port, flag ? IB_EVENT_PORT_ACTIVE : IB_EVENT_PORT_ERR);
		break;
	case EHCA_NOTIFICATION_PORT_CONFIGURATION:
		if (flag) {
			/* The change was disruptive. */
			ehca_tell_port(dev, port, IB_EVENT_PORT_ERR);
			ehca_tell_port(dev, port, IB_EVENT_PORT_ACTIVE);
		}
		ehca_port_changed(dev, port);
		break;
	case EHCA_NOTIFICATION_UTILITY_EVENT:
		if (EHCA_GET(EHCA_NEQE_DETAIL, entry) == EHCA_CLIENT_REREGISTER)
			ehca_tell_port(dev, port, IB_EVENT_CLIENT_REREGISTER);
		break;
	}
}

static irqreturn_t ehca_neq_thread(int irq, void *data)
{
	struct ehca_dev *dev = data;
	u64 entry;
	int err;

	while (ehca_eq_next(&dev->neq, &entry))
		ehca_notify(dev, entry);
	/* This enables the next interrupt, and raises one if an entry came meanwhile. */
	err = ehca_call(dev, EHCA_H_RESET_EVENTS, dev->neq.handle, U64_MAX);
	WRITE_ONCE(dev->neq_is_disarmed, err != 0);
	return IRQ_HANDLED;
}

/* Fails every queue, and wakes whoever waits for a completion so that they find out. */
static void ehca_fail_queues(struct ehca_dev *dev)
{
	struct ehca_srq *srq;
	struct ehca_qp *qp;
	struct ehca_cq *cq;
	unsigned long token;

	xa_lock_irq(&dev->srqs.objects);
	xa_for_each(&dev->srqs.objects, token, srq)
		ehca_queue_stop(srq->queue);
	xa_unlock_irq(&dev->srqs.objects);

	xa_lock_irq(&dev->qps.objects);
	xa_for_each(&dev->qps.objects, token, qp) {
		/* With the locks, no post is still under way when the flush begins. */
		spin_lock(&qp->sq_lock);
		spin_lock(&qp->rq_lock);
		ehca_queue_stop(qp->queue);
		spin_unlock(&qp->rq_lock);
		spin_unlock(&qp->sq_lock);
	}
	xa_unlock_irq(&dev->qps.objects);

	/* Handlers may raise softirqs, as in an interrupt. local_bh_enable() runs those. */
	local_bh_disable();
	xa_lock_irq(&dev->cqs.objects);
	xa_for_each(&dev->cqs.objects, token, cq) {
		ehca_queue_stop(cq->queue);
		if (cq->ib.comp_handler)
			cq->ib.comp_handler(&cq->ib, cq->ib.cq_context);
	}
	xa_unlock_irq(&dev->cqs.objects);
	local_bh_enable();
}

static bool ehca_fail_if_gone(struct ehca_dev *dev)
{
	if (ehca_load(dev->bar0 + EHCA_BAR0_MAGIC) == EHCA_PCI_MAGIC)
		return false;
	dev_err(&dev->pci->dev, "the device has stopped answering; is its server running?\n");
	WRITE_ONCE(dev->failed, true);
	ehca_fail_queues(dev);
	return true;
}

/* A server that dies raises no interrupt. */
static void ehca_watch(struct work_struct *work)
{
	struct ehca_dev *dev = container_of(work, struct ehca_dev, watchdog.work);

	if (ehca_fail_if_gone(dev)) {
		ehca_tell_port(dev, 0, IB_EVENT_DEVICE_FATAL);
		return;
	}
	if (READ_ONCE(dev->neq_is_disarmed))
		irq_wake_thread(dev->neq.irq, dev);
	schedule_delayed_work(&dev->watchdog, round_jiffies_relative(HZ));
}

static void ehca_eq_destroy(struct ehca_dev *dev, struct ehca_eq *eq)
{
	if (!ehca_free(dev, eq->handle))
		ehca_buffer_free(dev, &eq->ring);
}

static int ehca_eq_create(struct ehca_dev *dev, struct ehca_eq *eq, u64 controls, u32 entries)
{
	struct ehca_outputs out;
	int err;

	err = ehca_allocate(dev, &out, EQ, controls, entries);
	if (err)
		return err;
	eq->dev = dev;
	eq->handle = out.r4;
	eq->valid = true;
	eq->irq = pci_irq_vector(dev->pci, out.r9);

	err = eq->irq < 0 ? eq->irq : ehca_buffer_alloc(dev, &eq->ring, out.r8);
	if (!err)
		err = ehca_register_pages(dev, eq->handle, EHCA_QUEUE_TYPE_PRIMARY, eq->ring.dma,
					  eq->ring.count);
	if (err)
		ehca_eq_destroy(dev, eq);
	return err;
}

static int ehca_add_vector(struct ehca_dev *dev)
{
	unsigned int index = dev->ib.num_comp_vectors;
	struct ehca_eq *eq = &dev->eqs[index];
	/* One entry for each CQ, and on the first vector one for each QP as well. */
	u32 entries = be32_to_cpu(dev->limits.max_cq) + (index ? 0 : be32_to_cpu(dev->limits.max_qp));
	int err = ehca_eq_create(dev, eq, EHCA_ALLOC_CONTROLS_INTERRUPT_MASK, entries);

	if (err)
		return err;
	err = request_irq(eq->irq, ehca_eq_interrupt, 0, "ehca-events", eq);
	if (err)
		ehca_eq_destroy(dev, eq);
	else
		dev->ib.num_comp_vectors++;
	return err;
}

int ehca_start_events(struct ehca_dev *dev)
{
	/* One for each processor, and enough that a program can always keep two queues apart. */
	int wanted = clamp_t(int, num_online_cpus(), 2, EHCA_MAX_VECTORS);
	int granted = pci_alloc_irq_vectors(dev->pci, 2, 1 + wanted, PCI_IRQ_MSIX);
	int err;

	if (granted < 0)
		return granted;
	err = ehca_eq_create(dev, &dev->neq, EHCA_ALLOC_CONTROLS_NOTIFICATION_QUEUE_MASK,
			     EHCA_NEQ_ENTRIES);
	if (err) {
		pci_free_irq_vectors(dev->pci);
		return err;
	}
	while (!err && dev->ib.num_comp_vectors < granted - 1)
		err = ehca_add_vector(dev);
	if (err)
		ehca_stop_events(dev);
	return err;
}

void ehca_stop_events(struct ehca_dev *dev)
{
	struct ehca_eq *eq;

	for (eq = dev->eqs; eq < dev->eqs + dev->ib.num_comp_vectors; eq++) {
		free_irq(eq->irq, eq);
		ehca_eq_destroy(dev, eq);
	}
	ehca_eq_destroy(dev, &dev->neq);
	pci_free_irq_vectors(dev->pci);
}

/* The core takes these events only while the device is registered. */
int ehca_start_port_events(struct ehca_dev *dev)
{
	int err = request_threaded_irq(dev->neq.irq, NULL, ehca_neq_thread, IRQF_ONESHOT,
				       "ehca-ports", dev);

	if (err)
		return err;
	/* The ports became active during registration. */
	irq_wake_thread(dev->neq.irq, dev);
	INIT_DELAYED_WORK(&dev->watchdog, ehca_watch);
	schedule_delayed_work(&dev->watchdog, 0);
	return 0;
}

void ehca_stop_port_events(struct ehca_dev *dev)
{
	cancel_delayed_work_sync(&dev->watchdog);
	free_irq(dev->neq.irq, dev);
	/* Unregistering waits for clients' sends, which must be flushed if the device has gone. */
	if (!dev->failed)
		ehca_fail_if_gone(dev);
}
