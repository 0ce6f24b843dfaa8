//! Work queue entries. IBM's `ehca_wqe` is a header and a union; here each part is a structure.
//!
//! | Entry | From 0x20 | Scatter list at |
//! |---|---|---|
//! | RC or UC send | [`Remote`] | [`SGE_OFFSET`] |
//! | UD send | [`AddressVector`] | [`UD_SGE_OFFSET`] |
//! | Window bind | [`Bind`] | none |
//! | Fast registration | [`FastRegister`] | none |
//! | Local invalidation | unused | none |
//! | Receive | unused | [`SGE_OFFSET`] |

use zerocopy::big_endian::{U16, U32, U64};

constants! {
    "wqe" {
        /// Where the scatter list starts in every entry but a UD send.
        SGE_OFFSET: usize = 0x40,
        /// Where the scatter list starts in a UD send.
        UD_SGE_OFFSET: usize = 0x60,
        /// The most scatter entries in one work queue entry.
        MAX_SGES: usize = 252,
        /// The bit of `lnh` in an address vector that asks for a GRH.
        LNH_GRH: u8 = 0x01,
        /// Our extension: the bit of `lnh` which says that `grh_word_0` has the fields of `qpedx_phh`.
        LNH_WIRE_GRH: u8 = 0x02,
    }
}

layout! {
    /// The start of every entry.
    Header = "ehca_wqe_header" at 0 {
        work_request_id: U64,
        optype: u8,
        wr_flag: u8,
        /// The P_Key index of a send on QP1.
        pkeyi: U16,
        wqef: u8,
        nr_of_data_seg: u8,
        wqe_provided_slid: U16,
        /// Shifted left by 8.
        destination_qp_number: U32,
        /// With [`WorkFlags::INLINE`], the number of bytes of data.
        resync_psn_sqp: U32,
        /// The Q_Key of a UD send.
        local_ee_context_qkey: U32,
        /// Also the key of a local invalidation, or of a send with [`WorkFlags::INVALIDATE`].
        immediate_data: U32,
    }
}

layout! {
    /// The remote side of an RC or UC request.
    Remote = "ehca_wqe_remote" at 0x20 {
        remote_virtual_address: U64,
        rkey: U32,
        reserved: U32,
        /// The value to compare or add. Otherwise the total length, which the device ignores.
        atomic_1st_op_dma_len: U64,
        /// The value to swap in.
        atomic_2nd_op: U64,
    }
}

layout! {
    /// The destination of a UD send.
    AddressVector = "ehca_ud_av" at 0x20 {
        sl: u8,
        lnh: u8,
        dlid: U16,
        reserved1: u8,
        reserved2: u8,
        reserved3: u8,
        slid_path_bits: u8,
        reserved4: u8,
        ipd: u8,
        reserved5: u8,
        pmtu: u8,
        reserved6: U32,
        reserved7: U64,
        /// See [`av_grh`].
        grh_word_0: U64,
        /// The source GID, with the next word.
        grh_word_1: U64,
        grh_word_2: U64,
        /// The destination GID, with the next word.
        grh_word_3: U64,
        grh_word_4: U64,
    }
}

layout! {
    /// A request to bind a memory window. `old_rkey` names the window, and `lkey` the region.
    Bind = "ehca_wqe_bind" at 0x20 {
        reserved: U64,
        /// The new key, which may differ from `old_rkey` only in its low byte.
        rkey: U32,
        old_rkey: U32,
        reserved1: U64,
        reserved2: U64,
        virtual_address: U64,
        reserved3: U32,
        length: U32,
        reserved4: U32,
        reserved5: U16,
        reserved6: u8,
        /// [`BindRights`].
        lr_ctl: u8,
        lkey: U32,
        reserved7: U32,
        reserved8: U64,
        reserved9: U64,
        reserved10: U64,
        reserved11: U64,
    }
}

layout! {
    /// Our extension: a request to give a fast region its memory, its rights and a new key.
    FastRegister = "ehca_wqe_fast_register" at 0x20 {
        /// What peers and scatter lists call the first byte. It may be any number.
        virtual_address: U64,
        length: U64,
        /// The DMA address of a list of page addresses, or with `DIRECT` that of the first byte.
        page_list: U64,
        /// The region's key, with any low byte.
        key: U32,
        /// The page size code in the top byte, and the rights.
        access_word: U32,
        /// Where the first byte is in the first page.
        first_offset: U32,
        reserved: U32,
    }
}

layout! {
    /// One entry of a scatter list.
    Sge = "ehca_vsgentry" at 0 {
        vaddr: U64,
        lkey: U32,
        length: U32,
    }
}

words! {
    /// `grh_word_0` of an address vector. The first two fields are one bit off from the wire's.
    av_grh { TRAFFIC_CLASS: 4..=12 Ibm, FLOW_LABEL: 13..=31 Ibm, HOP_LIMIT: 56..=63 Ibm }
}

codes! {
    /// `optype` of a send entry or a completion. The two receive codes occur only in completions.
    Operation(u8) = "operation" {
        RECV = 0x01,
        RECV_RDMA_WITH_IMM = 0x02,
        BIND_MW = 0x04,
        /// Our extension: binds a type 2 window.
        BIND_TYPE_2 = 0x05,
        /// Our extension.
        FAST_REGISTER = 0x06,
        /// Our extension.
        LOCAL_INVALIDATE = 0x07,
        FETCH_ADD = 0x08,
        COMP_SWAP = 0x10,
        RDMA_WRITE = 0x20,
        RDMA_READ = 0x40,
        SEND = 0x80,
    }
}

flags! {
    /// `wr_flag`.
    WorkFlags(u8) = "work_flag" {
        SIGNALLED = 0x80,
        FENCE = 0x40,
        IMMEDIATE = 0x20,
        SOLICITED = 0x10,
        /// Our definition: the data stands in place of the scatter list.
        INLINE = 0x08,
        /// Our extension: an RC send has its receiver invalidate the key in `immediate_data`.
        INVALIDATE = 0x04,
    }
}

flags! {
    /// `wqef`.
    WqeFlags(u8) = "wqe_flag" {
        /// Complete the entry as purged, and send nothing.
        PURGE = 0x08,
    }
}

flags! {
    /// `lr_ctl` of a bind.
    BindRights(u8) = "bind_rights" {
        REMOTE_WRITE = 0x40,
        REMOTE_READ = 0x20,
        REMOTE_ATOMIC = 0x10,
        /// Our extension: peers call the first byte of a type 2 window 0.
        ZERO_BASED = 0x01,
    }
}
