//! One session's provider: it claims nodes, and makes a kernel of each claim.

use std::ffi::{CStr, c_char};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ort_sys::{OrtGraph, OrtNode, OrtStatusPtr};
use unpad::{Context, Result};
use unpad_model::error::refuse;

use crate::kernel::{Kernel, Session};
use crate::node::Recurrent;
use crate::report::{Report, Verdict};
use crate::runtime::abi::{Claims, Exposed, FusionOptions, KernelTable, ProviderTable, VERSION};
use crate::runtime::{Api, Graph, Node};
use crate::threads::Census;

pub const NAME: &CStr = c"UnpadExecutionProvider";

const ONE_GRAPH: &str = "before 1.24.4, the runtime lets a plug-in claim nodes in only one graph of a model.";

pub struct Provider {
    session: Arc<Session>,
    report: Mutex<Report>,
}

impl Provider {
    /// `threads` is how many the session has, if the user said.
    pub fn new(api: Api, threads: Option<usize>) -> Self {
        let report = Report::default();
        report.publish();
        let session = Session { api, context: Context::new(), census: Census::new(threads) };
        Self { session: Arc::new(session), report: Mutex::new(report) }
    }

    pub fn expose(self) -> *mut ProviderTable {
        let table = ProviderTable { version: VERSION, name, claim, compile, release_kernels, optional: [None; 40] };
        Exposed::create(table, self)
    }

    fn report(&self) -> MutexGuard<'_, Report> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The groups of nodes of `graph` that each become a kernel.
    fn claims(&self, graph: &Graph) -> Result<Vec<Vec<*const OrtNode>>> {
        let mut claims = Vec::new();
        let mut report = self.report();
        let would_clash = self.session.api.confuses_graphs() && report.has_claims();
        for node in graph.nodes()? {
            let Some(recurrent) = Recurrent::of(node)? else { continue };
            match recurrent.claim() {
                Ok(_) if would_clash => report.add(verdict(&recurrent, Some(ONE_GRAPH.to_owned()))?),
                Ok(nodes) => claims.push(nodes),
                Err(reason) => report.add(verdict(&recurrent, Some(reason.to_string()))?),
            }
        }
        if self.session.api.confuses_graphs() {
            report.end_graph();
        } else if graph.is_outermost()? {
            report.end_round();
        }
        report.publish();
        Ok(claims)
    }

    /// `graph` holds the nodes of one claim, and `fused` is the node that replaces them.
    fn kernel(&self, graph: &Graph, fused: &Node) -> Result<Kernel> {
        let nodes = graph.nodes()?.into_iter().map(Recurrent::of).collect::<Result<Vec<_>>>()?;
        let Some(recurrent) = nodes.into_iter().flatten().next() else {
            refuse!(Unsupported, "unpad was given nodes that it did not claim.");
        };
        let transpose = graph.nodes()?.into_iter().find(|node| node.as_ptr() != recurrent.node.as_ptr());
        let kernel = Kernel::new(self.session.clone(), &recurrent, transpose.as_ref(), fused)?;
        let mut report = self.report();
        report.add(verdict(&recurrent, None)?);
        report.publish();
        Ok(kernel)
    }
}

fn verdict(recurrent: &Recurrent, reason: Option<String>) -> Result<Verdict> {
    Ok(Verdict { name: recurrent.label()?, op_type: recurrent.op_type.clone(), reason })
}

extern "system" fn name(_: *const ProviderTable) -> *const c_char {
    NAME.as_ptr()
}

/// # Safety
/// `this` is a living provider, and `graph` and `claims` are the runtime's for the length of the call.
unsafe extern "system" fn claim(this: *mut ProviderTable, graph: *const OrtGraph, claims: *mut Claims) -> OrtStatusPtr {
    // SAFETY: the caller's promise.
    let provider: &Provider = unsafe { Exposed::object(this) };
    let api = provider.session.api;
    // SAFETY: the caller's promise.
    let graph = unsafe { Graph::new(api, graph) };
    // A kernel has its own copy of every constant, so the runtime may free those that no other node reads.
    let options = FusionOptions { version: VERSION, drop_constant_initializers: true };
    let add = api.for_providers().add_nodes_to_fuse;
    api.answer(|| {
        for nodes in provider.claims(&graph)? {
            // SAFETY: the nodes are of the graph that `claims` belongs to.
            unsafe { api.check(add(claims, nodes.as_ptr(), nodes.len(), &raw const options)) }?;
        }
        Ok(())
    })
}

/// # Safety
/// `this` is a living provider. `graphs`, `fused` and `kernels` each have `count` entries, and those of the first
/// two are the runtime's for the length of the call.
unsafe extern "system" fn compile(
    this: *mut ProviderTable,
    graphs: *const *const OrtGraph,
    fused: *const *const OrtNode,
    count: usize,
    kernels: *mut *mut KernelTable,
    _context_nodes: *mut *mut OrtNode,
) -> OrtStatusPtr {
    // SAFETY: the caller's promise.
    let provider: &Provider = unsafe { Exposed::object(this) };
    let api = provider.session.api;
    api.answer(|| {
        // SAFETY: the caller's promise.
        let shown = |index| unsafe { (Graph::new(api, *graphs.add(index)), Node::new(api, *fused.add(index))) };
        // All are made before any is handed over, so that a failure leaves nothing for the runtime to release.
        let made = (0..count).map(shown).map(|(graph, fused)| provider.kernel(&graph, &fused));
        for (index, kernel) in made.collect::<Result<Vec<_>>>()?.into_iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { *kernels.add(index) = kernel.expose() };
        }
        Ok(())
    })
}

/// # Safety
/// `kernels` has `count` entries, each null or from `compile`, which are not used again.
unsafe extern "system" fn release_kernels(_: *mut ProviderTable, kernels: *mut *mut KernelTable, count: usize) {
    for index in 0..count {
        // SAFETY: the caller's promise.
        unsafe { Exposed::<_, Kernel>::release(*kernels.add(index)) };
    }
}
