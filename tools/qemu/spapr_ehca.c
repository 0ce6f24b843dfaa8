/*
 * spapr-ehca: an IBM eHCA for the pseries machine, served over vfio-user.
 *
 * The adapter itself lives in the server, as a PCI function. This device makes
 * it look as it did on pSeries: a node in the device tree, hypercalls (passed
 * to the mailbox in BAR0), register pages at real addresses (BAR2), and XICS
 * interrupts (MSI-X vectors). It interprets none of what it forwards, the
 * saved state that it migrates included.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <libfdt.h>
#include "exec/address-spaces.h"
#include "hw/irq.h"
#include "hw/ppc/fdt.h"
#include "hw/ppc/ppc.h"
#include "hw/ppc/spapr.h"
#include "hw/ppc/spapr_vio.h"
#include "hw/ppc/xics.h"
#include "hw/qdev-properties.h"
#include "migration/vmstate.h"
#include "migration/postcopy-ram.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/event_notifier.h"
#include "qemu/main-loop.h"
#include "qemu/module.h"
#include "qemu/units.h"
#include "sysemu/runstate.h"
#include "sysemu/tcg.h"
#include "ehca.h"
#include "spapr_ehca_link.h"

/* Its header needs those of the TCG back end, which a preloaded build lacks. */
void tlb_reset_dirty(CPUState *cpu, ram_addr_t start, ram_addr_t length);

#define TYPE_SPAPR_EHCA "spapr-ehca"
OBJECT_DECLARE_SIMPLE_TYPE(SpaprEhca, SPAPR_EHCA)

#define EHCA_VECTORS ((int)EHCA_PCI_MSIX_VECTORS)
#define HCALL_REGISTERS 9

typedef struct Mailbox {
    uint64_t r4_to_r12[HCALL_REGISTERS];
    uint64_t r3;
} Mailbox;

/* Clear of RAM, below the PCI windows, and mappable with 64 KiB pages. */
#define FIRST_WINDOW (1ULL << 44)

/* The part of XIRR that names the source. */
#define XISR_MASK 0x00ffffff

/* The most that a server takes. */
#define MAX_STATE_SIZE (512 * MiB)

/* The machine assigns no source between its hot-plug and VIO interrupts. */
#define FIRST_IRQ (SPAPR_XIRQ_BASE + EHCA_VECTORS)
#define MAX_ADAPTERS ((SPAPR_IRQ_VIO - FIRST_IRQ) / EHCA_VECTORS)

#define FIRST_UNIT_ADDRESS 0x23000100

#define ALL_QUIRKS (EHCA_BAR0_QUIRKS_SOLICIT_ALL_MASK | \
                    EHCA_BAR0_QUIRKS_WAKE_TO_FLUSH_MASK | \
                    EHCA_BAR0_QUIRKS_REPEATED_RECEIVES_MASK)

typedef struct Vector {
    EventNotifier notifier;
    uint32_t irq;
} Vector;

struct SpaprEhca {
    /* Only for its device-tree hook: the machine offers no other. */
    SpaprVioDevice vio;
    char *socket;
    uint64_t quirks;
    EhcaLink link;
    uint32_t index;
    uint64_t server_handle;
    uint64_t guest_handle;
    MemoryRegion window;
    Vector vectors[EHCA_VECTORS];
    /* The adapter is stopped while the machine is. */
    bool is_stopped;
    /* The machine was reset meanwhile, as it is before a snapshot is loaded. */
    bool needs_reset;
    MemoryListener dirty_listener;
    bool is_logging;
    /* The server's saved state, while it is being sent or received. */
    uint32_t state_size;
    uint8_t *state;
};

static SpaprEhca *adapters[MAX_ADAPTERS];
static unsigned adapter_count;

static const target_ulong ehca_hypercalls[] = {
    H_RESET_EVENTS, H_ALLOC_RESOURCE, H_FREE_RESOURCE, H_MODIFY_QP, H_QUERY_QP,
    H_REREGISTER_PMR, H_REGISTER_SMR, H_QUERY_MR, H_QUERY_MW, H_QUERY_HCA,
    H_QUERY_PORT, H_MODIFY_PORT, H_DEFINE_AQP1, H_GET_TRACE_BUFFER,
    H_DEFINE_AQP0, H_RESIZE_MR, H_ATTACH_MCQP, H_DETACH_MCQP, H_CREATE_RPT,
    H_REMOVE_RPT, H_REGISTER_RPAGES, H_DISABLE_AND_GETC, H_ERROR_DATA,
    H_GET_HCA_INFO, H_GET_PERF_COUNT, H_MANAGE_TRACE, H_QUERY_INT_STATE,
};

