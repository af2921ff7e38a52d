"""Runs one of transformers.js's pipelines on a model folder, in real Chromium, on one thread."""

import shutil
import subprocess
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import TypedDict

_RUN = """async ([task, dtype, device, input, options, rounds]) => {
  const { env, pipeline } = await import('/modules/@huggingface/transformers/dist/transformers.js');
  Object.assign(env, { allowLocalModels: true, allowRemoteModels: false });
  Object.assign(env, { useBrowserCache: false, localModelPath: '/' });
  Object.assign(env.backends.onnx.wasm, { wasmPaths: '/modules/onnxruntime-web/dist/', numThreads: 1 });
  const given = typeof input[0] === 'number' ? Float32Array.from(input) : input;
  let start = performance.now();
  const run = await pipeline(task, 'model', { dtype, device });
  const result = await run(given, options);
  const first = (performance.now() - start) / 1000;
  const times = [];
  while (times.length < rounds) {
    start = performance.now();
    await run(given, options);
    times.push((performance.now() - start) / 1000);
  }
  const graphs = performance.getEntriesByType('resource').filter((entry) => entry.name.endsWith('.onnx'));
  const bytes = graphs.reduce((sum, entry) => sum + entry.decodedBodySize, 0);
  return { result: result.tolist ? result.tolist() : result, first, times, bytes };
}"""

_FLAGS = {"wasm": [], "webgpu": ["--enable-unsafe-webgpu", "--enable-unsafe-swiftshader"]}


class PageRun(TypedDict):
    """A pipeline's result, the seconds to that first one, the times of more calls, and the graphs' bytes."""

    result: object
    first: float
    times: list[float]
    bytes: int


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def install(project: Path) -> Path:
    """Install transformers.js, with the onnxruntime-web that it asks for, and give the folder back."""
    if not (project / "node_modules").exists():
        command = ["npm", "install", "--prefix", project, "--ignore-scripts", "@huggingface/transformers"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return project


def in_chromium(
    project: Path,
    folder: Path,
    task: str,
    given: list[str] | list[float] | list[dict[str, str]],
    dtype: str = "q8",
    rounds: int = 0,
    device: str = "wasm",
    /,
    **options: object,
) -> PageRun:
    """Load a model in a fresh page, and call its pipeline.

    Args:
        project: The folder that `install` gave.
        folder: The model, laid out as on the hub.
        task: The name of the pipeline.
        given: Texts, the samples of one sound, or the messages of one chat.
        dtype: Which of the model's files transformers.js loads.
        rounds: How many calls are timed after the first.
        device: `wasm`, or `webgpu`, which Chromium emulates where there is no GPU.
        **options: Passed to each call.
    """
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as site, sync_playwright() as driver:
        Path(site, "modules").symlink_to(project.resolve() / "node_modules")
        Path(site, "model").symlink_to(folder.resolve())
        with ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietHandler, directory=site)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                browser = driver.chromium.launch(
                    executable_path=shutil.which("chromium"), args=_FLAGS[device]
                )
                page = browser.new_page()
                page.goto(f"http://127.0.0.1:{server.server_port}/")
                return page.evaluate(_RUN, [task, dtype, device, given, options, rounds])
            finally:
                server.shutdown()
