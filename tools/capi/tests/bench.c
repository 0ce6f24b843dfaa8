/* The connected bench, with faults and packets. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "ehca_sim.h"

static struct ehca_sim_completion run(struct ehca_sim_side *side, struct ehca_sim_work work)
{
	struct ehca_sim_completion done;

	assert(ehca_sim_post(side, &work) == 0);
	assert(ehca_sim_wait(side, &done) == 0);
	assert(done.id == work.id);
	return done;
}

static void a_lost_write_is_sent_again_with_the_poked_flow_label(void)
{
	struct ehca_sim_bench *bench = ehca_sim_bench_new(EHCA_SERVICE_TYPE_RC, true);
	struct ehca_sim_side *a = bench->a, *b = bench->b;
	struct ehca_sim_watcher *watcher = ehca_sim_watcher_new(bench->subnet);
	struct ehca_sim_fault loss = {
		.action = EHCA_SIM_DROP, .adapter = a->adapter, .qp = a->qp, .kind = EHCA_SIM_WRITE, .nth = 1,
	};
	struct ehca_sim_work write = {
		.operation = EHCA_OPERATION_RDMA_WRITE, .id = 7, .length = 6, .remote_offset = 100,
	};
	int64_t fault = ehca_sim_inject(bench->subnet, &loss);
	struct ehca_sim_packet lost, again, ack;

	ehca_sim_store(a->adapter, EHCA_SIM_BAR2, a->qp_page + EHCA_QPEDX_PHH,
		       EHCA_PUT(EHCA_QPEDX_PHH_FLOW_LABEL, 0xbeef) | EHCA_PUT(EHCA_QPEDX_PHH_HOP_LIMIT, 9));
	memcpy(a->buffer, "hello", 6);
	assert(run(a, write).status == EHCA_STATUS_SUCCESS);
	assert(strcmp((char *)b->buffer + 100, "hello") == 0);
	assert(ehca_sim_fired(bench->subnet, fault) == 1);

	assert(ehca_sim_next_packet(watcher, &lost) == 1 && ehca_sim_next_packet(watcher, &again) == 1);
	assert(ehca_sim_next_packet(watcher, &ack) == 1 && ehca_sim_next_packet(watcher, &ack) == 0);
	assert(again.kind == EHCA_SIM_WRITE && again.psn == lost.psn && again.time_ns > lost.time_ns);
	assert(again.address == b->address + 100 && again.rkey == b->rkey && again.dma_length == 6);
	assert(again.source_qp == a->qp && again.destination_qp == b->qp && again.length == 6);
	assert(again.has_grh && again.flow_label == 0xbeef && again.hop_limit == 9);
	assert(again.first && again.last && again.slid == 2 && again.dlid == 4 && again.pkey == 0xffff);
	assert(ack.kind == EHCA_SIM_ACKNOWLEDGE && ack.syndrome == EHCA_SIM_ACK);

	write.remote_offset = b->size;
	assert(run(a, write).status != EHCA_STATUS_SUCCESS);
	assert(ehca_sim_next_packet(watcher, &again) == 1 && ehca_sim_next_packet(watcher, &ack) == 1);
	assert(ack.syndrome == EHCA_SIM_NAK_ACCESS);
	ehca_sim_watcher_free(watcher);
	ehca_sim_bench_free(bench);
}

static void reads_and_atomics_reach_the_other_buffer(void)
{
	struct ehca_sim_bench *bench = ehca_sim_bench_new(EHCA_SERVICE_TYPE_RC, false);
	struct ehca_sim_work work = { .operation = EHCA_OPERATION_FETCH_ADD, .length = 8, .operand = 5 };
	uint64_t *here = (uint64_t *)bench->a->buffer, *there = (uint64_t *)bench->b->buffer;

	run(bench->a, work);
	work = (struct ehca_sim_work){
		.operation = EHCA_OPERATION_COMP_SWAP, .length = 8, .compare = 5, .operand = 9,
	};
	run(bench->a, work);
	work = (struct ehca_sim_work){ .operation = EHCA_OPERATION_RDMA_READ, .length = 8, .offset = 8 };
	assert(run(bench->a, work).operation == EHCA_OPERATION_RDMA_READ);
	assert(here[0] != 0 && *there != here[0] && here[1] == *there);
	ehca_sim_bench_free(bench);
}

/* The capture holds a header of 24 bytes, and then 16 of pcap and 16 of ERF before the packet. */
static void a_captured_datagram_can_be_injected_again(void)
{
	struct ehca_sim_bench *bench = ehca_sim_bench_new(EHCA_SERVICE_TYPE_UD, false);
	struct ehca_sim_work receive = { .operation = EHCA_OPERATION_RECV, .length = 64 };
	struct ehca_sim_completion done;
	unsigned char bytes[200];
	FILE *file;

	assert(ehca_sim_capture(bench->subnet, "packets.pcap") == 0);
	memcpy(bench->a->buffer, "12345678", 8);
	run(bench->a, (struct ehca_sim_work){ .operation = EHCA_OPERATION_SEND, .length = 8 });
	assert(ehca_sim_end_capture(bench->subnet) == 0);
	assert((file = fopen("packets.pcap", "rb")) && fread(bytes, 1, sizeof(bytes), file) >= 56 + 42);
	fclose(file);

	assert(ehca_sim_post(bench->b, &receive) == 0);
	ehca_sim_inject_packet(bench->subnet, bytes + 56, 42);
	assert(ehca_sim_wait(bench->b, &done) == 0 && done.length == 48);
	assert(memcmp(bench->b->buffer + 40, "12345678", 8) == 0);
	ehca_sim_bench_free(bench);
}

