//! What a program can ask about a port.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};

use btl_verbs_soft_core::fabric::{Port, Transport};
use libc::EINVAL;

use super::Context;
use crate::boundary::*;
use crate::objects::Handle;
use crate::sys::*;

const LINK_UP: u8 = 5;
const LINK_POLLING: u8 = 2;

fn port_of(context: Handle<Context>, call: &str, number: impl TryInto<u8>) -> Result<&'static Port> {
    let context = context.get()?;
    context.enter(call)?;
    number.try_into().ok().and_then(|number| context.card.port(number)).ok_or(EINVAL)
}

/// The exported call fills only the fields that the oldest callers have.
type OldPortAttr = [u8; offset_of!(ibv_port_attr, port_cap_flags2)];

#[unsafe(no_mangle)]
extern "C" fn ibv_query_port(context: Handle<Context>, number: u8, out: Out<OldPortAttr>) -> c_int {
    or_errno(|| {
        let port = port_of(context, "ibv_query_port", number)?;
        let context = context.get()?;
        let (is_up, is_ib) = (context.adapter.view.is_up(port), port.transport == Transport::Ib);
        let attr = ibv_port_attr {
            state: if is_up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
            max_mtu: IBV_MTU_4096,
            active_mtu: port.mtu_code(),
            gid_tbl_len: port.gids.len() as c_int,
            port_cap_flags: IBV_PORT_CM_SUP,
            max_msg_sz: context.card.limits.max_msg_sz,
            pkey_tbl_len: port.pkeys().count() as u16,
            lid: port.lid(),
            sm_lid: is_ib.into(),
            max_vl_num: if is_ib { 4 } else { 1 },
            active_width: port.width,
            active_speed: port.speed,
            phys_state: if is_up { LINK_UP } else { LINK_POLLING },
            link_layer: if is_ib { IBV_LINK_LAYER_INFINIBAND } else { IBV_LINK_LAYER_ETHERNET } as u8,
            flags: if port.transport == Transport::Roce { IB_UVERBS_QPF_GRH_REQUIRED as u8 } else { 0 },
            ..Default::default()
        };
        // SAFETY: it is a prefix of the structure, without padding.
        out.write(unsafe { std::mem::transmute_copy(&attr) });
        Ok(())
    })
}

fn gid_entry(port: &Port, index: u32) -> Result<ibv_gid_entry> {
    Ok(ibv_gid_entry {
        gid: ibv_gid { raw: *port.gids.get(index as usize).ok_or(EINVAL)? },
        gid_index: index,
        port_num: port.number.into(),
        gid_type: if port.transport == Transport::Roce { IBV_GID_TYPE_ROCE_V2 } else { IBV_GID_TYPE_IB },
        ndev_ifindex: 0,
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(context: Handle<Context>, number: u8, index: u32, gid: Out<ibv_gid>) -> c_int {
    or_minus_one(|| {
        gid.write(gid_entry(port_of(context, "ibv_query_gid", number)?, index)?.gid);
        Ok(())
    })
}

/// Private to rdma-core's own tools. The type is 1 for RoCE v2, and otherwise 0.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(context: Handle<Context>, number: u8, index: u32, kind: Out<u32>) -> c_int {
    or_minus_one(|| {
        let entry = gid_entry(port_of(context, "ibv_query_gid_ex", number)?, index)?;
        kind.write((entry.gid_type == IBV_GID_TYPE_ROCE_V2).into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn _ibv_query_gid_ex(
    context: Handle<Context>,
    number: u32,
    index: u32,
    entry: Out<ibv_gid_entry>,
    flags: u32,
    entry_size: usize,
) -> c_int {
    or_errno(|| {
        valid(flags == 0 && entry_size >= size_of::<ibv_gid_entry>())?;
        entry.write(gid_entry(port_of(context, "ibv_query_gid_ex", number)?, index)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: Handle<Context>,
    entries: *mut MaybeUninit<ibv_gid_entry>,
    room: usize,
    flags: u32,
    entry_size: usize,
) -> isize {
    let fill = || {
        let context = context.get()?;
        context.enter("ibv_query_gid_table")?;
        valid(flags == 0 && entry_size == size_of::<ibv_gid_entry>())?;
        let ports = context.card.ports.iter();
        let all: Vec<_> =
            ports.flat_map(|port| (0..).map_while(|index| gid_entry(port, index).ok())).collect();
        valid(all.len() <= room)?;
        // SAFETY: the caller gave room for this many.
        unsafe { entries.copy_from_nonoverlapping(all.as_ptr().cast(), all.len()) };
        Ok(all.len() as isize)
    };
    fill().unwrap_or_else(|errno: c_int| -errno as isize)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(context: Handle<Context>, number: u8, index: u32, pkey: Out<u16>) -> c_int {
    or_minus_one(|| {
        let found = port_of(context, "ibv_query_pkey", number)?.pkeys().nth(index as usize);
        pkey.write(found.ok_or(libc::ENOENT)?.to_be());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_pkey_index(context: Handle<Context>, number: u8, pkey: u16) -> c_int {
    or_return(-1, || {
        let found =
            port_of(context, "ibv_get_pkey_index", number)?.pkeys().position(|own| own.to_be() == pkey);
        Ok(found.ok_or(libc::ENOENT)? as c_int)
    })
}
