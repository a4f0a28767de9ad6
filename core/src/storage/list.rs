//! Intrusive lists whose links are indices.
//!
//! A node carries its own links, so joining a list takes no memory, and a list is two words that
//! can sit in a `static`. Links are indices into [`Nodes`], so a misused list can panic or lose
//! its order but never corrupt memory. A node joins several lists at once by having a link for
//! each, told apart by a tag type.

use core::marker::PhantomData;
use core::{fmt, iter, mem};

const NONE: u32 = u32::MAX;

#[inline]
fn some(index: u32) -> Option<u32> {
    (index != NONE).then_some(index)
}

/// Where the nodes of a list live: a slice or a [`Slab`](super::Slab).
pub trait Nodes {
    /// What is stored.
    type Node;

    /// The node at `index`.
    fn node(&mut self, index: u32) -> &mut Self::Node;

    /// The node that a link names, unless it is the end of its list.
    #[doc(hidden)]
    #[inline]
    fn linked(&mut self, index: u32) -> Option<&mut Self::Node> {
        some(index).map(|index| self.node(index))
    }
}

impl<T> Nodes for [T] {
    type Node = T;

    #[inline]
    fn node(&mut self, index: u32) -> &mut T {
        &mut self[index as usize]
    }
}

/// A node's place in a [`Queue`].
#[derive(Clone, Copy, Debug)]
pub struct QueueLink {
    next: u32,
}

impl QueueLink {
    /// The node after this one.
    #[inline]
    pub fn next(self) -> Option<u32> {
        some(self.next)
    }
}

impl Default for QueueLink {
    fn default() -> Self {
        Self { next: NONE }
    }
}

/// A node that can be in one `Queue<Tag>` at a time.
pub trait Queued<Tag = ()> {
    /// Its link.
    fn queue_link(&mut self) -> &mut QueueLink;
}

/// A node's place in a [`List`].
#[derive(Clone, Copy, Debug)]
pub struct Link {
    forward: QueueLink,
    previous: u32,
}

impl Link {
    #[inline]
    const fn new(previous: u32, next: u32) -> Self {
        Self { forward: QueueLink { next }, previous }
    }

    /// The node after this one.
    #[inline]
    pub fn next(self) -> Option<u32> {
        self.forward.next()
    }

    /// As [`next`](Self::next), or an index that no table has.
    #[inline]
    pub(crate) fn next_or_none(self) -> u32 {
        self.forward.next
    }

    /// Lets a node that is in no list join a queue with the same link.
    #[inline]
    pub(crate) fn as_queue_link(&mut self) -> &mut QueueLink {
        &mut self.forward
    }

    /// The node before this one.
    #[inline]
    pub fn previous(self) -> Option<u32> {
        some(self.previous)
    }
}

impl Default for Link {
    fn default() -> Self {
        Self::new(NONE, NONE)
    }
}

/// A node that can be in one `List<Tag>` at a time.
pub trait Linked<Tag = ()> {
    /// Its link.
    fn link(&mut self) -> &mut Link;
}

/// A table of bare links lists records that are kept elsewhere.
impl Linked for Link {
    #[inline]
    fn link(&mut self) -> &mut Link {
        self
    }
}

macro_rules! list_head {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        pub struct $name<Tag = ()> {
            first: u32,
            last: u32,
            tag: PhantomData<fn(Tag)>,
        }

        impl<Tag> $name<Tag> {
            /// An empty one.
            pub const fn new() -> Self {
                Self { first: NONE, last: NONE, tag: PhantomData }
            }

            /// Whether it has no nodes.
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.first == NONE
            }

            /// The first node.
            #[inline]
            pub fn front(&self) -> Option<u32> {
                some(self.first)
            }

            /// The first node, or an index that no table has, which saves a caller who checks it a test.
            #[inline]
            pub(crate) fn front_or_none(&self) -> u32 {
                self.first
            }

            /// The last node.
            #[inline]
            pub fn back(&self) -> Option<u32> {
                self.front().map(|_| self.last)
            }
        }

        impl<Tag> Default for $name<Tag> {
            fn default() -> Self {
                Self::new()
            }
        }

        impl<Tag> fmt::Debug for $name<Tag> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({:?}..{:?})", stringify!($name), self.front(), self.back())
            }
        }
    };
}

list_head! {
    /// A singly linked list: constant-time push at both ends, and pop at the front.
    Queue
}

