//! The model of card, chosen by the environment.

use std::env;
use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::LazyLock;

use crate::{Gid, violation};

pub(crate) const MAX_MESSAGE: usize = 8928;
pub(crate) const MAX_INLINE: usize = 32;
pub(crate) const MAX_WIDE_INLINE: usize = 80;
pub(crate) const MAX_PAIRS: u16 = 256;
pub(crate) const MAX_SENDS: u32 = 4096;
pub(crate) const MAX_RECEIVE_BUFFERS: u32 = 32768;
pub(crate) const MAX_COMPLETIONS: u32 = 1 << 19;
pub(crate) const SEND_BUFFERS: u32 = 2;
pub(crate) const RECEIVE_BUFFERS: u32 = 3;

/// The host that is never plugged in.
pub(crate) const ABSENT_HOST: u8 = 255;

pub(crate) struct Settings {
    /// `SOFT_EFA_FABRIC`: only cards on the same fabric reach each other.
    pub(crate) fabric: String,
    /// `SOFT_EFA_HOST`: processes with the same number share their cards.
    pub(crate) host: u8,
    /// `SOFT_EFA_CARDS`: how many cards the host has.
    pub(crate) cards: u8,
    /// `SOFT_EFA_GENERATION`: the last digit of the PCI part id, 0xefa0 and up.
    pub(crate) generation: u32,
    /// `SOFT_EFA_READ`: whether it has RDMA read.
    pub(crate) read: bool,
    /// `SOFT_EFA_WRITE`: whether it has RDMA write.
    pub(crate) write: bool,
    /// `SOFT_EFA_UNSOLICITED`: whether an immediate can arrive without using up a receive.
    pub(crate) unsolicited: bool,
    /// `SOFT_EFA_WIDE`: whether send entries can have 128 bytes.
    pub(crate) wide: bool,
    /// `SOFT_EFA_IN_ORDER`: whether each aligned 128 bytes are said to be written in order.
    pub(crate) in_order: bool,
    /// `SOFT_EFA_RINGS`: whether programs may drive the rings, as from rdma-core 59 on.
    pub(crate) rings: bool,
    /// `SOFT_EFA_CALLS`: whether programs may post by verbs calls. Off, it shows that one does not.
    pub(crate) calls: bool,
    /// `SOFT_EFA_INTERRUPTS`: whether completion channels work.
    pub(crate) interrupts: bool,
    /// `SOFT_EFA_REORDER`: whether work is shuffled and delayed.
    pub(crate) reorder: bool,
    /// `SOFT_EFA_NOT_READY`: the percentage of sends that meet receiver-not-ready regardless.
    pub(crate) not_ready_percent: u32,
    /// `SOFT_EFA_MAX_HANDLES`: how many address handles a process may hold.
    pub(crate) max_handles: u16,
    /// `SOFT_EFA_MAX_RDMA`: the most bytes in one read or write.
    pub(crate) max_rdma: u32,
    /// `SOFT_EFA_MOVED`: how many bytes at the front of a read or write are really moved. Keys and
    /// bounds are still checked for all. It is for tests that count, and need many long transfers.
    pub(crate) moved: u32,
    /// `SOFT_EFA_TRACE`: whether to print all work and how it ended.
    pub(crate) trace: bool,
}

impl Settings {
    /// The most bytes in the widest send entry.
    pub(crate) fn max_inline(&self) -> usize {
        if self.wide { MAX_WIDE_INLINE } else { MAX_INLINE }
    }
}

pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let switch = |name, default: bool| number(name, u8::from(default), 0..=1) == 1;
    Settings {
        fabric: env::var("SOFT_EFA_FABRIC").unwrap_or_default(),
        host: number("HOST", 1, 1..=ABSENT_HOST - 1),
        cards: number("CARDS", 1, 0..=16),
        generation: number("GENERATION", 2, 0..=4),
        read: switch("READ", true),
        write: switch("WRITE", true),
        unsolicited: switch("UNSOLICITED", false),
        wide: switch("WIDE", false),
        in_order: switch("IN_ORDER", false),
        rings: switch("RINGS", true),
        calls: switch("CALLS", true),
        interrupts: switch("INTERRUPTS", true),
        reorder: switch("REORDER", true),
        not_ready_percent: number("NOT_READY", 0, 0..=100),
        max_handles: number("MAX_HANDLES", 1024, 1..=0xfffe),
        max_rdma: number("MAX_RDMA", 1 << 30, 1..=1 << 30),
        moved: number("MOVED", u32::MAX, MAX_MESSAGE as u32..=u32::MAX),
        trace: switch("TRACE", false),
    }
});

pub(crate) fn number<T>(name: &str, default: T, range: RangeInclusive<T>) -> T
where
    T: FromStr + PartialOrd + Debug,
{
    let Ok(text) = env::var(format!("SOFT_EFA_{name}")) else { return default };
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.unwrap_or_else(|| violation(format!("SOFT_EFA_{name}={text} is not in {range:?}")))
}

/// The GID of a card: `fe80::`, then its host and its number there.
pub(crate) fn gid(host: u8, card: u8) -> Gid {
    [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, host, card]
}

/// The host and card that a GID names, if it is one of ours.
pub(crate) fn locate(name: &Gid) -> Option<(u8, u8)> {
    let [.., host, card] = *name;
    (*name == gid(host, card)).then_some((host, card))
}
