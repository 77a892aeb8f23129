"""`python -m unpad`, which is the command `unpad`."""

from ._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
