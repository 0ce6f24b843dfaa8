/*
 * The vfio-user client under the spapr-ehca device.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <poll.h>
#include "qapi/error.h"
#include "qemu/sockets.h"
#include "spapr_ehca_link.h"

enum {
    COMMAND_VERSION = 1,
    COMMAND_DMA_MAP = 2,
    COMMAND_SET_IRQS = 8,
    COMMAND_REGION_READ = 9,
    COMMAND_REGION_WRITE = 10,
    COMMAND_DEVICE_RESET = 13,
    COMMAND_DEVICE_FEATURE = 16,
    COMMAND_MIG_DATA_READ = 17,
    COMMAND_MIG_DATA_WRITE = 18,
};

enum {
    FEATURE_DEVICE_STATE = 2,
    FEATURE_LOGGING_START = 6,
    FEATURE_LOGGING_STOP = 7,
    FEATURE_LOGGING_REPORT = 8,
    FEATURE_GET = 1 << 16,
    FEATURE_SET = 1 << 17,
};

enum {
    FLAG_TYPE = 0x0f,
    FLAG_TYPE_REPLY = 0x01,
    FLAG_NO_REPLY = 0x10,
    FLAG_ERROR = 0x20,
};

enum {
    DMA_READ_WRITE = 0x03,
    IRQ_TRIGGER_EVENTFD = 0x24,
    IRQ_INDEX_MSIX = 2,
};

#define NO_FD (-1)

/* Messages are in the host's byte order. */
typedef struct Header {
    uint16_t id;
    uint16_t command;
    uint32_t size;
    uint32_t flags;
    uint32_t error;
} Header;

typedef struct Access {
    uint64_t offset;
    uint32_t region;
    uint32_t count;
    uint8_t data[EHCA_LINK_MAX_ACCESS];
} Access;

typedef struct Version {
    uint16_t major;
    uint16_t minor;
    char capabilities[sizeof("{\"capabilities\":{}}")];
} Version;

typedef struct Piece {
    uint32_t argsz;
    uint32_t size;
    uint8_t data[EHCA_LINK_PIECE];
} Piece;

typedef struct Report {
    uint32_t argsz, flags;
    uint64_t address, length, page_size;
    EhcaDirtyPages pages;
} Report;

typedef struct Reply {
    size_t size;
    union {
        Access access;
        Version version;
        Piece piece;
        Report report;
        uint8_t bytes[4096];
    };
} Reply;

void ehca_link_close(EhcaLink *link)
{
    if (ehca_link_is_open(link)) {
        close(link->fd);
        link->fd = -1;
    }
}

static bool fail(EhcaLink *link, const char *reason, Error **errp)
{
    error_setg(errp, "%s", reason);
    ehca_link_close(link);
    return false;
}

static int64_t now_ms(void)
{
    return g_get_monotonic_time() / 1000;
}

/* Sends or receives all of @message, as @direction (POLLOUT or POLLIN) says. */
static bool transfer(EhcaLink *link, struct msghdr *message, short direction,
                     Error **errp)
{
    struct pollfd ready = { .fd = link->fd, .events = direction };
    struct iovec *rest = message->msg_iov;
    int64_t deadline = now_ms() + link->timeout_ms;

    while (rest->iov_len) {
        ssize_t moved = direction == POLLOUT
            ? sendmsg(link->fd, message, MSG_DONTWAIT | MSG_NOSIGNAL)
            : recvmsg(link->fd, message, MSG_DONTWAIT);

        if (moved > 0) {
            rest->iov_base += moved;
            rest->iov_len -= moved;
            message->msg_controllen = 0;
        } else if (moved == 0 || errno == EPIPE || errno == ECONNRESET) {
            return fail(link, "the server closed the connection", errp);
        } else if (errno != EAGAIN && errno != EINTR) {
            return fail(link, strerror(errno), errp);
        } else {
            int64_t left = deadline - now_ms();

            if (left <= 0) {
                return fail(link, "the server did not answer in time", errp);
            }
            poll(&ready, 1, MIN(left, INT_MAX));
        }
    }
    return true;
}

static bool receive(EhcaLink *link, void *data, size_t size, Error **errp)
{
    struct iovec vector = { data, size };
    struct msghdr message = { .msg_iov = &vector, .msg_iovlen = 1 };

    return transfer(link, &message, POLLIN, errp);
}

