"""`glmjax doctor --report`: a file that says enough to act from afar, and nothing about who made it."""

import getpass
import os
import platform
import re
import shutil
import socket
import subprocess
import traceback
from collections.abc import Iterator
from pathlib import Path

from glmjax.engine.options import EngineOptions
from glmjax.errors import InputError
from glmjax.io.textfiles import read_bytes, replace_text
from glmjax.loading.platform import host_bytes
from glmjax.machine import installation
from glmjax.tools.doctor.machine import check_machine, labelled

TITLE = "glmjax doctor report"
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_KFD_FIELDS = ("gfx_target_version", "simd_count", "num_xcc", "fw_version", "hive_id")
_KFD_LINKS = {"2": "PCIe", "11": "xGMI"}
_SYSTEM_FILES = {"rocm": "/opt/rocm/.info/version", "numa_balancing": "/proc/sys/kernel/numa_balancing"}
_SETTINGS = re.compile(r"(XLA|JAX|TRITON|NCCL|RCCL|HIP|HSA|ROCR|ROCM|GPU|AMD|CUDA)_\w+|LD_LIBRARY_PATH")
_NOBODY = {"rocm", "amd", "jax", "triton", "glmjax", "python", "linux", "nvidia"}  # as names in containers
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|AUTH", re.IGNORECASE)
_ADDRESS = re.compile(
    r"(?<![\w.])(?<![rn]ccl )[1-9]\d{0,2}(\.\d{1,3}){3}(?![\w-]|\.\d)", re.IGNORECASE
)  # unlike a version: 0.12.0.1, 5.15.167.4-1
# The folders of an absolute path, unless they are the system's or a package's.
_OWN_FOLDERS = re.compile(
    r"(?<![\w./-])/(?:[^\n\"':]*?/(?:site|dist)-packages/|(?!(?:opt/rocm|dev|sys|proc)\b)(?:[^\s/\"':,]+/)+)"
)


def write_report(options: EngineOptions, path: Path) -> bool:
    """Prints what `doctor` does and more. The file grows with each line, so that even a crash here leaves one."""
    if path.exists() and not read_bytes(path).startswith(TITLE.encode()):
        raise InputError(f"{path} exists and is not a report, so it is left alone")
    lines: list[str] = []

    def tell(line: str) -> None:
        lines.append(line)
        replace_text(path, anonymous("\n".join(lines) + "\n", options))
        print(line, flush=True)

    for line in (f"{TITLE}\n", *_host(), *_topology(), *_settings(options), ""):
        tell(line)
    try:
        return check_machine(options, tell, with_times=True)
    except Exception as error:
        for name, version in installation.installed_versions().items():
            tell(labelled(name, version))
        tell(f"\nFAILED: {error if isinstance(error, InputError) else traceback.format_exc()}")
        raise


def anonymous(text: str, options: EngineOptions) -> str:
    """Other programs' last words may hold anything, so this goes by the text and not by where it came from."""
    secrets = [value for name, value in os.environ.items() if _SECRET.search(name) and len(value) >= 8]
    paths = options.model, options.download_dir, options.sharding, options.tile_table
    files = [os.fspath(each) for each in paths if each]
    files = [each for each in files if Path(each).name]  # "." has none
    for private, public in [*((each, "<secret>") for each in secrets), *((each, Path(each).name) for each in files)]:
        text = text.replace(private, public)
    text = _OWN_FOLDERS.sub(".../", text.replace(f"{Path.home()}/", "/home/user/"))
    text = _ADDRESS.sub("<address>", text)
    names = {socket.gethostname(): "<host>", Path.home().name: "<user>", _login_name(): "<user>"}
    for name in sorted(filter(None, names.keys() - _NOBODY), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", names[name], text)
    return text


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have none
        return ""


def _host() -> Iterator[str]:
    yield labelled("python", platform.python_version())
    yield labelled("host", f"{platform.machine()}, {os.cpu_count()} cores, {host_bytes() / 1e9:.0f} GB")
    if Path("/dev/shm").is_dir():
        yield labelled("/dev/shm", f"{shutil.disk_usage('/dev/shm').total / 1e9:.1f} GB")
    for name, path in _SYSTEM_FILES.items():
        if os.access(path, os.R_OK):
            yield labelled(name, Path(path).read_text().strip())


def _topology() -> Iterator[str]:
    for node in sorted(KFD_NODES.glob("*"), key=lambda node: int(node.name)):
        if (properties := _kfd_properties(node)).get("simd_count", "0") != "0":
            links = [_kfd_properties(link) for link in sorted(node.glob("io_links/*"))]
            fields = [f"{name} {properties.get(name)}" for name in _KFD_FIELDS]
            peers = [f"{_KFD_LINKS.get(link['type'], link['type'])} to {link['node_to']}" for link in links if link]
            yield labelled(f"KFD node {node.name}", f"{', '.join(fields)}\n{', '.join(peers)}")
    if shutil.which("nvidia-smi"):
        matrix = subprocess.run(["nvidia-smi", "topo", "-m"], capture_output=True, text=True, check=False).stdout
        yield labelled("topology", re.sub(r"\x1b\[\d*m", "", matrix).partition("Legend")[0].strip("\n"))


def _kfd_properties(folder: Path) -> dict[str, str]:
    try:
        return dict(line.split(maxsplit=1) for line in (folder / "properties").read_text().splitlines())
    except OSError:  # a container sees the nodes of GPUs that it may not read
        return {}


def _settings(options: EngineOptions) -> Iterator[str]:
    for name, value in sorted(os.environ.items()):
        if _SETTINGS.fullmatch(name) and not _SECRET.search(name):
            yield labelled(name, value)
    defaults = vars(EngineOptions())
    yield labelled("options", ", ".join(f"{k}={v}" for k, v in vars(options).items() if v != defaults[k]) or "defaults")