list_head! {
    /// A doubly linked list: constant-time push and pop at both ends, and unlink anywhere.
    ///
    /// ```
    /// use cambric_core::storage::{Link, Linked, List};
    ///
    /// #[derive(Default)]
    /// struct Job(Link);
    /// impl Linked for Job {
    ///     fn link(&mut self) -> &mut Link {
    ///         &mut self.0
    ///     }
    /// }
    ///
    /// let jobs = &mut <[Job; 3]>::default()[..];
    /// let mut ready: List = List::new();
    /// (0..3).for_each(|job| ready.push_back(jobs, job));
    /// ready.unlink(jobs, 0);
    /// assert_eq!(ready.pop_front(jobs), Some(1));
    /// ```
    List
}

impl<Tag> Queue<Tag> {
    /// Appends a node that is in no queue with this tag.
    #[inline]
    pub fn push_back(&mut self, nodes: &mut (impl Nodes<Node: Queued<Tag>> + ?Sized), index: u32) {
        *nodes.node(index).queue_link() = QueueLink::default();
        self.append(nodes, index, index);
    }

    /// Appends nodes that are linked from `first` to `last`, which has a default link.
    #[inline]
    pub(crate) fn append(
        &mut self,
        nodes: &mut (impl Nodes<Node: Queued<Tag>> + ?Sized),
        first: u32,
        last: u32,
    ) {
        match self.back() {
            Some(back) => nodes.node(back).queue_link().next = first,
            None => self.first = first,
        }
        self.last = last;
    }

    /// Removes the first node, for a caller that has its link at hand.
    #[inline]
    pub(crate) fn advance(&mut self, front: QueueLink) {
        self.first = front.next;
    }

    /// Prepends a node that is in no queue with this tag.
    #[inline]
    pub fn push_front(&mut self, nodes: &mut (impl Nodes<Node: Queued<Tag>> + ?Sized), index: u32) {
        if self.is_empty() {
            self.last = index;
        }
        nodes.node(index).queue_link().next = mem::replace(&mut self.first, index);
    }

    /// Removes the first node.
    #[inline]
    pub fn pop_front(
        &mut self,
        nodes: &mut (impl Nodes<Node: Queued<Tag>> + ?Sized),
    ) -> Option<u32> {
        let index = self.front()?;
        self.advance(*nodes.node(index).queue_link());
        Some(index)
    }
}

impl<Tag> List<Tag> {
    /// Appends a node that is in no list with this tag.
    #[inline]
    pub fn push_back(&mut self, nodes: &mut (impl Nodes<Node: Linked<Tag>> + ?Sized), index: u32) {
        *nodes.node(index).link() = Link::new(self.back().unwrap_or(NONE), NONE);
        self.append(nodes, index);
    }

    /// The link of a node that is to be [appended](Self::append).
    #[inline]
    pub(crate) fn back_link(&self) -> Link {
        Link::new(self.last, NONE)
    }

    /// As [`push_back`](Self::push_back), for a caller that has given the node its link. Like
    /// [`advance`](Self::advance), it may leave the first node a stale link to its previous one.
    #[inline]
    pub(crate) fn append(
        &mut self,
        nodes: &mut (impl Nodes<Node: Linked<Tag>> + ?Sized),
        index: u32,
    ) {
        match self.back() {
            Some(last) => nodes.node(last).link().forward.next = index,
            None => self.first = index,
        }
        self.last = index;
    }

    /// Prepends a node that is in no list with this tag.
    #[inline]
    pub fn push_front(&mut self, nodes: &mut (impl Nodes<Node: Linked<Tag>> + ?Sized), index: u32) {
        self.splice(nodes, Link::new(NONE, self.first), index);
    }

    /// Puts a node after `previous`, which is in this list, or with `None` at the front.
    pub fn insert_after(
        &mut self,
        nodes: &mut (impl Nodes<Node: Linked<Tag>> + ?Sized),
        previous: Option<u32>,
        index: u32,
    ) {
        let next = previous.map_or(self.first, |previous| nodes.node(previous).link().forward.next);
        self.splice(nodes, Link::new(previous.unwrap_or(NONE), next), index);
    }

    #[inline]
    fn splice(
        &mut self,
        nodes: &mut (impl Nodes<Node: Linked<Tag>> + ?Sized),
        at: Link,
        index: u32,
    ) {
        *nodes.node(index).link() = at;
        self.join(nodes, at, index, index);
    }

