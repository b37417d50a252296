"""Builds the stand-in under the name of every ROCm library that the installed plugin links."""

import re
import subprocess
import sysconfig
from collections import defaultdict
from pathlib import Path

SOURCES = Path(__file__).with_name("stand_in")
_PACKAGES = Path(sysconfig.get_path("platlib"))
_MODULES = ("_triton.so", "_prng.so", "rocm_plugin_extension.so")
_ROCM_SYMBOL = re.compile(r"_*hip|_ZNK?\d+hipblaslt|amdsmi|hsa_|miopen|nccl|roc|.*@AMDROCM")
_ROCM_LIBRARY = re.compile(r"\[(lib(?:amd|hip|hsa|MIOpen|rccl|roc)[^]/]*)\]")


def plugin_files():
    modules = [path for name in _MODULES for path in _PACKAGES.glob(f"jax_rocm*_plugin/{name}")]
    return [*_PACKAGES.glob("jax_plugins/xla_rocm*/*.so"), *modules]


def build(folder):
    """Returns the folder, which is for LD_LIBRARY_PATH."""
    folder.mkdir(parents=True, exist_ok=True)
    imports = _output("nm", "--dynamic", "--undefined-only", "--format=just-symbols", *plugin_files()).split()
    by_version = defaultdict(set)
    for symbol in filter(_ROCM_SYMBOL.match, imports):
        name, _, version = symbol.partition("@")
        by_version[version].add(name)

    # Weak, so that each gives way to a definition in the sources.
    stubs = [
        f'__attribute__((weak)) int {name}(void) {{ return not_implemented("{name}"); }}'
        for name in sorted(set().union(*by_version.values()))
    ]
    (folder / "stubs.c").write_text("\n".join(["int not_implemented(const char *);", *stubs]))
    versions = [f"{version} {{ {'; '.join(names)}; }};" for version, names in by_version.items() if version]
    (folder / "versions").write_text("\n".join(versions))
    _output(
        *("gcc", "-O1", "-g", "-shared", "-fPIC", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"),
        *("-D_GNU_SOURCE", "-D__HIP_PLATFORM_AMD__", "-isystem", _PACKAGES / "triton/backends/amd/include"),
        *("-Wl,-Bsymbolic", f"-Wl,--version-script={folder / 'versions'}", "-o", folder / "stand_in.so"),
        *(*SOURCES.glob("*.c"), folder / "stubs.c"),
    )
    for library in set(_ROCM_LIBRARY.findall(_output("readelf", "--dynamic", *plugin_files()))):
        (folder / library).unlink(missing_ok=True)
        (folder / library).symlink_to("stand_in.so")
    return folder


def _output(*command):
    return subprocess.check_output(command, text=True)
