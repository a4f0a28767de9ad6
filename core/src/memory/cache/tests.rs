use std::vec::Vec;

use cambric_hal_sim::Heap;

use super::*;

const REFUSED: Error = Error::Device { what: "out of pinned memory", code: 0 };

/// A device with room for so many registrations.
struct Nic {
    keys: Vec<u64>,
    last_key: u64,
    room: usize,
}

impl Registrar for Nic {
    fn register(&mut self, range: Range<usize>, _: Purpose) -> Result<Registration, Error> {
        if self.keys.len() == self.room {
            return Err(REFUSED);
        }
        self.last_key += 1;
        self.keys.push(self.last_key);
        Ok(Registration::new(self.last_key, (0, range.start as u64)))
    }

    fn deregister(&mut self, local_key: u64) {
        self.keys.remove(self.keys.binary_search(&local_key).expect("it is registered"));
    }
}

fn acquire(
    cache: &mut Cache,
    range: Range<usize>,
    purpose: Purpose,
    nic: &mut Nic,
) -> Result<Entry, Error> {
    let found = cache.find(range.clone(), purpose);
    let made = found.map_or_else(|| cache.insert(range.clone(), purpose, nic), |_| Ok(()));
    let entry = made.map(|()| found.or_else(|| cache.find(range.clone(), purpose)).unwrap())?;
    assert_eq!(entry.keys.remote_address, range.start as u64);
    Ok(entry)
}

struct Known {
    key: u64,
    range: Range<usize>,
    purpose: Purpose,
    users: u32,
    valid: bool,
}

/// What the cache should hold, least recently released first.
struct Model {
    known: Vec<Known>,
    max_entries: usize,
    max_bytes: usize,
    room: usize,
}

impl Model {
    fn acquire(&mut self, range: Range<usize>, purpose: Purpose, got: Result<Entry, Error>) {
        let covers = |known: &&mut Known| {
            let inside = known.range.start <= range.start && range.end <= known.range.end;
            inside && known.valid && known.purpose.serves(purpose)
        };
        if self.known.iter_mut().any(|known| covers(&known)) {
            let key = got.expect("a hit").keys.local_key;
            let hit = self.known.iter_mut().filter(covers).find(|known| known.key == key);
            return hit.expect("a covering registration").users += 1;
        }
        let bytes = |known: &[Known], least_users| -> usize {
            known.iter().filter(|known| known.users >= least_users).map(|k| k.range.len()).sum()
        };
        if bytes(&self.known, 1) + range.len() > self.max_bytes {
            return assert!(matches!(got, Err(Error::Limit(_))));
        }
        while self.known.len() >= self.max_entries.min(self.room)
            || bytes(&self.known, 0) + range.len() > self.max_bytes
        {
            match self.known.iter().position(|known| known.users == 0) {
                Some(oldest) => _ = self.known.remove(oldest),
                None if self.room < self.max_entries => return assert_eq!(got, Err(REFUSED)),
                None => return assert!(matches!(got, Err(Error::Limit(_)))),
            }
        }
        let key = got.expect("room").keys.local_key;
        self.known.push(Known { key, range, purpose, users: 1, valid: true });
    }

    fn release(&mut self, key: u64) {
        let known = self.known.remove(self.known.iter().position(|k| k.key == key).unwrap());
        self.known.push(Known { users: known.users - 1, ..known });
    }

    fn invalidate(&mut self, range: Range<usize>) {
        for known in &mut self.known {
            known.valid &= !range.clone().any(|address| known.range.contains(&address));
        }
    }

    fn keys(&mut self) -> Vec<u64> {
        self.known.retain(|known| known.valid || known.users > 0);
        let mut keys: Vec<_> = self.known.iter().map(|known| known.key).collect();
        keys.sort_unstable();
        keys
    }
}

#[test]
fn the_cache_agrees_with_a_plain_model() {
    let heap = Heap::leak();
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (max_entries, max_bytes, room) =
            (rng.usize(..16), rng.usize(20..400), rng.usize(1..30));
        let mut cache = Cache::new(heap, max_entries as u32, max_bytes).unwrap();
        assert!(heap.bytes_out() <= Cache::footprint(max_entries as u32));
        let mut model = Model { known: Vec::new(), max_entries, max_bytes, room };
        let (nic, mut held) = (&mut Nic { keys: Vec::new(), last_key: 0, room }, Vec::new());
        for _ in 0..300 {
            let (start, len) = (rng.usize(..100), rng.usize(1..40));
            let purpose = [Purpose::Source, Purpose::Sink, Purpose::Exposure][rng.usize(..3)];
            match rng.u8(..12) {
                0 => {
                    cache.invalidate(start, len - 1, nic);
                    model.invalidate(start..start + len - 1);
                }
                1..=6 if !held.is_empty() => {
                    let entry: Entry = held.swap_remove(rng.usize(..held.len()));
                    cache.release(entry.index, nic);
                    model.release(entry.keys.local_key);
                }
                _ => {
                    let got = acquire(&mut cache, start..start + len, purpose, nic);
                    model.acquire(start..start + len, purpose, got);
                    held.extend(got);
                }
            }
            assert_eq!(nic.keys, model.keys(), "seed {seed}");
        }
        cache.invalidate(0, usize::MAX, nic);
        held.into_iter().for_each(|entry| cache.release(entry.index, nic));
        assert_eq!((nic.keys.len(), cache.entries, cache.bytes, cache.bytes_in_use), (0, 0, 0, 0));
    }
}

#[test]
fn a_revoked_key_lasts_only_while_its_other_users_keep_the_same_bytes() {
    for (other, keys_left) in [(0..50, 1), (50..100, 0)] {
        let nic = &mut Nic { keys: Vec::new(), last_key: 0, room: 9 };
        let mut cache = Cache::new(Heap::leak(), 9, usize::MAX).unwrap();
        cache.insert(0..100, Purpose::Exposure, nic).unwrap();
        let [failed, other] = [0..50, other].map(|it| cache.find(it, Purpose::Exposure).unwrap());
        cache.revoke(failed.index, nic);
        cache.release(failed.index, nic);
        assert_eq!((nic.keys.len(), cache.find(0..50, Purpose::Exposure)), (keys_left, None));
        cache.release(other.index, nic);
        assert_eq!((nic.keys.len(), cache.entries), (0, 0));
    }
}
