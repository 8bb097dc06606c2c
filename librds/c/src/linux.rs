//! The numbers of upstream Linux's `<linux/rds.h>` and others that the `libc` crate lacks.

use libc::{c_int, c_uint};

pub const SOL_RDS: c_int = 276;

pub const RDS_CANCEL_SENT_TO: c_int = 1;
pub const RDS_GET_MR: c_int = 2;
pub const RDS_FREE_MR: c_int = 3;
pub const RDS_RECVERR: c_int = 5;
pub const RDS_CONG_MONITOR: c_int = 6;
pub const RDS_GET_MR_FOR_DEST: c_int = 7;
pub const SO_RDS_TRANSPORT: c_int = 8;

pub const RDS_TRANS_NONE: c_int = -1;
pub const RDS_TRANS_IB: c_int = 0;
pub const RDS_TRANS_GAP: c_int = 1;
pub const RDS_TRANS_TCP: c_int = 2;
/// What the kernel reports for a loopback address. It cannot be asked for.
pub const RDS_TRANS_LOOP: c_int = 3;

pub const SIOCRDSSETTOS: c_uint = 0x89e0;
pub const SIOCRDSGETTOS: c_uint = 0x89e1;

pub const RDS_CMSG_RDMA_ARGS: c_int = 1;
pub const RDS_CMSG_RDMA_DEST: c_int = 2;
pub const RDS_CMSG_RDMA_MAP: c_int = 3;
pub const RDS_CMSG_RDMA_STATUS: c_int = 4;
pub const RDS_CMSG_CONG_UPDATE: c_int = 5;
pub const RDS_CMSG_ATOMIC_FADD: c_int = 6;
pub const RDS_CMSG_ATOMIC_CSWP: c_int = 7;
pub const RDS_CMSG_MASKED_ATOMIC_FADD: c_int = 8;
pub const RDS_CMSG_MASKED_ATOMIC_CSWP: c_int = 9;

pub const RDS_RDMA_READWRITE: u64 = 0x01;
pub const RDS_RDMA_USE_ONCE: u64 = 0x08;
pub const RDS_RDMA_NOTIFY_ME: u64 = 0x20;
pub const RDS_RDMA_SILENT: u64 = 0x40;
/// These three are `librds.h`'s own.
pub const RDS_RDMA_READ_ONLY: u64 = 1 << 32;
pub const RDS_RDMA_WRITE_ONLY: u64 = 1 << 33;
pub const RDS_RDMA_ATOMIC: u64 = 1 << 34;

pub const RDS_INFO_COUNTERS: c_int = 10000;
pub const RDS_INFO_CONNECTIONS: c_int = 10001;
pub const RDS_INFO_SEND_MESSAGES: c_int = 10003;
pub const RDS_INFO_RETRANS_MESSAGES: c_int = 10004;
pub const RDS_INFO_RECV_MESSAGES: c_int = 10005;
pub const RDS_INFO_SOCKETS: c_int = 10006;
pub const RDS_INFO_TCP_SOCKETS: c_int = 10007;
pub const RDS_INFO_IB_CONNECTIONS: c_int = 10008;
pub const RDS6_INFO_CONNECTIONS: c_int = 10011;
pub const RDS6_INFO_SEND_MESSAGES: c_int = 10012;
pub const RDS6_INFO_RETRANS_MESSAGES: c_int = 10013;
pub const RDS6_INFO_RECV_MESSAGES: c_int = 10014;
pub const RDS6_INFO_SOCKETS: c_int = 10015;
pub const RDS6_INFO_TCP_SOCKETS: c_int = 10016;
pub const RDS6_INFO_IB_CONNECTIONS: c_int = 10017;

pub const SO_TIMESTAMP_NEW: c_int = 63;
pub const SO_TIMESTAMPNS_NEW: c_int = 64;
pub const SO_RCVTIMEO_NEW: c_int = 66;
pub const SO_SNDTIMEO_NEW: c_int = 67;
pub const SO_PASSPIDFD: c_int = 76;
pub const SO_PEERPIDFD: c_int = 77;

/// Marks a 32-bit caller inside the kernel. No application may pass it.
pub const MSG_CMSG_COMPAT: c_int = c_int::MIN;
