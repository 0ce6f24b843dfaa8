//! Paths and address handles.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;

use ehca_driver::mmio::query::HcaBlock;
use ehca_driver::{Address, GRH_SPACE, GlobalRoute, Path};

use crate::abi::*;
use crate::context::{Context, Opened};
use crate::error::{Error, Result, or_minus_one, or_null, require, within};
use crate::ethernet::{self, is_ethernet};
use crate::handle::{Body, Handle, Owned};
use crate::memory::Pd;

const MAX_FLOW_LABEL: u32 = 0xf_ffff;

pub(crate) type Ah = Handle<Addressee>;

pub(crate) struct Addressee {
    pub(crate) address: Address,
    _pd: Arc<Pd>,
}

impl Body for Addressee {
    type Public = ibv_ah;
    const HANDLE: Option<usize> = Some(std::mem::offset_of!(ibv_ah, handle));
}

impl ibv_ah_attr {
    /// `prefix`, such as `ah_attr.`, goes before a member's name in an error.
    pub(crate) fn check(&self, prefix: &str, limits: &HcaBlock) -> Result<()> {
        let check = |name, value: u32, range| within(format_args!("{prefix}{name}"), value, range);
        check("port_num", self.port_num.into(), 1..=limits.num_ports.get())?;
        check("sl", self.sl.into(), 0..=15)?;
        let rule = "a RoCE port addresses by GID: set is_global and grh.dgid";
        require(self.is_global != 0 || !is_ethernet(), rule)?;
        if self.is_global != 0 {
            check(
                "grh.sgid_index",
                self.grh.sgid_index.into(),
                0..=is_ethernet().into(),
            )?;
            // UCX sets the upper bits on a RoCE port, where Linux ignores them.
            if !is_ethernet() {
                check("grh.flow_label", self.grh.flow_label, 0..=MAX_FLOW_LABEL)?;
            }
        }
        Ok(())
    }

    /// The static rate is left out: an emulated link has no speed to hold back.
    pub(crate) fn path(&self) -> Path {
        Path {
            dlid: self.dlid,
            service_level: self.sl,
            path_bits: self.src_path_bits,
            static_rate: 0,
            grh: (self.is_global != 0).then_some(GlobalRoute {
                destination: self.grh.dgid.0,
                source_index: self.grh.sgid_index,
                traffic_class: self.grh.traffic_class,
                flow_label: self.grh.flow_label & MAX_FLOW_LABEL,
                hop_limit: match is_ethernet() {
                    true => ethernet::HOP_LIMIT,
                    false => self.grh.hop_limit,
                },
            }),
        }
    }

    pub(crate) fn new(path: &Path, port_num: u8) -> Self {
        let route = path.grh.unwrap_or_default();
        Self {
            grh: ibv_global_route {
                dgid: ibv_gid(route.destination),
                flow_label: route.flow_label,
                sgid_index: route.source_index,
                hop_limit: route.hop_limit,
                traffic_class: route.traffic_class,
            },
            dlid: path.dlid,
            sl: path.service_level,
            src_path_bits: path.path_bits,
            static_rate: 0,
            is_global: path.grh.is_some().into(),
            port_num,
        }
    }
}

fn create(pd: &Pd, port: u8, path: &Path) -> Result<*const Ah> {
    pd.require_usable()?;
    let body = Addressee {
        address: pd.context.driver()?.create_address(port, path)?,
        _pd: pd.share(),
    };
    let public = ibv_ah {
        context: pd.context.pointer(),
        pd: pd.pointer(),
        handle: 0,
    };
    Ok(Handle::create(&pd.context, public, body))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: &Pd, attr: &ibv_ah_attr) -> *const Ah {
    or_null("ibv_create_ah", || {
        attr.check("", &pd.context.adapter.limits)?;
        create(pd, attr.port_num, &attr.path())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_ah(ah: Owned<Addressee>) -> c_int {
    Handle::destroy("ibv_destroy_ah", ah)
}

/// The path back to the sender of a datagram.
///
/// # Safety
/// If `wc` has `IBV_WC_GRH`, `grh` must be NULL or point to the 40 bytes received, at any alignment.
unsafe fn reply_path(
    context: &Context,
    port: u8,
    wc: &ibv_wc,
    grh: *const ibv_grh,
) -> Result<Path> {
    let mut path = Path {
        service_level: wc.sl,
        path_bits: wc.dlid_path_bits,
        ..Path::to(wc.slid)
    };
    if wc.wc_flags & IBV_WC_GRH != 0 {
        require(!grh.is_null(), "the completion calls for a GRH")?;
        if is_ethernet() {
            // SAFETY: as the caller promises.
            let header = unsafe { grh.cast::<[u8; GRH_SPACE]>().read() };
            path.grh = Some(ethernet::reply_route(
                &header,
                context.driver()?.gid(port, 0)?,
            ));
            return Ok(path);
        }
        // SAFETY: as the caller promises.
        let grh = unsafe { grh.read_unaligned() };
        let is_multicast = grh.dgid.0[0] == 0xff;
        if !is_multicast && grh.dgid.0 != context.driver()?.gid(port, 0)? {
            return Err(Error::new(
                libc::ENOENT,
                "the datagram was for another port",
            ));
        }
        let word = u32::from_be(grh.version_tclass_flow);
        path.grh = Some(GlobalRoute {
            destination: grh.sgid.0,
            source_index: 0,
            traffic_class: (word >> 20) as u8,
            flow_label: word & MAX_FLOW_LABEL,
            hop_limit: u8::MAX,
        });
    }
    Ok(path)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_init_ah_from_wc(
    context: Opened,
    port: u8,
    wc: &ibv_wc,
    grh: *const ibv_grh,
    attr: &mut MaybeUninit<ibv_ah_attr>,
) -> c_int {
    or_minus_one("ibv_init_ah_from_wc", || {
        // SAFETY: the contract is the same.
        let path = unsafe { reply_path(&context, port, wc, grh) }?;
        attr.write(ibv_ah_attr::new(&path, port));
        Ok(0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_ah_from_wc(
    pd: &Pd,
    wc: &ibv_wc,
    grh: *const ibv_grh,
    port: u8,
) -> *const Ah {
    or_null("ibv_create_ah_from_wc", || {
        // SAFETY: the contract is the same.
        create(pd, port, &unsafe {
            reply_path(&pd.context, port, wc, grh)
        }?)
    })
}
