/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/* What rdma-core's private headers expect from its build system. */
#define HAVE_BUILTIN_CONSTANT_P 1
#define HAVE_BUILTIN_TYPES_COMPATIBLE_P 1
#define HAVE_STATEMENT_EXPR 1
#define HAVE_TYPEOF 1
