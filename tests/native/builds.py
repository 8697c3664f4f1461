"""The builds of the native runtime that its tests drive. As a program, it makes them all in $FORETREE_BUILDS."""

import fcntl
import os
import platform
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
OTHER = "x86_64" if platform.machine() == "aarch64" else "aarch64"
EMULATOR = [f"qemu-{OTHER}", "-cpu", "max", "-L", f"/usr/{OTHER}-linux-gnu"]


def _sanitized(sanitizers):
    flags = f"-O0 -fsanitize={sanitizers} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
    return {"CMAKE_BUILD_TYPE": "None", "CMAKE_CXX_COMPILER": "clang++", "CMAKE_CXX_FLAGS": flags}


BUILDS = {
    "release": {"CMAKE_COMPILE_WARNING_AS_ERROR": "OFF"},  # as a user's, and so its kernels are those of the wheel
    "address": _sanitized("address,undefined"),
    "thread": _sanitized("thread"),
    "other": {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": OTHER,
        "CMAKE_CXX_COMPILER": f"{OTHER}-linux-gnu-g++",
        "FORETREE_NATIVE_TESTS": "OFF",
    },
}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace", check=False, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def built(name, folder):
    """Waits for another process that is making it."""
    settings = {"FORETREE_NATIVE": "ON", "FORETREE_NATIVE_TESTS": "ON", "CMAKE_COMPILE_WARNING_AS_ERROR": "ON"}
    settings |= {"FORETREE_DOWNLOADS": folder / "downloads", **BUILDS[name]}
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run("cmake", "-S", ROOT, "-B", folder / name, *(f"-D{key}={value}" for key, value in settings.items()))
        run("cmake", "--build", folder / name, "--parallel", os.cpu_count())
    return folder / name


if __name__ == "__main__":
    for name in BUILDS:
        built(name, Path(os.environ["FORETREE_BUILDS"]))
