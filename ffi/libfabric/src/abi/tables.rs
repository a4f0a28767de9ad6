//! The tables of functions through which C calls a provider, and the faces that point to them.
//!
//! Each slot has the type that libfabric's header gives it, with `u32` for an enum. Only the
//! first argument is left open, so that a call takes its object as what the provider knows it to be.

use std::ffi::c_int;

use super::pointer::Ptr;
use super::structs::*;

/// A slot as it is declared here.
pub struct Slot {
    pub table: &'static str,
    pub name: &'static str,
    pub offset: usize,
    pub arguments: &'static str,
    pub result: &'static str,
}

/// What a call that is not offered returns.
trait Refusal {
    const REFUSAL: Self;
}

impl Refusal for c_int {
    const REFUSAL: Self = -libc::ENOSYS;
}

impl Refusal for isize {
    const REFUSAL: Self = -libc::ENOSYS as isize;
}

impl Refusal for u64 {
    const REFUSAL: Self = 0;
}

impl Refusal for Text {
    const REFUSAL: Self = Ptr::NULL;
}

macro_rules! tables {
    ($($table:ident { $($slot:ident($object:ident $(, $argument:ty)*) -> $result:ty;)* })*) => {
        $(
            #[repr(C)]
            pub struct $table<This = Ptr<fid>> {
                pub size: usize,
                $(pub $slot: extern "C" fn(This $(, $argument)*) -> $result,)*
            }

            impl<This> $table<This> {
                /// Every call returns `-FI_ENOSYS`.
                pub const NOT_OFFERED: Self = Self {
                    size: size_of::<Self>(),
                    $($slot: {
                        extern "C" fn refuse<This>(_: This $(, _: $argument)*) -> $result {
                            Refusal::REFUSAL
                        }
                        refuse
                    },)*
                };
            }
        )*

        pub const TABLES: &[(&str, usize)] = &[$((stringify!($table), size_of::<$table>())),*];
        pub const SLOTS: &[Slot] = &[$($(Slot {
            table: stringify!($table),
            name: stringify!($slot),
            offset: std::mem::offset_of!($table, $slot),
            arguments: stringify!(Ptr<$object> $(, $argument)*),
            result: stringify!($result),
        },)*)*];
    };
}

