//! A plug-in execution provider for ONNX Runtime 1.23 and later, which runs its recurrent nodes on unpad.
//!
//! The runtime loads this library and asks for a `factory`, which makes a `provider` for each session. That looks at
//! each `node`, claims those that it can serve, and gives the runtime a `kernel` for each. `runtime` wraps the
//! runtime's C interface. The library links to nothing of the runtime's, and starts no thread.

mod factory;
mod kernel;
mod node;
mod provider;
mod report;
mod runtime;
mod speed;
mod threads;
