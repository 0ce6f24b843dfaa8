/*
 * The vfio-user client under the spapr-ehca device.
 *
 * Calls block until the server answers or the time limit passes, and need no
 * main loop: they are made from vCPU threads that hold the big lock. A call
 * that fails closes the link, and every later call fails at once.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_PPC_SPAPR_EHCA_LINK_H
#define HW_PPC_SPAPR_EHCA_LINK_H

/* The longest region access. */
#define EHCA_LINK_MAX_ACCESS 80

typedef enum EhcaRegion {
    EHCA_BAR0 = 0,
    EHCA_BAR2 = 2,
} EhcaRegion;

/* vfio-user's migration states. */
typedef enum EhcaState {
    EHCA_STOP = 1,
    EHCA_RUNNING = 2,
    EHCA_STOP_COPY = 3,
    EHCA_RESUMING = 4,
} EhcaState;

/* The most bytes of saved state, or of a dirty bitmap, in one message. */
#define EHCA_LINK_PIECE 2048
#define EHCA_LINK_LOG_PAGE 4096

typedef struct EhcaDirtyPages {
    uint64_t bits[EHCA_LINK_PIECE / sizeof(uint64_t)];
} EhcaDirtyPages;

/* How much memory an EhcaDirtyPages stands for. */
#define EHCA_LINK_LOG_SPAN (8ULL * EHCA_LINK_PIECE * EHCA_LINK_LOG_PAGE)

typedef struct EhcaLink {
    int fd; /* -1 while closed */
    uint16_t message_id;
    uint32_t timeout_ms;
} EhcaLink;

static inline bool ehca_link_is_open(const EhcaLink *link)
{
    return link->fd >= 0;
}

bool ehca_link_open(EhcaLink *link, const char *path, Error **errp);
void ehca_link_close(EhcaLink *link);
bool ehca_link_reset(EhcaLink *link, Error **errp);

/* Lets the server use the first @size bytes of @fd at DMA address 0. */
bool ehca_link_share_memory(EhcaLink *link, int fd, uint64_t size,
                            Error **errp);

/* Has the server signal @eventfd for MSI-X @vector. */
bool ehca_link_set_vector(EhcaLink *link, uint32_t vector, int eventfd,
                          Error **errp);

bool ehca_link_read(EhcaLink *link, EhcaRegion region, uint64_t offset,
                    void *data, uint32_t count, Error **errp);

/* Posted, as on a bus: it takes effect before any later call is answered. */
bool ehca_link_write(EhcaLink *link, EhcaRegion region, uint64_t offset,
                     const void *data, uint32_t count, Error **errp);

bool ehca_link_set_state(EhcaLink *link, EhcaState state, Error **errp);

/* These two leave the adapter in EHCA_STOP. Saving appends to @state. */
bool ehca_link_save(EhcaLink *link, GByteArray *state, Error **errp);
bool ehca_link_restore(EhcaLink *link, const uint8_t *state, size_t size,
                       Error **errp);

/* Starts or stops logging the pages that the adapter writes. */
bool ehca_link_log(EhcaLink *link, bool on, Error **errp);

/* Takes the log of the EHCA_LINK_LOG_SPAN bytes from @address. */
bool ehca_link_take_log(EhcaLink *link, uint64_t address, EhcaDirtyPages *pages,
                        Error **errp);

#endif
