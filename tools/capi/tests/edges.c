/* What send.c leaves out: refusals, mistakes, strict and conformance modes, and text. */
#include <assert.h>
#include <string.h>

#include <ehca_sim.h>

int main(void)
{
	static uint8_t memory[2 * EHCA_PAGE_SIZE];
	struct ehca_sim_subnet *subnet = ehca_sim_subnet_new();
	struct ehca_sim_adapter *adapter = ehca_sim_adapter_new(subnet);
	uint64_t handle = ehca_sim_load(adapter, EHCA_SIM_BAR0, EHCA_BAR0_ADAPTER_HANDLE);
	char text[4096];

#define QUERY() ehca_sim_hypercall(adapter, EHCA_H_QUERY_HCA, (uint64_t[9]){ handle, 0x1000 })

	ehca_sim_read(adapter, EHCA_SIM_BAR0, EHCA_BAR0_MAGIC, text, 8);
	assert(!memcmp(text, "eHCA\0\0\0\1", 8));
	assert(ehca_sim_load(adapter, 1, 0) == UINT64_MAX);
	assert(ehca_sim_take_interrupts(adapter, 999) == 0);

	assert(!*ehca_sim_error());
	assert(ehca_sim_map(adapter, 0, memory, sizeof(memory)) == 0);
	assert(ehca_sim_map(adapter, 0x1000, memory, sizeof(memory)) == -1 && *ehca_sim_error());
	assert(ehca_sim_set_link(adapter, 1, false) == 0 && ehca_sim_set_link(adapter, 3, false) == -1);
	assert(QUERY() == EHCA_H_SUCCESS);

	ehca_sim_set_strict(subnet, true);
	ehca_sim_store(adapter, EHCA_SIM_BAR0, EHCA_BAR0_MAGIC, 0);
	assert(ehca_sim_mistakes(adapter, text, sizeof(text)) == strlen(text) && strstr(text, "magic"));
	assert(ehca_sim_mistakes(adapter, text, 4) > 4 && strlen(text) == 3);
	assert(ehca_sim_status(subnet, text, sizeof(text)) && strstr(text, "magic"));
	assert(QUERY() == EHCA_H_HARDWARE);
	ehca_sim_reset(adapter);
	assert(QUERY() == EHCA_H_SUCCESS);

	ehca_sim_set_conformance(subnet, true);
	assert(!ehca_sim_hypercall(adapter, EHCA_H_ALLOC_RESOURCE, (uint64_t[9]){ handle, EHCA_RESOURCE_TYPE_MW }));
	assert(ehca_sim_findings(subnet) == 0);
	ehca_sim_driver_unloaded(adapter);
	assert(ehca_sim_findings(subnet) == 1 && QUERY() == EHCA_H_SUCCESS);
	assert(ehca_sim_conformance(subnet, text, sizeof(text)) == strlen(text));
	assert(strstr(text, "resources are left: MW") && strstr(text, "H_QUERY_HCA 1"));

	ehca_sim_advance(subnet, UINT64_MAX);
	ehca_sim_advance(subnet, UINT64_MAX);
	assert(!ehca_sim_step(subnet));
	ehca_sim_subnet_free(subnet);
	assert(ehca_sim_unmap(adapter, 0, sizeof(memory)) == 0);
	assert(QUERY() < 0);
	ehca_sim_adapter_free(adapter);
	ehca_sim_adapter_free(NULL);
	ehca_sim_subnet_free(NULL);
	return 0;
}
