"""Older releases of ONNX Runtime, each in an environment of its own."""

import subprocess
import sys


def installed(home, minor):
    """The Python of an environment under `home` with the first build of that release."""
    python = home / str(minor) / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", python.parents[1]], check=True)
        wanted = [f"onnxruntime==1.{minor}.{int(minor == 24)}", "numpy<2" if minor < 19 else "numpy"]
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", "--no-compile"]
        subprocess.run([*pip, *wanted], check=True)
    return python