    /// Points the neighbours in `around` at `next` and `previous`.
    #[inline]
    fn join(
        &mut self,
        nodes: &mut (impl Nodes<Node: Linked<Tag>> + ?Sized),
        around: Link,
        next: u32,
        previous: u32,
    ) {
        match nodes.linked(around.previous) {
            Some(before) => before.link().forward.next = next,
            None => self.first = next,
        }
        match nodes.linked(around.forward.next) {
            Some(after) => after.link().previous = previous,
            None => self.last = previous,
        }
    }

    /// Removes a node that is in this list.
    #[inline]
    pub fn unlink(&mut self, nodes: &mut (impl Nodes<Node: Linked<Tag>> + ?Sized), index: u32) {
        let mut link = *nodes.node(index).link();
        debug_assert!(link.previous != NONE || self.first == index, "the node is in another list");
        if self.first == index {
            link.previous = NONE;
        }
        self.join(nodes, link, link.forward.next, link.previous);
    }

    /// Removes the first node.
    #[inline]
    pub fn pop_front(
        &mut self,
        nodes: &mut (impl Nodes<Node: Linked<Tag>> + ?Sized),
    ) -> Option<u32> {
        self.front().inspect(|&index| self.unlink(nodes, index))
    }

    /// Removes the nodes before this one, which may be none of a table's, and touches no node.
    #[inline]
    pub(crate) fn advance(&mut self, first: u32) {
        self.first = first;
    }

    /// The nodes from the last to the first.
    pub(crate) fn backwards(&self, link_of: impl Fn(u32) -> Link) -> impl Iterator<Item = u32> {
        let first = self.first;
        iter::successors(self.back(), move |&at| (at != first).then(|| link_of(at).previous))
    }

    /// Whether both have no nodes, in one test.
    #[inline]
    pub(crate) fn is_empty_with(&self, other: &Self) -> bool {
        self.first & other.first == NONE
    }

    /// Removes the last node.
    pub fn pop_back(
        &mut self,
        nodes: &mut (impl Nodes<Node: Linked<Tag>> + ?Sized),
    ) -> Option<u32> {
        self.back().inspect(|&index| self.unlink(nodes, index))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[derive(Default)]
    struct Node(Link, QueueLink);

    impl Linked for Node {
        fn link(&mut self) -> &mut Link {
            &mut self.0
        }
    }

    impl Queued for Node {
        fn queue_link(&mut self) -> &mut QueueLink {
            &mut self.1
        }
    }

    #[test]
    fn a_list_behaves_like_a_deque() {
        let mut random = fastrand::Rng::with_seed(1);
        let nodes = &mut <[Node; 8]>::default()[..];
        let (mut list, mut model) = (<List>::new(), VecDeque::new());
        for _ in 0..10_000 {
            let (index, at) = (random.u32(..8), random.usize(..=model.len()));
            match (model.contains(&index), random.u8(..3)) {
                (true, 0) => assert_eq!(list.pop_front(nodes), model.pop_front()),
                (true, 1) => assert_eq!(list.pop_back(nodes), model.pop_back()),
                (true, _) => (list.unlink(nodes, index), model.retain(|&i| i != index)).0,
                (false, 0) => (list.push_front(nodes, index), model.push_front(index)).0,
                (false, 1) => (list.push_back(nodes, index), model.push_back(index)).0,
                (false, _) => {
                    list.insert_after(nodes, at.checked_sub(1).map(|at| model[at]), index);
                    model.insert(at, index);
                }
            }
            let forward = core::iter::successors(list.front(), |&i| nodes[i as usize].0.next());
            let backward = core::iter::successors(list.back(), |&i| nodes[i as usize].0.previous());
            assert!(forward.eq(model.iter().copied()) && backward.eq(model.iter().rev().copied()));
        }
    }

    #[test]
    fn a_queue_pops_in_order_and_can_be_refilled() {
        let nodes = &mut <[Node; 3]>::default()[..];
        let mut queue = <Queue>::new();
        for _ in 0..2 {
            queue.push_front(nodes, 1);
            queue.push_back(nodes, 2);
            queue.push_front(nodes, 0);
            assert!(core::iter::from_fn(|| queue.pop_front(nodes)).eq(0..3));
            assert_eq!((queue.is_empty(), queue.back()), (true, None));
        }
    }
}
