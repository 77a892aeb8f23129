"""Each way to install, into a clean place outside the checkout."""

import os
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
import unpad

ROOT = Path(__file__).parents[1]
LICENCES = {"LICENSE-APACHE", "LICENSE-MIT"}

# A relu cell of one unit, with both weights 1, adds its inputs up.
PYTHON_PROGRAM = """
import ctypes, importlib.metadata, sys, unpad

assert unpad.__file__.startswith(sys.prefix)
assert ctypes.CDLL(f"{unpad.__path__[0]}/libunpad_ort.so").CreateEpFactories
assert {package.name for package in importlib.metadata.distributions()} - {"pip", "setuptools"} == {"numpy", "unpad"}
rnn = unpad.Rnn.from_state_dict({"weight_ih_l0": [[1.0]], "weight_hh_l0": [[1.0]]}, nonlinearity="relu")
print(rnn(unpad.Ragged([[1.0], [2.0], [3.0], [4.0]], [0, 1, 4]))[0].values.ravel().tolist())
"""
RUST_PROGRAM = """
use unpad::ndarray::{ArrayD, array};
use unpad::{Activation, Batch, Layout, Rnn};

fn main() -> unpad::Result<()> {
    let one = ArrayD::<f32>::ones(vec![1, 1]);
    let rnn = Rnn::from_state_dict([("weight_ih_l0", &one), ("weight_hh_l0", &one)], "", Some(Activation::Relu))?;
    let (values, layout) = (array![[1.0f32], [2.0], [3.0], [4.0]], Layout::concatenated(&[1, 3])?);
    println!("{:?}", Vec::from_iter(rnn.run(Batch::new(&values, &layout), None)?.values));
    Ok(())
}
"""
SUMS = "[1.0, 2.0, 5.0, 9.0]"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="written for Linux")]


def run(*command, cwd=ROOT, env=None):
    return subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def maturin(*arguments):
    run(Path(sys.executable).with_name("maturin"), *arguments)


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """A stranger's environment. Its builds are unoptimised and share their dependencies, only to save minutes."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYO3", "VIRTUAL_ENV"))}
    target = str(tmp_path_factory.mktemp("target"))
    return kept | {"CARGO_TARGET_DIR": target, "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0", "CARGO_PROFILE_DEV_DEBUG": "0"}


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """A repository of the working tree, with what is not committed yet."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "init", "--quiet", "--bare", folder)
    git = ("git", f"--git-dir={folder}", f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email=")
    run(*git, "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--message", "The working tree")
    return folder.as_uri()


def install_and_run(requirement, folder, environment):
    venv.create(folder / "venv", with_pip=True)
    python = folder / "venv" / "bin" / "python"
    run(python, "-m", "pip", "install", requirement, cwd=folder, env=environment)
    return run(python, "-c", PYTHON_PROGRAM, cwd=folder, env=environment)


def test_the_wheel(tmp_path, outside):
    maturin("build", "--release", "--locked", "--out", tmp_path)
    [wheel] = tmp_path.glob("unpad-*-cp310-abi3-manylinux*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {Path(name).name for name in archive.namelist()} >= {*LICENCES, "py.typed", "_native.pyi"}
    assert install_and_run(wheel, tmp_path, outside) == SUMS


def test_the_sdist(tmp_path, outside):
    maturin("sdist", "--out", tmp_path)
    [sdist] = tmp_path.glob("unpad-*.tar.gz")
    assert install_and_run(sdist, tmp_path, outside) == SUMS


def test_pip_from_a_git_url(tmp_path, outside, git_url):
    assert install_and_run(f"git+{git_url}", tmp_path, outside) == SUMS


def test_a_new_cargo_project_with_a_git_dependency(tmp_path, outside, git_url):
    run("cargo", "init", "--name", "stranger", "--vcs", "none", cwd=tmp_path, env=outside)
    run("cargo", "add", "unpad", "--git", git_url, cwd=tmp_path, env=outside)
    (tmp_path / "src" / "main.rs").write_text(RUST_PROGRAM)
    assert run("cargo", "run", cwd=tmp_path, env=outside) == SUMS
    tree = run("cargo", "tree", "--target", "all", "--prefix", "none", cwd=tmp_path, env=outside)
    crates = {line.split()[0] for line in tree.splitlines()}
    assert "unpad-kernels" in crates
    assert not [crate for crate in crates if any(word in crate for word in ("pyo3", "python", "numpy", "cuda"))]


def test_the_path_dependency_of_the_rust_page(tmp_path, outside):
    (line,) = (line for line in (ROOT / "docs" / "rust.md").read_text("utf-8").splitlines() if "{ path =" in line)
    (tmp_path / "unpad").symlink_to(ROOT)
    run("cargo", "new", "neighbour", "--vcs", "none", cwd=tmp_path, env=outside)
    with (tmp_path / "neighbour" / "Cargo.toml").open("a") as manifest:
        print(line, file=manifest)
    assert "unpad-kernels" in run("cargo", "tree", cwd=tmp_path / "neighbour", env=outside)


def test_cargo_package(outside):
    unpublished = [f"--exclude=unpad-{name}" for name in ("loom", "ort", "python")]
    run("cargo", "package", "--locked", "--allow-dirty", "--workspace", *unpublished, env=outside)
    for crate in ("unpad", "unpad-cuda", "unpad-kernels"):
        with tarfile.open(
            Path(outside["CARGO_TARGET_DIR"], "package", f"{crate}-{unpad.__version__}.crate")
        ) as archive:
            assert {Path(file.name).name for file in archive if file.size > 100} >= LICENCES
            assert any(name.endswith("README.md") for name in archive.getnames())