static SpaprEhca *find_adapter(uint64_t guest_handle)
{
    for (unsigned i = 0; i < adapter_count; i++) {
        if (adapters[i]->guest_handle == guest_handle) {
            return adapters[i];
        }
    }
    return NULL;
}

static hwaddr window_base(const SpaprEhca *s)
{
    return FIRST_WINDOW + s->index * EHCA_PCI_BAR2_SIZE;
}

static void report_loss(SpaprEhca *s, Error *err)
{
    error_reportf_err(err, TYPE_SPAPR_EHCA ": lost the adapter at %s: ",
                      s->socket);
    error_printf("Its hypercalls fail from now on. To get it back, start the "
                 "server again and reset the machine.\n");
}

static target_ulong forward_hypercall(PowerPCCPU *cpu, SpaprMachineState *spapr,
                                      target_ulong opcode, target_ulong *args)
{
    SpaprEhca *s = find_adapter(args[0]);
    Mailbox box = { .r3 = cpu_to_be64(opcode) };
    Error *err = NULL;

    if (!s) {
        return H_ADAPTER_PARM;
    }
    if (!ehca_link_is_open(&s->link)) {
        return H_HARDWARE;
    }
    for (int i = 0; i < HCALL_REGISTERS; i++) {
        box.r4_to_r12[i] = cpu_to_be64(i ? args[i] : s->server_handle);
    }
    if (!ehca_link_write(&s->link, EHCA_BAR0, EHCA_BAR0_R4, &box, sizeof(box),
                         &err) ||
        !ehca_link_read(&s->link, EHCA_BAR0, EHCA_BAR0_R4, &box, sizeof(box),
                        &err)) {
        report_loss(s, err);
        return H_HARDWARE;
    }
    for (int i = 0; i < HCALL_REGISTERS; i++) {
        args[i] = be64_to_cpu(box.r4_to_r12[i]);
    }
    return be64_to_cpu(box.r3);
}

static uint64_t window_read(void *opaque, hwaddr offset, unsigned size)
{
    SpaprEhca *s = opaque;
    uint8_t bytes[8];
    Error *err = NULL;

    memset(bytes, 0xff, sizeof(bytes));
    if (ehca_link_is_open(&s->link) &&
        !ehca_link_read(&s->link, EHCA_BAR2, offset, bytes, size, &err)) {
        report_loss(s, err);
    }
    return ldn_be_p(bytes, size);
}

static void window_write(void *opaque, hwaddr offset, uint64_t value,
                         unsigned size)
{
    SpaprEhca *s = opaque;
    uint8_t bytes[8];
    Error *err = NULL;

    stn_be_p(bytes, size, value);
    if (ehca_link_is_open(&s->link) &&
        !ehca_link_write(&s->link, EHCA_BAR2, offset, bytes, size, &err)) {
        report_loss(s, err);
    }
}

/* Every access goes through whole, so that the adapter can name a bad one. */
static const MemoryRegionOps window_ops = {
    .read = window_read,
    .write = window_write,
    .endianness = DEVICE_BIG_ENDIAN,
    .valid = { .min_access_size = 1, .max_access_size = 8, .unaligned = true },
    .impl = { .min_access_size = 1, .max_access_size = 8, .unaligned = true },
};

static void raise_interrupt(void *opaque)
{
    Vector *vector = opaque;

    if (event_notifier_test_and_clear(&vector->notifier)) {
        qemu_irq_pulse(spapr_qirq(SPAPR_MACHINE(qdev_get_machine()),
                                  vector->irq));
    }
}

static bool read_register(SpaprEhca *s, uint64_t offset, uint64_t *value,
                          Error **errp)
{
    if (!ehca_link_read(&s->link, EHCA_BAR0, offset, value, 8, errp)) {
        return false;
    }
    be64_to_cpus(value);
    return true;
}

static bool write_register(SpaprEhca *s, uint64_t offset, uint64_t value,
                           Error **errp)
{
    cpu_to_be64s(&value);
    return ehca_link_write(&s->link, EHCA_BAR0, offset, &value, 8, errp);
}

static bool connect_adapter(SpaprEhca *s, Error **errp)
{
    MemoryRegion *ram = MACHINE(qdev_get_machine())->ram;
    uint64_t magic;

    s->is_logging = false;
    if (!ehca_link_open(&s->link, s->socket, errp) ||
        !read_register(s, EHCA_BAR0_MAGIC, &magic, errp)) {
        return false;
    }
    if (magic != EHCA_PCI_MAGIC) {
        error_setg(errp, "the device served there is not an eHCA");
        ehca_link_close(&s->link);
        return false;
    }
    return read_register(s, EHCA_BAR0_ADAPTER_HANDLE, &s->server_handle, errp) &&
           ehca_link_share_memory(&s->link, memory_region_get_fd(ram),
                                  memory_region_size(ram), errp);
}

