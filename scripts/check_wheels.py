"""Checks that wheels are tagged manylinux_2_28, and that both libraries in each keep that promise.

maturin only audits the native module, and not ONNX Runtime's provider beside it.
"""

import io
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.elffile import ELFFile

MACHINES = {"x86_64": "EM_X86_64", "aarch64": "EM_AARCH64"}
LIBRARIES = ["unpad/_native.abi3.so", "unpad/libunpad_ort.so"]
NEWEST_GLIBC = (2, 28)
SYSTEM_LIBRARIES = ("libc.so", "libm.so", "libdl.so", "libpthread.so", "librt.so", "libgcc_s.so", "ld-linux")


def library_faults(library: ELFFile, machine: str) -> Iterator[str]:
    if library["e_machine"] != machine:
        yield f"is for {library['e_machine']}"
    for tag in library.get_section_by_name(".dynamic").iter_tags("DT_NEEDED"):
        if not tag.needed.startswith(SYSTEM_LIBRARIES):
            yield f"needs {tag.needed}"
    for _, versions in library.get_section_by_name(".gnu.version_r").iter_versions():
        for version in versions:
            owner, _, number = version.name.partition("_")
            if owner == "GLIBC" and not (number[0].isdigit() and tuple(map(int, number.split("."))) <= NEWEST_GLIBC):
                yield f"needs {version.name}"


def faults(path: Path) -> Iterator[str]:
    tags = {f"cp310-abi3-manylinux_2_28_{name}": machine for name, machine in MACHINES.items()}
    tag = path.stem.split("-", 2)[-1]
    if tag not in tags:
        yield f"its tag is none of {list(tags)}"
        return
    with zipfile.ZipFile(path) as wheel:
        (description,) = (name for name in wheel.namelist() if name.endswith(".dist-info/WHEEL"))
        if f"Tag: {tag}" not in wheel.read(description).decode().splitlines():
            yield f"{description} has another tag"
        for name in LIBRARIES:
            if name in wheel.namelist():
                library = ELFFile(io.BytesIO(wheel.read(name)))
                yield from (f"{name} {fault}" for fault in library_faults(library, tags[tag]))
            else:
                yield f"{name} is missing"


def main() -> None:
    found = {path: list(faults(Path(path))) for path in sys.argv[1:]}
    for path, own in found.items():
        print(f"{path}: {'; '.join(own) or 'as tagged'}")
    sys.exit(not found or any(found.values()))


if __name__ == "__main__":
    main()
