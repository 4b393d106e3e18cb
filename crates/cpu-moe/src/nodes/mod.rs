//! The machine's NUMA nodes, and keeping a thread on one.
//!
//! Linux puts a page on the node of the thread that first writes it, so nothing else is needed to place weights.

#[cfg(target_os = "linux")]
pub(crate) use linux::{Node, find};
#[cfg(not(target_os = "linux"))]
pub(crate) use other::{Node, find};

#[cfg(target_os = "linux")]
mod linux;

#[cfg(not(target_os = "linux"))]
mod other {
    pub(crate) enum Node {}

    impl Node {
        pub(crate) fn enter(&self) -> Box<()> {
            match *self {}
        }
    }

    pub(crate) fn find(_most: usize) -> Vec<Node> {
        Vec::new()
    }
}
