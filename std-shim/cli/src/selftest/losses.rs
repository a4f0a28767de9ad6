//! What was lost and sent again, by the counts of the endpoints and of this host's RDMA cards.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use cambric::Stats;

/// Drivers name their counters freely. Those of trouble have one of these in their names.
const TROUBLE: [&str; 7] = ["drop", "duplicate", "err", "nak", "retrans", "seq", "timeout"];

pub(super) struct Losses {
    retransmits: u64,
    not_ready: u64,
    dropped: u64,
    cards_at_first: BTreeMap<String, u64>,
}

impl Losses {
    pub(super) fn from_now() -> Self {
        Self { retransmits: 0, not_ready: 0, dropped: 0, cards_at_first: card_counters() }
    }

    pub(super) fn add(&mut self, stats: &Stats) {
        self.retransmits += stats.retransmits;
        self.not_ready += stats.not_ready;
        self.dropped += stats.dropped;
    }

    pub(super) fn report(&self) -> String {
        let Self { retransmits, not_ready, dropped, cards_at_first } = self;
        let own = format!(
            "Packets sent again: {retransmits}. Met no receive: {not_ready}. Dropped as repeated, late or damaged: {dropped}."
        );
        // A card repeats the packets of a read or write by itself, and only it counts them.
        let risen = card_counters().into_iter().filter_map(|(name, count)| {
            let rise = count.saturating_sub(*cards_at_first.get(&name)?);
            (rise > 0).then(|| format!("\nCounted by {name}: {rise}."))
        });
        own + &risen.collect::<String>()
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
}

fn card_counters() -> BTreeMap<String, u64> {
    let mut counters = BTreeMap::new();
    for (card, folder) in entries(Path::new("/sys/class/infiniband")) {
        for (port, folder) in entries(&folder.join("ports")) {
            let of_trouble = entries(&folder.join("hw_counters"))
                .filter(|(name, _)| TROUBLE.iter().any(|word| name.contains(word)));
            counters.extend(of_trouble.filter_map(|(name, file)| {
                let count = fs::read_to_string(file).ok()?.trim().parse().ok()?;
                Some((format!("{card}/{port} as {name}"), count))
            }));
        }
    }
    counters
}
