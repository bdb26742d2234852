//! Address vectors, and the handles that hold them for datagrams.

use std::ffi::c_int;
use std::sync::Arc;

use btl_verbs_soft_core::fabric::{Gid, Port, Transport};
use btl_verbs_soft_core::shared::Kind;
use libc::EINVAL;

use super::{Context, Pd};
use crate::boundary::*;
use crate::objects::{Handle, Object, address_of};
use crate::sys::*;

/// The room that every datagram receive leaves for a routing header.
pub const GRH_BYTES: usize = size_of::<ibv_grh>();

#[derive(Clone, Copy)]
pub struct Path {
    pub from: &'static Port,
    /// `None` if no port has the address.
    pub to: Option<&'static Port>,
    pub service_level: u8,
    /// The source and the destination, if the path has a routing header.
    pub gids: Option<(Gid, Gid)>,
}

impl Path {
    pub fn new(context: &Context, attr: &ibv_ah_attr) -> Result<Self> {
        let from = context.card.port(attr.port_num).ok_or(EINVAL)?;
        // SAFETY: any bytes are a valid GID.
        let destination = unsafe { attr.grh.dgid.raw };
        let source = || from.gids.get(usize::from(attr.grh.sgid_index)).copied().ok_or(EINVAL);
        let gids = if attr.is_global == 0 { None } else { Some((source()?, destination)) };
        let is_ib = from.transport == Transport::Ib;
        valid(attr.sl < 16 && (is_ib || gids.is_some()))?;
        let to = context.adapter.view.fabric.ports().find(|port| {
            let has_gid = gids.is_none() || port.gids.contains(&destination);
            port.is_cabled_to(from) && has_gid && (!is_ib || port.lid() == attr.dlid)
        });
        Ok(Self { from, to, service_level: attr.sl, gids })
    }

    pub fn routing_header(&self) -> [u8; GRH_BYTES] {
        let mut header = [0; GRH_BYTES];
        if let Some((source, destination)) = self.gids {
            header[0] = 6 << 4;
            header[8..24].copy_from_slice(&source);
            header[24..].copy_from_slice(&destination);
        }
        header
    }
}

#[repr(C)]
pub struct Ah {
    public: Public<ibv_ah>,
    context: Arc<Context>,
    pub path: Path,
}

impl Object for Ah {
    const KIND: Kind = Kind::Ah;
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: Handle<Pd>, attr: &ibv_ah_attr) -> *mut ibv_ah {
    or_null(|| {
        let pd = pd.get()?;
        let context = pd.context.clone();
        context.enter("ibv_create_ah")?;
        require(context.card.ud, libc::EOPNOTSUPP)?;
        let public =
            Public::new(ibv_ah { context: context.public.pointer(), pd: pd.public.pointer(), handle: 0 });
        let ah = Ah { public, path: Path::new(&context, attr)?, context };
        Ok(pd.context.adapter.create(None, [address_of(&pd)], |_| Ok(ah))?.public.pointer())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_ah(ah: Handle<Ah>) -> c_int {
    or_errno(|| {
        ah.get()?.context.admit("ibv_destroy_ah")?;
        ah.remove().map(drop)
    })
}
