"""Run one with `python -m benchmarks.NAME`. Each prints Markdown tables. Weights are random, at true sizes."""

import atexit
import compileall
import os
import shutil
import tempfile
from pathlib import Path

import ti_loader
from tests.support.environment import SHARED, isolate

isolate()
# An installed package has its bytecode. A clone may not, and every command that is timed would compile it again.
compileall.compile_dir(Path(ti_loader.__file__).parent, quiet=1)
SCRATCH = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)
os.environ.update(XDG_CACHE_HOME=str(SCRATCH / "cache"), XDG_DATA_HOME=str(SCRATCH / "data"), TQDM_DISABLE="1")
os.environ.update(TRANSFORMERS_VERBOSITY="error", DIFFUSERS_VERBOSITY="error")
if not (SHARED / "clip").is_dir():
    print("CLIP's merges are not beside this clone, so the vocabulary is a made-up one of the same size.")