/* Frees all that the guest had, and says where pages and interrupts are. */
static bool reset_adapter(SpaprEhca *s, Error **errp)
{
    if (!ehca_link_reset(&s->link, errp) ||
        !write_register(s, EHCA_BAR0_PAGE_BASE, window_base(s), errp) ||
        !write_register(s, EHCA_BAR0_IST_BASE, s->vectors[0].irq, errp) ||
        !write_register(s, EHCA_BAR0_QUIRKS, s->quirks, errp)) {
        return false;
    }
    for (int i = 0; i < EHCA_VECTORS; i++) {
        EventNotifier *notifier = &s->vectors[i].notifier;

        event_notifier_test_and_clear(notifier);
        if (!ehca_link_set_vector(&s->link, i, event_notifier_get_wfd(notifier),
                                  errp)) {
            return false;
        }
    }
    return true;
}

static void reset_now(SpaprEhca *s)
{
    Error *err = NULL;

    s->is_stopped = s->needs_reset = false;
    /* The server may have been restarted since the guest last used it. */
    if (!reset_adapter(s, NULL) &&
        !(connect_adapter(s, &err) && reset_adapter(s, &err))) {
        report_loss(s, err);
    }
}

static void spapr_ehca_reset(SpaprVioDevice *vio)
{
    SpaprEhca *s = SPAPR_EHCA(vio);

    /* Its peers would lose their connections before a snapshot had loaded. */
    if (s->is_stopped) {
        s->needs_reset = true;
    } else {
        reset_now(s);
    }
}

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
        reset_now(s);
    }
    if (running) {
        present_interrupts_again();
    }
    s->is_stopped = !running;
    if (ehca_link_is_open(&s->link) &&
        !ehca_link_set_state(&s->link, state, &err)) {
        report_loss(s, err);
    }
    /* The last interrupts must be in XICS before that is saved. */
    for (int i = 0; i < EHCA_VECTORS; i++) {
        raise_interrupt(&s->vectors[i]);
    }
}