static bool receive_reply(EhcaLink *link, uint16_t command, Reply *reply,
                          Error **errp)
{
    Header header;

    if (!receive(link, &header, sizeof(header), errp)) {
        return false;
    }
    if (header.id != link->message_id || header.command != command ||
        (header.flags & FLAG_TYPE) != FLAG_TYPE_REPLY ||
        header.size < sizeof(header) ||
        header.size - sizeof(header) > sizeof(reply->bytes)) {
        return fail(link, "the answer is not a vfio-user reply", errp);
    }
    if (header.flags & FLAG_ERROR) {
        g_autofree char *reason = g_strdup_printf(
            "the server refused vfio-user command %u: %s", command,
            strerror(header.error));

        return fail(link, reason, errp);
    }
    reply->size = header.size - sizeof(header);
    return receive(link, reply->bytes, reply->size, errp);
}

/* Sends a command, with @fd unless that is NO_FD. With no @reply it is posted. */
static bool request(EhcaLink *link, uint16_t command, const void *body,
                    size_t size, int fd, Reply *reply, Error **errp)
{
    struct {
        Header header;
        uint8_t body[sizeof(Piece)];
    } out = {
        .header.id = ++link->message_id,
        .header.command = command,
        .header.size = sizeof(Header) + size,
        .header.flags = reply ? 0 : FLAG_NO_REPLY,
    };
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(fd))];
    } rights = {
        .header.cmsg_len = CMSG_LEN(sizeof(fd)),
        .header.cmsg_level = SOL_SOCKET,
        .header.cmsg_type = SCM_RIGHTS,
    };
    struct iovec vector = { &out, out.header.size };
    struct msghdr message = { .msg_iov = &vector, .msg_iovlen = 1 };

    if (!ehca_link_is_open(link)) {
        return fail(link, "the server is gone", errp);
    }
    assert(size <= sizeof(out.body));
    memcpy(out.body, body, size);
    if (fd != NO_FD) {
        memcpy(CMSG_DATA(&rights.header), &fd, sizeof(fd));
        message.msg_control = &rights;
        message.msg_controllen = sizeof(rights);
    }
    return transfer(link, &message, POLLOUT, errp) &&
           (!reply || receive_reply(link, command, reply, errp));
}

bool ehca_link_open(EhcaLink *link, const char *path, Error **errp)
{
    const Version ours = { 0, 1, "{\"capabilities\":{}}" };
    Reply reply;

    link->fd = unix_connect(path, errp);
    if (link->fd < 0 || !request(link, COMMAND_VERSION, &ours, sizeof(ours),
                                 NO_FD, &reply, errp)) {
        return false;
    }
    if (reply.size < offsetof(Version, capabilities) ||
        reply.version.major != ours.major) {
        return fail(link, "the server speaks another vfio-user version", errp);
    }
    return true;
}

bool ehca_link_reset(EhcaLink *link, Error **errp)
{
    Reply reply;

    return request(link, COMMAND_DEVICE_RESET, "", 0, NO_FD, &reply, errp);
}

bool ehca_link_share_memory(EhcaLink *link, int fd, uint64_t size, Error **errp)
{
    const struct {
        uint32_t argsz, flags;
        uint64_t offset, address, size;
    } map = { sizeof(map), DMA_READ_WRITE, 0, 0, size };
    Reply reply;

    return request(link, COMMAND_DMA_MAP, &map, sizeof(map), fd, &reply, errp);
}

bool ehca_link_set_vector(EhcaLink *link, uint32_t vector, int eventfd,
                          Error **errp)
{
    const struct {
        uint32_t argsz, flags, index, start, count;
    } set = { sizeof(set), IRQ_TRIGGER_EVENTFD, IRQ_INDEX_MSIX, vector, 1 };
    Reply reply;

    return request(link, COMMAND_SET_IRQS, &set, sizeof(set), eventfd, &reply,
                   errp);
}