tables! {
    fi_ops {
        close(fid) -> c_int;
        bind(fid, Ptr<fid>, u64) -> c_int;
        control(fid, c_int, Void) -> c_int;
        ops_open(fid, Text, u64, Ptr<Void>, Void) -> c_int;
        tostr(fid, Text, usize) -> c_int;
        ops_set(fid, Text, u64, Void, Void) -> c_int;
    }
    fi_ops_fabric {
        domain(fid_fabric, Ptr<fi_info>, Out<fid_domain>, Void) -> c_int;
        passive_ep(fid_fabric, Ptr<fi_info>, Out<fid_pep>, Void) -> c_int;
        eq_open(fid_fabric, Ptr<fi_eq_attr>, Out<fid_eq>, Void) -> c_int;
        wait_open(fid_fabric, Ptr<fi_wait_attr>, Out<fid_wait>) -> c_int;
        trywait(fid_fabric, Ptr<Ptr<fid>>, c_int) -> c_int;
        domain2(fid_fabric, Ptr<fi_info>, Out<fid_domain>, u64, Void) -> c_int;
    }
    fi_ops_domain {
        av_open(fid_domain, Ptr<fi_av_attr>, Out<fid_av>, Void) -> c_int;
        cq_open(fid_domain, Ptr<fi_cq_attr>, Out<fid_cq>, Void) -> c_int;
        endpoint(fid_domain, Ptr<fi_info>, Out<fid_ep>, Void) -> c_int;
        scalable_ep(fid_domain, Ptr<fi_info>, Out<fid_ep>, Void) -> c_int;
        cntr_open(fid_domain, Ptr<fi_cntr_attr>, Out<fid_cntr>, Void) -> c_int;
        poll_open(fid_domain, Ptr<fi_poll_attr>, Out<fid_poll>) -> c_int;
        stx_ctx(fid_domain, Ptr<fi_tx_attr>, Out<fid_stx>, Void) -> c_int;
        srx_ctx(fid_domain, Ptr<fi_rx_attr>, Out<fid_ep>, Void) -> c_int;
        query_atomic(fid_domain, u32, u32, Ptr<fi_atomic_attr>, u64) -> c_int;
        query_collective(fid_domain, u32, Ptr<fi_collective_attr>, u64) -> c_int;
        endpoint2(fid_domain, Ptr<fi_info>, Out<fid_ep>, u64, Void) -> c_int;
    }
    fi_ops_mr {
        reg(fid, Void, usize, u64, u64, u64, u64, Out<fid_mr>, Void) -> c_int;
        regv(fid, Ptr<iovec>, usize, u64, u64, u64, u64, Out<fid_mr>, Void) -> c_int;
        regattr(fid, Ptr<fi_mr_attr>, u64, Out<fid_mr>) -> c_int;
    }
    fi_ops_av {
        insert(fid_av, Void, usize, Ptr<u64>, u64, Void) -> c_int;
        insertsvc(fid_av, Text, Text, Ptr<u64>, u64, Void) -> c_int;
        insertsym(fid_av, Text, usize, Text, usize, Ptr<u64>, u64, Void) -> c_int;
        remove(fid_av, Ptr<u64>, usize, u64) -> c_int;
        lookup(fid_av, u64, Void, Ptr<usize>) -> c_int;
        straddr(fid_av, Void, Text, Ptr<usize>) -> Text;
        av_set(fid_av, Ptr<fi_av_set_attr>, Out<fid_av_set>, Void) -> c_int;
    }
    fi_ops_cq {
        read(fid_cq, Void, usize) -> isize;
        readfrom(fid_cq, Void, usize, Ptr<u64>) -> isize;
        readerr(fid_cq, Ptr<fi_cq_err_entry>, u64) -> isize;
        sread(fid_cq, Void, usize, Void, c_int) -> isize;
        sreadfrom(fid_cq, Void, usize, Ptr<u64>, Void, c_int) -> isize;
        signal(fid_cq) -> c_int;
        strerror(fid_cq, c_int, Void, Text, usize) -> Text;
    }
    fi_ops_cntr {
        read(fid_cntr) -> u64;
        readerr(fid_cntr) -> u64;
        add(fid_cntr, u64) -> c_int;
        set(fid_cntr, u64) -> c_int;
        wait(fid_cntr, u64, c_int) -> c_int;
        adderr(fid_cntr, u64) -> c_int;
        seterr(fid_cntr, u64) -> c_int;
    }
    fi_ops_eq {
        read(fid_eq, Ptr<u32>, Void, usize, u64) -> isize;
        readerr(fid_eq, Ptr<fi_eq_err_entry>, u64) -> isize;
        write(fid_eq, u32, Void, usize, u64) -> isize;
        sread(fid_eq, Ptr<u32>, Void, usize, c_int, u64) -> isize;
        strerror(fid_eq, c_int, Void, Text, usize) -> Text;
    }
    fi_ops_ep {
        cancel(fid, Void) -> isize;
        getopt(fid, c_int, c_int, Void, Ptr<usize>) -> c_int;
        setopt(fid, c_int, c_int, Void, usize) -> c_int;
        tx_ctx(fid_ep, c_int, Ptr<fi_tx_attr>, Out<fid_ep>, Void) -> c_int;
        rx_ctx(fid_ep, c_int, Ptr<fi_rx_attr>, Out<fid_ep>, Void) -> c_int;
        rx_size_left(fid_ep) -> isize;
        tx_size_left(fid_ep) -> isize;
    }
    fi_ops_cm {
        setname(fid, Void, usize) -> c_int;
        getname(fid, Void, Ptr<usize>) -> c_int;
        getpeer(fid_ep, Void, Ptr<usize>) -> c_int;
        connect(fid_ep, Void, Void, usize) -> c_int;
        listen(fid_pep) -> c_int;
        accept(fid_ep, Void, usize) -> c_int;
        reject(fid_pep, Ptr<fid>, Void, usize) -> c_int;
        shutdown(fid_ep, u64) -> c_int;
        join(fid_ep, Void, u64, Out<fid_mc>, Void) -> c_int;
    }
    fi_ops_msg {
        recv(fid_ep, Void, usize, Void, u64, Void) -> isize;
        recvv(fid_ep, Ptr<iovec>, Ptr<Void>, usize, u64, Void) -> isize;
        recvmsg(fid_ep, Ptr<fi_msg>, u64) -> isize;
        send(fid_ep, Void, usize, Void, u64, Void) -> isize;
        sendv(fid_ep, Ptr<iovec>, Ptr<Void>, usize, u64, Void) -> isize;
        sendmsg(fid_ep, Ptr<fi_msg>, u64) -> isize;
        inject(fid_ep, Void, usize, u64) -> isize;
        senddata(fid_ep, Void, usize, Void, u64, u64, Void) -> isize;
        injectdata(fid_ep, Void, usize, u64, u64) -> isize;
    }
    fi_ops_tagged {
        recv(fid_ep, Void, usize, Void, u64, u64, u64, Void) -> isize;
        recvv(fid_ep, Ptr<iovec>, Ptr<Void>, usize, u64, u64, u64, Void) -> isize;
        recvmsg(fid_ep, Ptr<fi_msg_tagged>, u64) -> isize;
        send(fid_ep, Void, usize, Void, u64, u64, Void) -> isize;
        sendv(fid_ep, Ptr<iovec>, Ptr<Void>, usize, u64, u64, Void) -> isize;
        sendmsg(fid_ep, Ptr<fi_msg_tagged>, u64) -> isize;
        inject(fid_ep, Void, usize, u64, u64) -> isize;
        senddata(fid_ep, Void, usize, Void, u64, u64, u64, Void) -> isize;
        injectdata(fid_ep, Void, usize, u64, u64, u64) -> isize;
    }
    fi_ops_rma {
        read(fid_ep, Void, usize, Void, u64, u64, u64, Void) -> isize;
        readv(fid_ep, Ptr<iovec>, Ptr<Void>, usize, u64, u64, u64, Void) -> isize;
        readmsg(fid_ep, Ptr<fi_msg_rma>, u64) -> isize;
        write(fid_ep, Void, usize, Void, u64, u64, u64, Void) -> isize;
        writev(fid_ep, Ptr<iovec>, Ptr<Void>, usize, u64, u64, u64, Void) -> isize;
        writemsg(fid_ep, Ptr<fi_msg_rma>, u64) -> isize;
        inject(fid_ep, Void, usize, u64, u64, u64) -> isize;
        writedata(fid_ep, Void, usize, Void, u64, u64, u64, u64, Void) -> isize;
        injectdata(fid_ep, Void, usize, u64, u64, u64, u64) -> isize;
    }
    fi_ops_atomic {
        write(fid_ep, Void, usize, Void, u64, u64, u64, u32, u32, Void) -> isize;
        writev(fid_ep, Ptr<fi_ioc>, Ptr<Void>, usize, u64, u64, u64, u32, u32, Void) -> isize;
        writemsg(fid_ep, Ptr<fi_msg_atomic>, u64) -> isize;
        inject(fid_ep, Void, usize, u64, u64, u64, u32, u32) -> isize;
        readwrite(fid_ep, Void, usize, Void, Void, Void, u64, u64, u64, u32, u32, Void) -> isize;
        readwritev(
            fid_ep, Ptr<fi_ioc>, Ptr<Void>, usize, Ptr<fi_ioc>, Ptr<Void>, usize,
            u64, u64, u64, u32, u32, Void
        ) -> isize;
        readwritemsg(fid_ep, Ptr<fi_msg_atomic>, Ptr<fi_ioc>, Ptr<Void>, usize, u64) -> isize;
        compwrite(
            fid_ep, Void, usize, Void, Void, Void, Void, Void, u64, u64, u64, u32, u32, Void
        ) -> isize;
        compwritev(
            fid_ep, Ptr<fi_ioc>, Ptr<Void>, usize, Ptr<fi_ioc>, Ptr<Void>, usize,
            Ptr<fi_ioc>, Ptr<Void>, usize, u64, u64, u64, u32, u32, Void
        ) -> isize;
        compwritemsg(
            fid_ep, Ptr<fi_msg_atomic>, Ptr<fi_ioc>, Ptr<Void>, usize,
            Ptr<fi_ioc>, Ptr<Void>, usize, u64
        ) -> isize;
        writevalid(fid_ep, u32, u32, Ptr<usize>) -> c_int;
        readwritevalid(fid_ep, u32, u32, Ptr<usize>) -> c_int;
        compwritevalid(fid_ep, u32, u32, Ptr<usize>) -> c_int;
    }
    fi_ops_collective {
        barrier(fid_ep, u64, Void) -> isize;
        broadcast(fid_ep, Void, usize, Void, u64, u64, u32, u64, Void) -> isize;
        alltoall(fid_ep, Void, usize, Void, Void, Void, u64, u32, u64, Void) -> isize;
        allreduce(fid_ep, Void, usize, Void, Void, Void, u64, u32, u32, u64, Void) -> isize;
        allgather(fid_ep, Void, usize, Void, Void, Void, u64, u32, u64, Void) -> isize;
        reduce_scatter(fid_ep, Void, usize, Void, Void, Void, u64, u32, u32, u64, Void) -> isize;
        reduce(fid_ep, Void, usize, Void, Void, Void, u64, u64, u32, u32, u64, Void) -> isize;
        scatter(fid_ep, Void, usize, Void, Void, Void, u64, u64, u32, u64, Void) -> isize;
        gather(fid_ep, Void, usize, Void, Void, Void, u64, u64, u32, u64, Void) -> isize;
        msg(fid_ep, Ptr<fi_msg_collective>, Ptr<fi_ioc>, Ptr<Void>, usize, u64) -> isize;
        barrier2(fid_ep, u64, u64, Void) -> isize;
    }
}

