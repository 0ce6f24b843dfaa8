/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/*
 * Emulated eHCAs inside a C unit test. Link with -lehca_capi.
 *
 * Nothing moves until the test settles or advances the subnet, so every run is the same.
 * A function that gives int gives 0, or -1 with the reason in ehca_sim_error().
 * Pointers must be valid and not null, unless a comment says otherwise.
 */
#ifndef EHCA_SIM_H
#define EHCA_SIM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ehca.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ehca_sim_subnet;
struct ehca_sim_adapter;

/* The bar arguments. Any other value reads as all ones and ignores stores. */
#define EHCA_SIM_BAR0 0 /* the mailbox and its neighbours */
#define EHCA_SIM_BAR2 2 /* register pages */

/* Why this thread's last call failed. The text lasts until its next failure. */
const char *ehca_sim_error(void);

struct ehca_sim_subnet *ehca_sim_subnet_new(void);
/* Its adapters stay usable until they are freed. Null is ignored. */
void ehca_sim_subnet_free(struct ehca_sim_subnet *subnet);

/* Does all the work that needs no time to pass. */
void ehca_sim_settle(struct ehca_sim_subnet *subnet);
/* Settles, and lets virtual time pass, firing timers in order. */
void ehca_sim_advance(struct ehca_sim_subnet *subnet, uint64_t nanoseconds);
/* Does one bounded round of work, and says whether there is more. */
bool ehca_sim_step(struct ehca_sim_subnet *subnet);
/* When strict, an adapter's first mistake halts it: hypercalls give H_HARDWARE until reset. */
void ehca_sim_set_strict(struct ehca_sim_subnet *subnet, bool strict);
/* Writes what `ehca status` prints. Like snprintf, it gives the whole length, and size may be 0. */
size_t ehca_sim_status(struct ehca_sim_subnet *subnet, char *text, size_t size);

/* Strict, and also reports what hardware would punish only sometimes. Those reports halt nothing. */
void ehca_sim_set_conformance(struct ehca_sim_subnet *subnet, bool on);
/* How many different mistakes that mode has found. */
size_t ehca_sim_findings(struct ehca_sim_subnet *subnet);
/* Writes them, and what the drivers have used, as ehca_sim_status does. */
size_t ehca_sim_conformance(struct ehca_sim_subnet *subnet, char *text, size_t size);

/* A new adapter with no memory, or null. */
struct ehca_sim_adapter *ehca_sim_adapter_new(struct ehca_sim_subnet *subnet);
/* Null is ignored. */
void ehca_sim_adapter_free(struct ehca_sim_adapter *adapter);
/* Frees every resource. Maps stay. */
void ehca_sim_reset(struct ehca_sim_adapter *adapter);
int ehca_sim_set_link(struct ehca_sim_adapter *adapter, uint8_t port, bool up);

/* Lets the adapter reach the caller's memory at a DMA address, until it is unmapped or freed. */
int ehca_sim_map(struct ehca_sim_adapter *adapter, uint64_t address, void *memory, size_t size);
/* Removes every map that lies wholly in the range. */
int ehca_sim_unmap(struct ehca_sim_adapter *adapter, uint64_t address, uint64_t size);

/* registers holds r4 to r12, before and after. Gives r3. */
int64_t ehca_sim_hypercall(struct ehca_sim_adapter *adapter, uint64_t opcode, uint64_t registers[9]);

/* A whole register, with its value in the CPU's byte order. */
uint64_t ehca_sim_load(struct ehca_sim_adapter *adapter, int bar, uint64_t offset);
void ehca_sim_store(struct ehca_sim_adapter *adapter, int bar, uint64_t offset, uint64_t value);
/* Bytes as they cross the bus, so that a driver's own byte swapping is tested too. */
void ehca_sim_read(struct ehca_sim_adapter *adapter, int bar, uint64_t offset, void *data, size_t size);
void ehca_sim_write(struct ehca_sim_adapter *adapter, int bar, uint64_t offset, const void *data, size_t size);

/* How often a vector was raised since the last call for it. */
uint64_t ehca_sim_take_interrupts(struct ehca_sim_adapter *adapter, uint16_t vector);

/* Says that the driver has unloaded. In conformance mode, any resource that is left is then a mistake. */
void ehca_sim_driver_unloaded(struct ehca_sim_adapter *adapter);
/* Writes the driver's mistakes, one a line, as ehca_sim_status does. 0 means that there are none. */
size_t ehca_sim_mistakes(struct ehca_sim_adapter *adapter, char *text, size_t size);

/* Packets */

enum ehca_sim_kind {
	EHCA_SIM_SEND = 1, EHCA_SIM_WRITE, EHCA_SIM_READ_REQUEST, EHCA_SIM_READ_RESPONSE,
	EHCA_SIM_ACKNOWLEDGE, EHCA_SIM_ATOMIC_ACKNOWLEDGE, EHCA_SIM_COMPARE_SWAP, EHCA_SIM_FETCH_ADD,
};

enum ehca_sim_syndrome {
	EHCA_SIM_ACK, EHCA_SIM_NAK_RNR, EHCA_SIM_NAK_SEQUENCE, EHCA_SIM_NAK_INVALID_REQUEST,
	EHCA_SIM_NAK_ACCESS, EHCA_SIM_NAK_OPERATION,
};

