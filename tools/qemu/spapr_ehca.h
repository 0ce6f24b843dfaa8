/*
 * What the files of spapr-ehca share.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_PPC_SPAPR_EHCA_H
#define HW_PPC_SPAPR_EHCA_H

#include "hw/ppc/spapr_vio.h"
#include "qemu/event_notifier.h"
#include "ehca.h"
#include "spapr_ehca_link.h"

#define TYPE_SPAPR_EHCA "spapr-ehca"
OBJECT_DECLARE_SIMPLE_TYPE(SpaprEhca, SPAPR_EHCA)

#define EHCA_VECTORS ((int)EHCA_PCI_MSIX_VECTORS)

typedef struct EhcaVector {
    EventNotifier notifier;
    uint32_t irq;
} EhcaVector;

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
    EhcaVector vectors[EHCA_VECTORS];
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

void ehca_report_loss(SpaprEhca *s, Error *err);
/* Takes an EhcaVector, and passes on its interrupt if one is pending. */
void ehca_raise_interrupt(void *opaque);
bool ehca_read_register(SpaprEhca *s, uint64_t offset, uint64_t *value,
                        Error **errp);
void ehca_reset_now(SpaprEhca *s);

/* Stops the adapter with the machine, and logs the pages that it writes. */
void spapr_ehca_follow_migration(SpaprEhca *s);
extern const VMStateDescription spapr_ehca_vmstate;

#endif
