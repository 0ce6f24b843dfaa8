/* SPDX-License-Identifier: GPL-2.0-only OR BSD-3-Clause */
/* What has changed in the RDMA core since Linux 6.1. Kbuild defines the EHCA_HAS_ macros. */
#ifndef EHCA_COMPAT_H
#define EHCA_COMPAT_H

/* The last parameter of create_cq, and the user data in it. */
#ifdef EHCA_HAS_CQ_BUNDLE
typedef struct uverbs_attr_bundle ehca_cq_caller;
#define ehca_cq_udata(caller) ((caller) ? &(caller)->driver_udata : NULL)
#else
typedef struct ib_udata ehca_cq_caller;
#define ehca_cq_udata(caller) (caller)
#endif

/* A parameter of reg_user_mr. It is always NULL, since the driver makes no DMA handles. */
#ifdef EHCA_HAS_DMAH
#define EHCA_DMAH_PARAMETER struct ib_dmah *dmah,
#else
#define EHCA_DMAH_PARAMETER
#endif

#ifndef EHCA_HAS_RESIZE_USER_CQ
#define resize_user_cq resize_cq
#endif

#ifdef EHCA_HAS_UNSIGNED_CQ_SIZE
typedef unsigned int ehca_cq_size;
#else
typedef int ehca_cq_size;
#endif

#ifndef EHCA_HAS_UMEM_GET_VA
#define ib_umem_get_va ib_umem_get
#endif

#endif
