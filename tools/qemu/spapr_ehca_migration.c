/*
 * spapr-ehca's snapshots and live migration. The adapter's state comes from the
 * server, and passes through here as opaque bytes.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/address-spaces.h"
#include "hw/irq.h"
#include "hw/ppc/ppc.h"
#include "hw/ppc/spapr.h"
#include "hw/ppc/xics.h"
#include "migration/vmstate.h"
#include "migration/postcopy-ram.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/units.h"
#include "sysemu/runstate.h"
#include "sysemu/tcg.h"
#include "spapr_ehca.h"

/* Its header needs those of the TCG back end, which a preloaded build lacks. */
void tlb_reset_dirty(CPUState *cpu, ram_addr_t start, ram_addr_t length);

/* The part of XIRR that names the source. */
#define XISR_MASK 0x00ffffff

/* The most that a server takes. */
#define MAX_STATE_SIZE (512 * MiB)

/*
 * Under TCG, QEMU 7.2 migrates an interrupt that XICS is presenting, but not the
 * line to the CPU. The guest would then take no external interrupt ever again.
 */
static void present_interrupts_again(void)
{
    CPUState *cpu;

    if (tcg_enabled()) {
        CPU_FOREACH(cpu) {
            ICPState *icp = xics_icp_get(XICS_FABRIC(qdev_get_machine()),
                                         spapr_get_vcpu_id(POWERPC_CPU(cpu)));

            if (icp && icp->xirr & XISR_MASK) {
                qemu_irq_raise(icp->output);
            }
        }
    }
}

static void follow_machine(void *opaque, bool running, RunState run_state)
{
    SpaprEhca *s = opaque;
    EhcaState state = running ? EHCA_RUNNING : EHCA_STOP;
    Error *err = NULL;

    if (s->needs_reset) {
        ehca_reset_now(s);
    }
    if (running) {
        present_interrupts_again();
    }
    s->is_stopped = !running;
    if (ehca_link_is_open(&s->link) &&
        !ehca_link_set_state(&s->link, state, &err)) {
        ehca_report_loss(s, err);
    }
    /* The last interrupts must be in XICS before that is saved. */
    for (int i = 0; i < EHCA_VECTORS; i++) {
        ehca_raise_interrupt(&s->vectors[i]);
    }
}

static int fetch_state(void *opaque)
{
    SpaprEhca *s = opaque;
    g_autoptr(GByteArray) state = g_byte_array_new();
    Error *err = NULL;

    follow_machine(s, false, RUN_STATE_SAVE_VM);
    if (!ehca_link_save(&s->link, state, &err)) {
        ehca_report_loss(s, err);
        return -EIO;
    }
    if (state->len > MAX_STATE_SIZE) {
        error_report(TYPE_SPAPR_EHCA ": the state of the adapter at %s is too "
                     "large to migrate", s->socket);
        return -EFBIG;
    }
    s->state_size = state->len;
    s->state = g_byte_array_free(g_steal_pointer(&state), false);
    return 0;
}

static bool has_sane_size(void *opaque, int version)
{
    SpaprEhca *s = opaque;

    return s->state_size <= MAX_STATE_SIZE;
}

static int drop_state(void *opaque)
{
    SpaprEhca *s = opaque;

    g_clear_pointer(&s->state, g_free);
    return 0;
}

/*
 * Under TCG, QEMU 7.2 does not migrate the decrementer, and the guest's timers
 * stop. An early interrupt makes the guest program it again.
 */
static void restart_decrementers(void)
{
    CPUState *cpu;

    if (tcg_enabled()) {
        CPU_FOREACH(cpu) {
            /* The offset of PowerPCCPU.env depends on how QEMU was configured. */
            cpu_ppc_store_decr(cpu->env_ptr, 1000);
        }
    }
}

static int restore_state(void *opaque, int version)
{
    SpaprEhca *s = opaque;
    g_autofree uint8_t *state = g_steal_pointer(&s->state);
    Error *err = NULL;

    /* A snapshot also brings back an adapter whose server was restarted. */
    if (!ehca_link_set_state(&s->link, EHCA_STOP, NULL)) {
        ehca_reset_now(s);
    }
    s->is_stopped = true;
    s->needs_reset = false;
    if (!ehca_link_restore(&s->link, state, s->state_size, &err) ||
        !ehca_read_register(s, EHCA_BAR0_ADAPTER_HANDLE, &s->server_handle,
                            &err)) {
        error_reportf_err(err, TYPE_SPAPR_EHCA ": cannot restore the adapter at "
                          "%s; the server's log says why: ", s->socket);
        return -EINVAL;
    }
    restart_decrementers();
    return 0;
}