static int fetch_state(void *opaque)
{
    SpaprEhca *s = opaque;
    g_autoptr(GByteArray) state = g_byte_array_new();
    Error *err = NULL;

    follow_machine(s, false, RUN_STATE_SAVE_VM);
    if (!ehca_link_save(&s->link, state, &err)) {
        report_loss(s, err);
        return -EIO;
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
        reset_now(s);
    }
    s->is_stopped = true;
    s->needs_reset = false;
    if (!ehca_link_restore(&s->link, state, s->state_size, &err) ||
        !read_register(s, EHCA_BAR0_ADAPTER_HANDLE, &s->server_handle, &err)) {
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
        report_loss(s, err);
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
            report_loss(s, err);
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

static bool check_machine(MachineState *machine, Error **errp)
{
    g_autofree char *ic_mode =
        object_property_get_str(OBJECT(machine), "ic-mode", &error_abort);

    if (strcmp(ic_mode, "xics") && strcmp(ic_mode, "dual")) {
        error_setg(errp, "an eHCA cannot use ic-mode=%s; use "
                   "-machine pseries,ic-mode=xics", ic_mode);
    } else if (machine->maxram_size > machine->ram_size) {
        error_setg(errp, "an eHCA cannot reach hot-plugged memory; remove "
                   "maxmem and slots from -m");
    } else if (memory_region_get_fd(machine->ram) < 0 ||
               !qemu_ram_is_shared(machine->ram->ram_block)) {
        error_setg(errp, "all guest memory must be in one shared back end; add "
                   "-object memory-backend-memfd,id=ram,size=%" PRIu64
                   "M,share=on -machine memory-backend=ram",
                   (uint64_t)(machine->ram_size / MiB));
    } else {
        return true;
    }
    return false;
}

static bool claim_interrupts(SpaprEhca *s, SpaprMachineState *spapr,
                             Error **errp)
{
    for (int i = 0; i < EHCA_VECTORS; i++) {
        Vector *vector = &s->vectors[i];
        int result = event_notifier_init(&vector->notifier, false);

        if (result < 0) {
            error_setg_errno(errp, -result, "cannot make an event descriptor");
            return false;
        }
        vector->irq = FIRST_IRQ + s->index * EHCA_VECTORS + i;
        if (spapr_irq_claim(spapr, vector->irq, false, errp) < 0) {
            return false;
        }
        qemu_set_fd_handler(event_notifier_get_fd(&vector->notifier),
                            raise_interrupt, NULL, vector);
    }
    return true;
}

static void spapr_ehca_realize(SpaprVioDevice *vio, Error **errp)
{
    ERRP_GUARD();
    SpaprEhca *s = SPAPR_EHCA(vio);
    Object *machine = qdev_get_machine();

    if (!s->socket || !*s->socket) {
        error_setg(errp, "name the adapter's socket, as in socket=DIR/hca0.sock");
        return;
    }
    if (adapter_count == MAX_ADAPTERS) {
        error_setg(errp, "a machine takes at most %d adapters", MAX_ADAPTERS);
        return;
    }
    if (!check_machine(MACHINE(machine), errp)) {
        return;
    }
    if (!connect_adapter(s, errp)) {
        error_prepend(errp, "no adapter: ");
        error_append_hint(errp, "Run 'ehca serve --dir DIR' first, and name a "
                          "DIR/hcaN.sock that no other machine is using.\n");
        return;
    }
    s->index = adapter_count;
    if (!claim_interrupts(s, SPAPR_MACHINE(machine), errp)) {
        return;
    }

    /* The handle tells adapters apart, and two servers may give the same one. */
    s->guest_handle = s->server_handle;
    while (find_adapter(s->guest_handle)) {
        s->guest_handle++;
    }
    adapters[adapter_count++] = s;

    memory_region_init_io(&s->window, OBJECT(s), &window_ops, s,
                          TYPE_SPAPR_EHCA, EHCA_PCI_BAR2_SIZE);
    memory_region_add_subregion(get_system_memory(), window_base(s), &s->window);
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
        for (int i = 0; i < ARRAY_SIZE(ehca_hypercalls); i++) {
            spapr_register_hypercall(ehca_hypercalls[i], forward_hypercall);
        }
    }
}

/* Linux looks for the adapter among the root's children, not under /vdevice. */
static int spapr_ehca_devnode(SpaprVioDevice *vio, void *fdt, int vio_node)
{
    SpaprEhca *s = SPAPR_EHCA(vio);
    unsigned unit = FIRST_UNIT_ADDRESS + s->index;
    uint64_t reg[2] = { cpu_to_be64(unit), 0 };
    g_autofree char *name = g_strdup_printf("lhca@%x", unit);
    int node;

    _FDT(fdt_del_node(fdt, vio_node));
    _FDT(node = fdt_add_subnode(fdt, 0, name));
    _FDT(fdt_setprop_string(fdt, node, "compatible", "IBM,lhca"));
    _FDT(fdt_setprop(fdt, node, "reg", reg, sizeof(reg)));
    _FDT(fdt_setprop_u64(fdt, node, "ibm,hca-handle", s->guest_handle));
    return 0;
}

static Property spapr_ehca_properties[] = {
    DEFINE_SPAPR_PROPERTIES(SpaprEhca, vio),
    DEFINE_PROP_STRING("socket", SpaprEhca, socket),
    DEFINE_PROP_UINT32("timeout-ms", SpaprEhca, link.timeout_ms, 30000),
    DEFINE_PROP_UINT64("quirks", SpaprEhca, quirks, ALL_QUIRKS),
    DEFINE_PROP_END_OF_LIST(),
};

static const VMStateDescription spapr_ehca_vmstate = {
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

static void spapr_ehca_class_init(ObjectClass *klass, void *data)
{
    DeviceClass *dc = DEVICE_CLASS(klass);
    SpaprVioDeviceClass *vc = VIO_SPAPR_DEVICE_CLASS(klass);

    vc->dt_name = "lhca";
    vc->realize = spapr_ehca_realize;
    vc->reset = spapr_ehca_reset;
    vc->devnode = spapr_ehca_devnode;
    dc->desc = "IBM eHCA InfiniBand adapter, served over vfio-user";
    dc->hotpluggable = false;
    dc->vmsd = &spapr_ehca_vmstate;
    device_class_set_props(dc, spapr_ehca_properties);
    set_bit(DEVICE_CATEGORY_NETWORK, dc->categories);
}

static const TypeInfo spapr_ehca_info = {
    .name = TYPE_SPAPR_EHCA,
    .parent = TYPE_VIO_SPAPR_DEVICE,
    .instance_size = sizeof(SpaprEhca),
    .class_init = spapr_ehca_class_init,
};

static void spapr_ehca_register_types(void)
{
#ifdef EHCA_PRELOADED
    /* No other program can load us, such as the shell of an exec: migration. */
    unsetenv("LD_PRELOAD");
#endif
    type_register_static(&spapr_ehca_info);
}

type_init(spapr_ehca_register_types)
