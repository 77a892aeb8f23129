"""Any cell, fused: step → trace → program → runner.

| Module | Job |
|---|---|
| `call`, `batch`, `step`, `trees` | The arguments, and the choice between a runner and the `loop` |
| `tracer`, `proxies`, `known`, `functions`, `generators` | One call of the step, recorded as a `graph` |
| `rules`, `rows`, `columns` | PyTorch's operations in terms of a program's |
| `programs`, `reach` | Descriptions, the cache of lowered programs, and where their gradients can go |
| `fused`, `runners`, `interpreter` | The run, and its first and further derivatives |
| `capture` | A program and its parameters as an `unpad.Rnn` |
"""

from .call import scan
from .capture import capture

__all__ = ["capture", "scan"]
