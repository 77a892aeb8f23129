"""Prints the SIMD levels that this machine has besides its best, for `make test`."""

import unpad

lower = {"amx": ["avx512", "avx2", "portable"], "avx512": ["avx2", "portable"], "portable": []}
print(*lower.get(unpad.simd_level(), ["portable"]))
