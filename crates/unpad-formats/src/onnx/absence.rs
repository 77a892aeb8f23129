//! Why a model has no recurrent node.

use super::graph::Graph;

pub(super) fn explain(graph: &Graph) -> String {
    let count = |ops: &[&str]| graph.nodes.iter().filter(|node| ops.contains(&node.op())).count();
    let is_foreign = |op_type: &str| ["LSTM", "GRU", "RNN"].iter().any(|name| op_type.to_uppercase().contains(name));
    let (gates, tanhs, loops) = (count(&["Sigmoid", "HardSigmoid"]), count(&["Tanh"]), count(&["Loop", "Scan"]));
    let products = count(&["MatMul", "Gemm", "MatMulInteger"]);
    let way_out = "Export the recurrence as an LSTM, GRU or RNN module, or load its weights from a checkpoint.";

    let hint = if let Some(node) = graph.nodes.iter().find(|node| is_foreign(&node.proto.op_type)) {
        let (name, domain, op_type) = (node.name(), &node.proto.domain, &node.proto.op_type);
        format!("Its node {name:?} is a {op_type} of the domain {domain:?}, which unpad does not read.")
    } else if loops > 0 && products > 0 {
        format!("It has {loops} Loop or Scan node(s), which may hold a cell written in plain operators. {way_out}")
    } else if tanhs > 0 && products > 0 {
        format!(
            "It has {gates} Sigmoid and {tanhs} Tanh node(s) beside {products} matrix product(s), \
             as a cell has that was unrolled into plain operators. {way_out}"
        )
    } else {
        "A cell that was unrolled into plain operators does not count.".to_owned()
    };
    format!("It has no LSTM, GRU, RNN or DynamicQuantizeLSTM node. {hint}")
}
