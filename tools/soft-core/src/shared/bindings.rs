//! The addresses and service ports that `rdma_cm_id`s hold, in one list for each service port.

use super::valgrind::mark_defined;
use super::{Address, IdKey, MAX_QUEUE_PAIRS};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Binding {
    pub id: IdKey,
    pub host: usize,
    pub space: u32,
    pub address: Address,
    pub service: u16,
    /// The service port that it connects to, or 0 if that was not known when it was bound.
    pub remote_service: u16,
    pub reusable: bool,
    pub family_only: bool,
    pub listening: bool,
}

/// The index of a node. Node 0 is never used, and ends a list.
type Link = u32;

#[repr(C)]
struct Node {
    binding: Binding,
    next: Link,
}

#[repr(C)]
pub struct Bindings {
    /// Where the search for a free service port goes on.
    pub last_service: u16,
    last_used: Link,
    first_free: Link,
    first_by_service: [Link; 1 << u16::BITS],
    nodes: [Node; MAX_QUEUE_PAIRS],
}

impl Bindings {
    pub fn iter_service(&self, service: u16) -> impl Iterator<Item = &Binding> {
        let get_node = |link: Link| (link != 0).then(|| &self.nodes[link as usize]);
        let first = get_node(self.first_by_service[usize::from(service)]);
        std::iter::successors(first, move |node| get_node(node.next)).map(|node| &node.binding)
    }

    /// Returns false if the table is full.
    pub fn add(&mut self, binding: Binding) -> bool {
        let link = if self.first_free == 0 { self.last_used + 1 } else { self.first_free };
        let Some(node) = self.nodes.get_mut(link as usize) else { return false };
        let first = &mut self.first_by_service[usize::from(binding.service)];
        (self.first_free, self.last_used) = (node.next, self.last_used.max(link));
        *node = Node { binding, next: *first };
        mark_defined(node, 1);
        *first = link;
        true
    }

    pub fn remove(&mut self, service: u16, is_removed: impl Fn(IdKey) -> bool) {
        let (mut previous, mut link) = (0, self.first_by_service[usize::from(service)]);
        while link != 0 {
            let Node { binding, next } = self.nodes[link as usize];
            if is_removed(binding.id) {
                match previous {
                    0 => self.first_by_service[usize::from(service)] = next,
                    _ => self.nodes[previous as usize].next = next,
                }
                self.nodes[link as usize].next = std::mem::replace(&mut self.first_free, link);
            } else {
                previous = link;
            }
            link = next;
        }
    }
}
