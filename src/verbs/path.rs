//! InfiniBand path records, in the form in which the SA returns them and rdmacm takes them.

use super::sys;

/// The part of a path query that decides its result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PathKey {
    /// The source and the destination.
    pub gids: [[u8; 16]; 2],
    pub pkey: u16,
    /// rdmacm passes it to the SA as the QoS class, for IPv4 addresses only.
    pub type_of_service: Option<u8>,
}

/// The bytes of an `ibv_path_record`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PathRecord(pub [u64; 8]);

impl PathRecord {
    pub(super) fn from_c(path: &sys::ibv_sa_path_rec) -> Self {
        let pack = |selector: u8, value: u8| selector << 6 | value;
        let record = sys::ibv_path_record {
            dgid: path.dgid,
            sgid: path.sgid,
            dlid: path.dlid,
            slid: path.slid,
            flowlabel_hoplimit: (u32::from_be(path.flow_label) << 8 | u32::from(path.hop_limit)).to_be(),
            tclass: path.traffic_class,
            reversible_numpath: u8::from(path.reversible != 0) << 7 | 1,
            pkey: path.pkey,
            qosclass_sl: u16::from(path.sl).to_be(),
            mtu: pack(path.mtu_selector, path.mtu),
            rate: pack(path.rate_selector, path.rate),
            packetlifetime: pack(path.packet_life_time_selector, path.packet_life_time),
            ..Default::default()
        };
        // SAFETY: the record has no padding, and all its bytes are set.
        Self(unsafe { std::mem::transmute::<sys::ibv_path_record, [u64; 8]>(record) })
    }

    /// The kernel takes only a record with exactly these flags.
    pub(super) fn to_c(self) -> sys::ibv_path_data {
        sys::ibv_path_data {
            flags: sys::IBV_PATH_FLAG_GMP | sys::IBV_PATH_FLAG_PRIMARY | sys::IBV_PATH_FLAG_BIDIRECTIONAL,
            reserved: 0,
            // SAFETY: any bytes are a valid record.
            path: unsafe { std::mem::transmute::<[u64; 8], sys::ibv_path_record>(self.0) },
        }
    }
}

#[test]
fn a_record_has_the_layout_of_the_sa_attribute() {
    let path = sys::ibv_sa_path_rec {
        dgid: sys::ibv_gid { raw: [1; 16] },
        sgid: sys::ibv_gid { raw: [2; 16] },
        dlid: 0x0304_u16.to_be(),
        slid: 0x0506_u16.to_be(),
        flow_label: 0x7_0809_u32.to_be(),
        hop_limit: 10,
        traffic_class: 11,
        reversible: 1,
        pkey: 0x8001_u16.to_be(),
        sl: 12,
        mtu_selector: 2,
        mtu: 5,
        rate_selector: 2,
        rate: 16,
        packet_life_time_selector: 2,
        packet_life_time: 18,
        ..Default::default()
    };
    let fields = [3, 4, 5, 6, 7, 8, 9, 10, 11, 0x81, 0x80, 1, 0, 12, 0x85, 0x90, 0x92];
    let expected = [&[0; 8][..], &[1; 16], &[2; 16], &fields, &[0; 7]].concat();
    assert_eq!(PathRecord::from_c(&path).0.map(u64::to_ne_bytes).concat(), expected);
}
