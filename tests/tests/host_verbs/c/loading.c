/* A program that is not linked with libibverbs. Its argument is the name to load it by. */
#include <dlfcn.h>

#include "rig.h"

#define VERB(name) ((__typeof__(&name))look_up(#name))

static void *library;

static void *look_up(const char *name)
{
	void *plain = dlsym(library, name);

	CHECK(plain && plain == dlvsym(library, name, "IBVERBS_1.1"));
	return plain;
}

/* `ibv_query_ece` and `ibv_import_pd` stand for verbs that are newer than the emulator. */
static void *stock_verb(const char *offset)
{
	Dl_info place;

	CHECK(dladdr(look_up("ibv_wc_status_str"), &place));
	return (char *)place.dli_fbase + strtoul(offset, NULL, 16);
}

int main(int count, char **arguments)
{
	/* It is found only by this program's RUNPATH, and asks for the definition after its own. */
	void *plugin = dlopen("libplugin.so", RTLD_NOW);
	CHECK(count == 4 && plugin && !dlerror());
	void *(*next_in_plugin)(const char *) = dlsym(plugin, "next_definition");
	CHECK(next_in_plugin("cos") && !dlsym(RTLD_NEXT, "cos") && dlerror());

	CHECK(library = dlopen(arguments[1], RTLD_NOW));
	CHECK(!dlsym(library, "ibv_no_such_verb") && dlerror());
	CHECK(!dlvsym(library, "ibv_open_device", "IBVERBS_0.1") && dlerror());
	struct ibv_device **list = VERB(ibv_get_device_list)(NULL);
	CHECK(list && list[0] && !strcmp(VERB(ibv_get_device_name)(list[0]), "ehca0"));
	struct ibv_context *context = VERB(ibv_open_device)(list[0]);
	CHECK(context && !dlerror());
	struct ibv_cq *cq = VERB(ibv_create_cq)(context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC };
	struct ibv_qp *qp = VERB(ibv_create_qp)(VERB(ibv_alloc_pd)(context), &init);
	CHECK(qp && !strcmp(VERB(ibv_wc_status_str)(IBV_WC_SUCCESS), "success"));

	__typeof__(&ibv_import_pd) import_pd = stock_verb(arguments[2]);
	__typeof__(&ibv_query_ece) query_ece = stock_verb(arguments[3]);
	REFUSED(import_pd(context, 1), EOPNOTSUPP);
	CHECK(query_ece(qp, &(struct ibv_ece){ 0 }) == EOPNOTSUPP);
	puts("passed");
	return 0;
}
