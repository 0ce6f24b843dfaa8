/*
 * spapr-ehca: an IBM eHCA for the pseries machine, served over vfio-user.
 *
 * The adapter itself lives in the server, as a PCI function. This device makes
 * it look as it did on pSeries: a node in the device tree, hypercalls (passed
 * to the mailbox in BAR0), register pages at real addresses (BAR2), and XICS
 * interrupts (MSI-X vectors). It interprets none of what it forwards.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <libfdt.h>
#include "exec/address-spaces.h"
#include "hw/irq.h"
#include "hw/ppc/fdt.h"
#include "hw/ppc/spapr.h"
#include "hw/qdev-properties.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "qemu/module.h"
#include "qemu/units.h"
#include "spapr_ehca.h"

#define HCALL_REGISTERS 9

typedef struct Mailbox {
    uint64_t r4_to_r12[HCALL_REGISTERS];
    uint64_t r3;
} Mailbox;

/* Clear of RAM, below the PCI windows, and mappable with 64 KiB pages. */
#define FIRST_WINDOW (1ULL << 44)

/* The machine assigns no source between its hot-plug and VIO interrupts. */
#define FIRST_IRQ (SPAPR_XIRQ_BASE + EHCA_VECTORS)
#define MAX_ADAPTERS ((SPAPR_IRQ_VIO - FIRST_IRQ) / EHCA_VECTORS)

#define FIRST_UNIT_ADDRESS 0x23000100

#define ALL_QUIRKS (EHCA_BAR0_QUIRKS_SOLICIT_ALL_MASK | \
                    EHCA_BAR0_QUIRKS_WAKE_TO_FLUSH_MASK | \
                    EHCA_BAR0_QUIRKS_REPEATED_RECEIVES_MASK)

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

void ehca_report_loss(SpaprEhca *s, Error *err)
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
        ehca_report_loss(s, err);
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
        ehca_report_loss(s, err);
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
        ehca_report_loss(s, err);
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

void ehca_raise_interrupt(void *opaque)
{
    EhcaVector *vector = opaque;

    if (event_notifier_test_and_clear(&vector->notifier)) {
        qemu_irq_pulse(spapr_qirq(SPAPR_MACHINE(qdev_get_machine()),
                                  vector->irq));
    }
}

bool ehca_read_register(SpaprEhca *s, uint64_t offset, uint64_t *value,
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
        !ehca_read_register(s, EHCA_BAR0_MAGIC, &magic, errp)) {
        return false;
    }
    if (magic != EHCA_PCI_MAGIC) {
        error_setg(errp, "the device served there is not an eHCA");
        ehca_link_close(&s->link);
        return false;
    }
    return ehca_read_register(s, EHCA_BAR0_ADAPTER_HANDLE, &s->server_handle,
                              errp) &&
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

void ehca_reset_now(SpaprEhca *s)
{
    Error *err = NULL;

    s->is_stopped = s->needs_reset = false;
    /* The server may have been restarted since the guest last used it. */
    if (!reset_adapter(s, NULL) &&
        !(connect_adapter(s, &err) && reset_adapter(s, &err))) {
        ehca_report_loss(s, err);
    }
}

static void spapr_ehca_reset(SpaprVioDevice *vio)
{
    SpaprEhca *s = SPAPR_EHCA(vio);

    /* Its peers would lose their connections before a snapshot had loaded. */
    if (s->is_stopped) {
        s->needs_reset = true;
    } else {
        ehca_reset_now(s);
    }
}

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
        EhcaVector *vector = &s->vectors[i];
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
                            ehca_raise_interrupt, NULL, vector);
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
    spapr_ehca_follow_migration(s);
    if (s->index == 0) {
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