/* A packet's headers, in the CPU's byte order. A member that it has no header for is 0. */
struct ehca_sim_packet {
	uint64_t time_ns;
	uint64_t address;
	uint32_t kind; /* enum ehca_sim_kind */
	uint32_t source_qp, destination_qp, psn;
	uint32_t length; /* of the payload */
	uint32_t rkey, dma_length, flow_label;
	uint16_t slid, dlid, pkey;
	uint8_t service_level;
	uint8_t syndrome; /* enum ehca_sim_syndrome */
	uint8_t hop_limit, traffic_class;
	bool has_grh;
	bool first, last; /* in its message */
};

/* Sees every packet that is sent from now on, also one that a fault then drops. */
struct ehca_sim_watcher;
struct ehca_sim_watcher *ehca_sim_watcher_new(struct ehca_sim_subnet *subnet);
/* Null is ignored. */
void ehca_sim_watcher_free(struct ehca_sim_watcher *watcher);
/* Gives 1 and the oldest packet, or 0 if there is none. Fails once 65,536 events have gone unread. */
int ehca_sim_next_packet(struct ehca_sim_watcher *watcher, struct ehca_sim_packet *packet);

/* Puts a packet on the link, from its LRH to its VCRC. A malformed one is dropped. */
void ehca_sim_inject_packet(struct ehca_sim_subnet *subnet, const void *bytes, size_t size);
/* Writes packets to a pcap file, which is complete after ehca_sim_end_capture. */
int ehca_sim_capture(struct ehca_sim_subnet *subnet, const char *path);
int ehca_sim_end_capture(struct ehca_sim_subnet *subnet);

/* Faults */

enum ehca_sim_action {
	EHCA_SIM_DROP = 1, EHCA_SIM_DELAY, EHCA_SIM_DUPLICATE, EHCA_SIM_REORDER, EHCA_SIM_CORRUPT,
	EHCA_SIM_FAIL_HYPERCALL, EHCA_SIM_LOSE_INTERRUPT,
};

/* A rule. With only an action it hits everything that it can; each member that is not 0 narrows it. */
struct ehca_sim_fault {
	uint32_t action; /* enum ehca_sim_action */
	uint32_t kind; /* enum ehca_sim_kind */
	struct ehca_sim_adapter *adapter; /* for a packet, its sender */
	uint32_t qp; /* the sending queue pair */
	double rate; /* the share of matches that it hits, up to 1 */
	uint64_t seed; /* with rate: the same seed hits the same places */
	uint64_t nth; /* only this match, counted from 1 */
	uint64_t limit; /* at most so many hits */
	uint64_t delay_ns; /* for EHCA_SIM_DELAY */
	uint64_t opcode; /* for EHCA_SIM_FAIL_HYPERCALL: only this hypercall */
	int64_t code; /* for EHCA_SIM_FAIL_HYPERCALL: what it returns */
};

/* Gives the rule's number, or -1. */
int64_t ehca_sim_inject(struct ehca_sim_subnet *subnet, const struct ehca_sim_fault *fault);
/* How often the rule with this number has hit. 0 once it is cleared. */
uint64_t ehca_sim_fired(struct ehca_sim_subnet *subnet, int64_t fault);
void ehca_sim_clear_faults(struct ehca_sim_subnet *subnet);

/* A bench: two adapters with a connected queue pair each. The bench owns all that it points to. */

/* Use it only through the bench's pointer: the library keeps more behind these members. */
struct ehca_sim_side {
	struct ehca_sim_adapter *adapter; /* its interrupts go to the bench, and are not counted */
	uint8_t *buffer; /* zeroed, and registered with every right */
	size_t size;
	uint64_t address; /* of the buffer, as work requests name it */
	uint32_t lkey, rkey;
	uint32_t qp;
	uint64_t qp_page, cq_page; /* where their registers start in BAR2 */
};

struct ehca_sim_bench {
	struct ehca_sim_subnet *subnet;
	struct ehca_sim_side *a, *b;
};

struct ehca_sim_work {
	uint32_t operation; /* EHCA_OPERATION_: RECV, SEND, RDMA_WRITE, RDMA_READ, FETCH_ADD or COMP_SWAP */
	uint32_t length;
	uint64_t id;
	uint64_t offset; /* in this side's buffer */
	uint64_t remote_offset; /* in the other side's */
	uint64_t operand; /* to add, or to swap in */
	uint64_t compare;
};

struct ehca_sim_completion {
	uint64_t id;
	uint32_t status; /* EHCA_STATUS_ */
	uint32_t operation; /* EHCA_OPERATION_ */
	uint32_t length;
};

/* service_type is EHCA_SERVICE_TYPE_RC, _UC or _UD. With grh, packets have a global route header. Null if it fails. */
struct ehca_sim_bench *ehca_sim_bench_new(uint32_t service_type, bool grh);
/* Null is ignored. */
void ehca_sim_bench_free(struct ehca_sim_bench *bench);
/* Posts one signalled request. An offset beyond a buffer is left for the adapters to refuse. */
int ehca_sim_post(struct ehca_sim_side *side, const struct ehca_sim_work *work);
/* Lets virtual time pass until the side has a completion. Fails if none comes. */
int ehca_sim_wait(struct ehca_sim_side *side, struct ehca_sim_completion *completion);

#ifdef __cplusplus
}
#endif

#endif /* EHCA_SIM_H */