bool ehca_link_read(EhcaLink *link, EhcaRegion region, uint64_t offset,
                    void *data, uint32_t count, Error **errp)
{
    const Access access = { offset, region, count };
    Reply reply;

    assert(count <= sizeof(access.data));
    if (!request(link, COMMAND_REGION_READ, &access, offsetof(Access, data),
                 NO_FD, &reply, errp)) {
        return false;
    }
    if (reply.size != offsetof(Access, data) + count) {
        return fail(link, "the answer to a read has the wrong size", errp);
    }
    memcpy(data, reply.access.data, count);
    return true;
}

bool ehca_link_write(EhcaLink *link, EhcaRegion region, uint64_t offset,
                     const void *data, uint32_t count, Error **errp)
{
    Access access = { offset, region, count };

    assert(count <= sizeof(access.data));
    memcpy(access.data, data, count);
    return request(link, COMMAND_REGION_WRITE, &access,
                   offsetof(Access, data) + count, NO_FD, NULL, errp);
}

bool ehca_link_set_state(EhcaLink *link, EhcaState state, Error **errp)
{
    const struct {
        uint32_t argsz, flags, state, data_fd;
    } set = { sizeof(set), FEATURE_SET | FEATURE_DEVICE_STATE, state, NO_FD };
    Reply reply;

    return request(link, COMMAND_DEVICE_FEATURE, &set, sizeof(set), NO_FD,
                   &reply, errp);
}

bool ehca_link_save(EhcaLink *link, GByteArray *state, Error **errp)
{
    const Piece wanted = { sizeof(wanted), sizeof(wanted.data) };
    Reply reply;

    if (!ehca_link_set_state(link, EHCA_STOP_COPY, errp)) {
        return false;
    }
    do {
        if (!request(link, COMMAND_MIG_DATA_READ, &wanted,
                     offsetof(Piece, data), NO_FD, &reply, errp)) {
            return false;
        }
        if (reply.size < offsetof(Piece, data) ||
            reply.size - offsetof(Piece, data) != reply.piece.size ||
            reply.piece.size > MIN(wanted.size, INT32_MAX - state->len)) {
            return fail(link, "a piece of state has the wrong size", errp);
        }
        g_byte_array_append(state, reply.piece.data, reply.piece.size);
    } while (reply.piece.size == wanted.size);
    return ehca_link_set_state(link, EHCA_STOP, errp);
}

bool ehca_link_restore(EhcaLink *link, const uint8_t *state, size_t size,
                       Error **errp)
{
    Piece piece = { sizeof(piece) };
    Reply reply;

    if (!ehca_link_set_state(link, EHCA_RESUMING, errp)) {
        return false;
    }
    for (size_t done = 0; done < size; done += piece.size) {
        piece.size = MIN(size - done, sizeof(piece.data));
        memcpy(piece.data, state + done, piece.size);
        if (!request(link, COMMAND_MIG_DATA_WRITE, &piece,
                     offsetof(Piece, data) + piece.size, NO_FD, &reply, errp)) {
            return false;
        }
    }
    return ehca_link_set_state(link, EHCA_STOP, errp);
}

bool ehca_link_log(EhcaLink *link, bool on, Error **errp)
{
    /* With no ranges, all writes are logged. */
    const struct {
        uint32_t argsz, flags;
        uint64_t page_size;
        uint32_t ranges, reserved;
    } set = {
        sizeof(set),
        FEATURE_SET | (on ? FEATURE_LOGGING_START : FEATURE_LOGGING_STOP),
        EHCA_LINK_LOG_PAGE,
    };
    Reply reply;

    return request(link, COMMAND_DEVICE_FEATURE, &set, sizeof(set), NO_FD,
                   &reply, errp);
}

bool ehca_link_take_log(EhcaLink *link, uint64_t address, EhcaDirtyPages *pages,
                        Error **errp)
{
    const Report get = {
        sizeof(get), FEATURE_GET | FEATURE_LOGGING_REPORT,
        address, EHCA_LINK_LOG_SPAN, EHCA_LINK_LOG_PAGE,
    };
    Reply reply;

    if (!request(link, COMMAND_DEVICE_FEATURE, &get, offsetof(Report, pages),
                 NO_FD, &reply, errp)) {
        return false;
    }
    if (reply.size != sizeof(Report)) {
        return fail(link, "a dirty bitmap has the wrong size", errp);
    }
    *pages = reply.report.pages;
    return true;
}
