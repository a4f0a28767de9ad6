//! A key-value store that clients read by one-sided reads. The store's own code never sees a `get`.
//!
//! The table is a region of fixed buckets. A bucket may change while it is being read, so each has
//! a checksum, and a client that finds a torn one reads it again.

use std::hash::{DefaultHasher, Hash, Hasher};

use cambric::{Access, Config, Error, Match, Node, Peer, Region, RemoteRegion, Transport};
use cambric_examples::{WAIT, exit_on_error};

const BUCKETS: u64 = 1024;
/// A checksum, then `key=value` padded with zeros. An empty bucket is all zeros.
const BUCKET_LEN: usize = 64;
const WHERE_IS_THE_TABLE: u64 = 1;

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    hasher.finish()
}

/// As in a cache, a key evicts another that has the same bucket.
fn offset_of(key: &str) -> u64 {
    hash(key.as_bytes()) % BUCKETS * BUCKET_LEN as u64
}

struct Store {
    node: Node,
    table: Region,
}

impl Store {
    fn put(&self, key: &str, value: &str) -> Result<(), Error> {
        let mut entry = format!("{key}={value}").into_bytes();
        if entry.len() > BUCKET_LEN - 8 {
            return Err(Error::Limit("a key and its value take at most 55 bytes"));
        }
        entry.resize(BUCKET_LEN - 8, 0);
        let bucket = [&hash(&entry).to_le_bytes(), &entry[..]].concat();
        self.node.with_domain(|domain, _| {
            domain.view_mut(self.table)?.skip(offset_of(key) as usize).copy_from(bucket[..].into());
            Ok(())
        })
    }
}

struct Client {
    node: Node,
    store: Peer,
    table: RemoteRegion,
}

impl Client {
    fn get(&self, key: &str) -> Result<Option<String>, Error> {
        let mut bucket = [0; BUCKET_LEN];
        loop {
            let at = (&self.table, offset_of(key));
            self.node.read_blocking(self.store, at, &mut bucket, WAIT)?;
            let (checksum, entry) = bucket.split_at(8);
            if bucket == [0; BUCKET_LEN] || checksum == hash(entry).to_le_bytes() {
                let entry = String::from_utf8_lossy(entry);
                let value = entry.trim_end_matches('\0').strip_prefix(&format!("{key}="));
                return Ok(value.map(String::from));
            }
        }
    }
}

fn main() {
    exit_on_error(run());
}

fn run() -> Result<(), Error> {
    let config = Config::new(Transport::Shm).with_env()?;
    let node = Node::open(&config)?;
    node.progress_in_thread()?;
    let (table, descriptor) = node.share(vec![0; BUCKETS as usize * BUCKET_LEN], Access::READ)?;
    let store = Store { node, table };
    store.put("colour", "green")?;

    // The only messages are the question of where the table is, and its answer.
    let node = Node::open(&config)?;
    node.progress_in_thread()?;
    let (peer, wanted) = (node.peer(&store.node.address())?, Match::tag(WHERE_IS_THE_TABLE));
    node.send_blocking(peer, WHERE_IS_THE_TABLE, &[], WAIT)?;
    let asker = store.node.receive_blocking(wanted, &mut [], WAIT)?.from;
    store.node.send_blocking(asker, WHERE_IS_THE_TABLE, &descriptor.to_bytes(), WAIT)?;
    let mut answer = [0; RemoteRegion::LEN];
    node.receive_blocking(wanted.from(peer), &mut answer, WAIT)?;
    let client = Client { node, store: peer, table: RemoteRegion::from_bytes(&answer)? };

    println!("colour: {:?}", client.get("colour")?);
    store.put("colour", "blue")?;
    println!("colour: {:?}", client.get("colour")?);
    println!("flavour: {:?}", client.get("flavour")?);
    let scribbled = client.node.write_blocking(peer, (&client.table, 0), b"mine", WAIT);
    println!("a write: {}", scribbled.expect_err("the table is read-only"));
    Ok(())
}
