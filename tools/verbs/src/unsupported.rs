//! The verbs that we refuse. Defining them gives each a line in the log, and covers those that the
//! real library would not pass to a provider.
//!
//! They are declared with no arguments, which is safe because in C the caller cleans those up.

use std::ffi::{c_int, c_void};

use crate::error::Error;

macro_rules! refuse {
    ($($($verb:ident),* -> $type:ty = $result:expr;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $verb() -> $type {
            Error::unsupported("this verb").report(stringify!($verb));
            $result
        }
    )*)*};
}

refuse! {
    ibv_import_device, ibv_import_pd, ibv_import_mr, ibv_import_dm, ibv_reg_dmabuf_mr,
    ibv_alloc_dmah, verbs_open_device -> *mut c_void = std::ptr::null_mut();
    ibv_query_ece, ibv_set_ece, ibv_resolve_eth_l2_from_gid,
    ibv_dealloc_dmah -> c_int = libc::EOPNOTSUPP;
    ibv_read_ibdev_sysfs_file -> c_int = -1;
    ibv_unimport_pd, ibv_unimport_mr, ibv_unimport_dm -> () = ();
}