pub type GetInfo = extern "C" fn(u32, Text, Text, u64, Ptr<fi_info>, Out<fi_info>) -> c_int;
pub type OpenFabric = extern "C" fn(Ptr<fi_fabric_attr>, Out<fid_fabric>, Void) -> c_int;
pub type CopyFromDevice = extern "C" fn(Void, usize, u32, u64, Ptr<iovec>, usize, u64) -> isize;
pub type CopyToDevice = extern "C" fn(u32, u64, Ptr<iovec>, usize, u64, Void, usize) -> isize;

structs! {
    FACES;

    fi_hmem_override_ops {
        size: usize, copy_from_hmem_iov: Option<CopyFromDevice>,
        copy_to_hmem_iov: Option<CopyToDevice>,
    }

    fi_provider {
        version: u32, fi_version: u32, context: [usize; 4], name: Text, getinfo: Option<GetInfo>,
        fabric: Option<OpenFabric>, cleanup: Option<extern "C" fn()>,
    }

    fid_fabric { fid: fid, ops: Ptr<fi_ops_fabric>, api_version: u32 }
    fid_domain { fid: fid, ops: Ptr<fi_ops_domain>, mr: Ptr<fi_ops_mr> }
    fid_av { fid: fid, ops: Ptr<fi_ops_av> }
    fid_cq { fid: fid, ops: Ptr<fi_ops_cq> }
    fid_cntr { fid: fid, ops: Ptr<fi_ops_cntr> }
    fid_eq { fid: fid, ops: Ptr<fi_ops_eq> }
    fid_mr { fid: fid, mem_desc: Void, key: u64 }
    fid_stx { fid: fid, ops: Ptr<fi_ops_ep> }
    fid_pep { fid: fid, ops: Ptr<fi_ops_ep>, cm: Ptr<fi_ops_cm> }
    fid_ep {
        fid: fid, ops: Ptr<fi_ops_ep>, cm: Ptr<fi_ops_cm>, msg: Ptr<fi_ops_msg>,
        rma: Ptr<fi_ops_rma>, tagged: Ptr<fi_ops_tagged>, atomic: Ptr<fi_ops_atomic>,
        collective: Ptr<fi_ops_collective>,
    }
}