static void set_logging(MemoryListener *listener, bool on)
{
    SpaprEhca *s = container_of(listener, SpaprEhca, dirty_listener);
    Error *err = NULL;

    s->is_logging = on && ehca_link_is_open(&s->link);
    if (ehca_link_is_open(&s->link) && !ehca_link_log(&s->link, on, &err)) {
        ehca_report_loss(s, err);
    }
}

static void start_logging(MemoryListener *listener)
{
    set_logging(listener, true);
}

static void stop_logging(MemoryListener *listener)
{
    set_logging(listener, false);
}

/* The server writes guest memory behind QEMU's back. */
static void mark_dirty_pages(MemoryListener *listener)
{
    SpaprEhca *s = container_of(listener, SpaprEhca, dirty_listener);
    MemoryRegion *ram = MACHINE(qdev_get_machine())->ram;
    uint64_t size = memory_region_size(ram);
    EhcaDirtyPages pages;
    Error *err = NULL;

    if (!global_dirty_tracking || !ehca_link_is_open(&s->link)) {
        return;
    }
    if (!s->is_logging) {
        /* This connection is younger than the migration. */
        start_logging(listener);
        memory_region_set_dirty(ram, 0, size);
        return;
    }
    for (uint64_t base = 0; base < size; base += EHCA_LINK_LOG_SPAN) {
        if (!ehca_link_take_log(&s->link, base, &pages, &err)) {
            ehca_report_loss(s, err);
            return;
        }
        for (int i = 0; i < ARRAY_SIZE(pages.bits); i++) {
            for (uint64_t bits = pages.bits[i]; bits; bits &= bits - 1) {
                hwaddr page = base + (64 * i + ctz64(bits)) * EHCA_LINK_LOG_PAGE;

                if (page < size) {
                    memory_region_set_dirty(ram, page, EHCA_LINK_LOG_PAGE);
                }
            }
        }
    }
}

/*
 * Under TCG, QEMU 7.2 leaves a page writable in the TLB when migration clears
 * its dirty bit, and then misses the guest's next stores to it.
 */
static void trap_next_stores(MemoryListener *listener)
{
    MemoryRegion *ram = MACHINE(qdev_get_machine())->ram;
    CPUState *cpu;

    if (tcg_enabled()) {
        CPU_FOREACH(cpu) {
            tlb_reset_dirty(cpu, (uintptr_t)memory_region_get_ram_ptr(ram),
                            memory_region_size(ram));
        }
    }
}

/* The server would read pages that have not arrived as zeros. */
static int refuse_postcopy(NotifierWithReturn *notifier, void *data)
{
    struct PostcopyNotifyData *request = data;

    error_setg(request->errp, TYPE_SPAPR_EHCA " does not support postcopy");
    return -ENOTSUP;
}

static NotifierWithReturn postcopy_notifier = { .notify = refuse_postcopy };

void spapr_ehca_follow_migration(SpaprEhca *s)
{
    s->dirty_listener = (MemoryListener) {
        .name = TYPE_SPAPR_EHCA,
        .log_global_start = start_logging,
        .log_global_stop = stop_logging,
        .log_sync_global = mark_dirty_pages,
        .log_global_after_sync = trap_next_stores,
    };
    memory_listener_register(&s->dirty_listener, &address_space_memory);
    qemu_add_vm_change_state_handler(follow_machine, s);
    if (s->index == 0) {
        postcopy_add_notifier(&postcopy_notifier);
    }
}

const VMStateDescription spapr_ehca_vmstate = {
    .name = TYPE_SPAPR_EHCA,
    .version_id = 1,
    .minimum_version_id = 1,
    .pre_save = fetch_state,
    .post_save = drop_state,
    .post_load = restore_state,
    .fields = (VMStateField[]) {
        VMSTATE_UINT32_EQUAL(index, SpaprEhca, "list the adapters in the same order"),
        VMSTATE_UINT64(guest_handle, SpaprEhca),
        VMSTATE_UINT32(state_size, SpaprEhca),
        VMSTATE_VALIDATE("the adapter's state is too large", has_sane_size),
        VMSTATE_VBUFFER_ALLOC_UINT32(state, SpaprEhca, 0, NULL, state_size),
        VMSTATE_END_OF_LIST()
    },
};
