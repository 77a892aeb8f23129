"""Any cell, fused: step → trace → program → runner.

| Module | Job |
|---|---|
| `call`, `batch`, `step`, `trees` | The arguments, and the choice between a runner and the `loop` |
| `tracer`, `proxies`, `known`, `functions` | One call of the step, recorded as a `graph` |
| `rules`, `rows`, `columns` | PyTorch's operations in terms of a program's |
| `programs` | Descriptions, and the cache of lowered programs |
| `fused`, `runners`, `interpreter` | The run, and its first and further derivatives |
"""

from .call import scan

__all__ = ["scan"]
