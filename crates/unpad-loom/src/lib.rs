//! It has only tests: `make test-loom`.