static void refusals_have_reasons(void)
{
	struct ehca_sim_bench *bench = ehca_sim_bench_new(EHCA_SERVICE_TYPE_UC, false);
	struct ehca_sim_fault fault = { .action = EHCA_SIM_FAIL_HYPERCALL, .code = EHCA_H_BUSY };
	struct ehca_sim_completion done;
	uint64_t r[9] = { 0 };

	assert(ehca_sim_inject(bench->subnet, &fault) > 0);
	assert(ehca_sim_hypercall(bench->a->adapter, EHCA_H_QUERY_HCA, r) == EHCA_H_BUSY);
	ehca_sim_clear_faults(bench->subnet);
	assert(ehca_sim_hypercall(bench->a->adapter, EHCA_H_QUERY_HCA, r) != EHCA_H_BUSY);

	fault = (struct ehca_sim_fault){ .action = EHCA_SIM_DROP, .rate = 2 };
	assert(ehca_sim_inject(bench->subnet, &fault) == -1 && strstr(ehca_sim_error(), "from 0 to 1"));
	fault = (struct ehca_sim_fault){ .action = EHCA_SIM_DROP, .kind = 99 };
	assert(ehca_sim_inject(bench->subnet, &fault) == -1 && strstr(ehca_sim_error(), "ehca_sim_kind"));
	assert(ehca_sim_post(bench->a, &(struct ehca_sim_work){ .operation = 0x180 }) == -1);
	assert(ehca_sim_wait(bench->a, &done) == -1 && strstr(ehca_sim_error(), "timed out"));
	assert(ehca_sim_capture(bench->subnet, "none/packets.pcap") == -1);
	assert(!ehca_sim_bench_new(EHCA_SERVICE_TYPE_RD, false) && strstr(ehca_sim_error(), "RC, UC or UD"));
	ehca_sim_bench_free(bench);
}

int main(void)
{
	a_lost_write_is_sent_again_with_the_poked_flow_label();
	reads_and_atomics_reach_the_other_buffer();
	a_captured_datagram_can_be_injected_again();
	refusals_have_reasons();
	return 0;
}
