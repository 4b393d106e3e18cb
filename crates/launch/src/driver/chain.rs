//! Several launches as one. Giving a graph new arguments and launching it costs the host a third of what the launches do.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use cust::sys::{CUDA_KERNEL_NODE_PARAMS, CUfunction, CUgraph, CUgraphExec, CUgraphNode, CUstream};

use super::calls::{self, Failure, Status, call_of_version, check};
use super::module::{Function, Geometry, Slot};
use super::tensor_map::fill_slots;
use crate::cu;
use crate::value::Value;

/// The first version of CUDA in whose graphs a kernel can start before the one ahead of it ends.
const EDGES_VERSION: c_int = 12030;
/// Such a `CUgraphEdgeData`.
const DEPENDENT_EDGE: [u8; 8] = [1, 0, 1, 0, 0, 0, 0, 0];

type AddEdges = unsafe extern "C" fn(CUgraph, *const CUgraphNode, *const CUgraphNode, *const [u8; 8], usize) -> Status;

/// Launches that are yet to be enqueued.
#[derive(Default)]
pub struct Chain {
    /// Each with its number of arguments.
    launches: Vec<(Function, Geometry, usize)>,
    arguments: Vec<Slot>,
    pointers: Vec<*mut c_void>,
}

impl Chain {
    pub fn push(&mut self, function: Function, geometry: Geometry, values: &[Value<u64>]) -> Result<(), Failure> {
        function.takes(values.len())?;
        let first = self.launches.iter().map(|&(.., count)| count).sum();
        self.arguments.truncate(first);
        self.arguments.resize(first + values.len(), Slot::ZERO);
        fill_slots(&mut self.arguments[first..], values)?;
        self.launches.push((function, geometry, values.len()));
        Ok(())
    }

    fn functions(&self) -> impl Iterator<Item = CUfunction> {
        self.launches.iter().map(|(function, ..)| function.handle)
    }

    /// They point into the chain.
    fn nodes(&mut self) -> impl Iterator<Item = CUDA_KERNEL_NODE_PARAMS> {
        self.pointers.clear();
        self.pointers.extend(self.arguments.iter_mut().map(|slot| ptr::from_mut(slot).cast()));
        self.launches.iter().scan(self.pointers.as_mut_ptr(), |next, &(function, geometry, count)| {
            Some(CUDA_KERNEL_NODE_PARAMS {
                func: function.handle,
                gridDimX: geometry.grid[0],
                gridDimY: geometry.grid[1],
                gridDimZ: geometry.grid[2],
                blockDimX: geometry.threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: geometry.shared_bytes,
                kernelParams: std::mem::replace(next, next.wrapping_add(count)),
                extra: ptr::null_mut(),
            })
        })
    }
}

/// A graph's launches wait for each other, so each stream has graphs of its own.
struct Graph {
    stream: CUstream,
    functions: Vec<CUfunction>,
    nodes: Vec<CUgraphNode>,
    graph: CUgraph,
    executable: CUgraphExec,
}

impl Graph {
    /// # Safety
    /// The kernels' context is current.
    unsafe fn new(stream: CUstream, chain: &mut Chain, add_edges: AddEdges) -> Result<Self, Failure> {
        let (functions, graph, executable) = (chain.functions().collect(), ptr::null_mut(), ptr::null_mut());
        let mut new = Self { stream, functions, nodes: Vec::new(), graph, executable };
        // SAFETY: the driver writes one handle each time, and copies the arguments before it returns.
        unsafe {
            cu!(cuGraphCreate(&mut new.graph, 0))?;
            for (launch, parameters) in chain.launches.clone().iter().zip(chain.nodes()) {
                let mut node = ptr::null_mut();
                cu!(cuGraphAddKernelNode(&mut node, new.graph, ptr::null(), 0, &parameters))?;
                if let Some(before) = new.nodes.last() {
                    let edge = if launch.1.dependent { DEPENDENT_EDGE } else { [0; 8] };
                    check("cuGraphAddDependencies", add_edges(new.graph, before, &node, &edge, 1))?;
                }
                new.nodes.push(node);
            }
            cu!(cuGraphInstantiateWithFlags(&mut new.executable, new.graph, 0))?;
        }
        Ok(new)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handles are ours alone, or null and so refused. A launch that is under way still ends.
        unsafe { (calls::cuGraphExecDestroy(self.executable), calls::cuGraphDestroy(self.graph)) };
    }
}

/// A chain, and a graph for each sequence of kernels that it has held.
pub struct Graphs {
    pub chain: Chain,
    graphs: Vec<Graph>,
    add_edges: AddEdges,
}

// SAFETY: any thread may use a graph, one at a time. The chain's pointers lead only into itself.
unsafe impl Send for Graphs {}

impl Graphs {
    /// None if the driver is too old.
    pub fn new() -> Option<Self> {
        let mut version = 0;
        // SAFETY: the driver writes one integer, and the type is that of cuda.h.
        let add_edges = unsafe {
            cu!(cuDriverGetVersion(&mut version)).ok().filter(|()| version >= EDGES_VERSION)?;
            call_of_version(c"cuGraphAddDependencies", EDGES_VERSION).ok()?
        };
        Some(Self { chain: Chain::default(), graphs: Vec::new(), add_edges })
    }

    /// Empties the chain, and tells whether one can be launched on this stream: not while that is being captured.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn begin(&mut self, stream: CUstream) -> bool {
        self.chain.launches.clear();
        let mut capture: c_uint = 0;
        // SAFETY: the driver writes one number, of which 0 is no capture.
        unsafe { cu!(cuStreamIsCapturing(stream, ptr::from_mut(&mut capture).cast())) }.is_ok() && capture == 0
    }

    /// # Safety
    /// As for each of the chain's launches. Its kernels stay loaded for as long as this is used.
    pub unsafe fn launch(&mut self, stream: CUstream) -> Result<(), Failure> {
        let Self { chain, graphs, add_edges } = self;
        if chain.launches.is_empty() {
            return Ok(());
        }
        let is_its = |graph: &Graph| graph.stream == stream && chain.functions().eq(graph.functions.iter().copied());
        let at = graphs.iter().position(is_its).unwrap_or(graphs.len());
        // SAFETY: the caller's promise. New arguments leave the launches that are already enqueued as they were.
        unsafe {
            if at == graphs.len() {
                graphs.push(Graph::new(stream, chain, *add_edges)?);
            }
            for (&node, parameters) in graphs[at].nodes.iter().zip(chain.nodes()) {
                cu!(cuGraphExecKernelNodeSetParams(graphs[at].executable, node, &parameters))?;
            }
            cu!(cuGraphLaunch(graphs[at].executable, stream))
        }
    }
}
