"""Python runs this first in every server that a test starts, and in its workers.

The model libraries cannot be imported there. If `FAULT_FILE` is set, what that file says happens to ONNX Runtime.
"""

import os
import sys
import time
from pathlib import Path

sys.modules.update(dict.fromkeys(("torch", "transformers", "diffusers")))

if "FAULT_FILE" in os.environ:
    import onnxruntime

    def fault():
        return Path(os.environ["FAULT_FILE"]).read_text()

    class Faulty(onnxruntime.InferenceSession):
        def __init__(self, *arguments, **options):
            if fault() == "die on opening":
                os._exit(9)
            if fault() == "refuse to open":
                raise RuntimeError("a session was opened")
            super().__init__(*arguments, **options)

        def run(self, names, inputs, *rest):
            while fault() == "wait":
                time.sleep(0.01)
            if fault() == "fail" or (fault() == "fail on large vectors" and inputs["learned_vectors"].max() > 99):
                raise RuntimeError("an illegal memory access was encountered")
            return super().run(names, inputs, *rest)

    onnxruntime.InferenceSession = Faulty
