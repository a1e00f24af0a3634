"""The files in `deploy`, and a rollout from one server to the next."""

import http.client
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import yaml

from tests.serving.helpers import eventually, metrics
from tests.support.servers import encoder_server
from ti_loader.serving.settings import STOP_SECONDS

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.mark.parametrize("gpu", [False, True])
def test_the_manifest_fits_the_schema_and_its_image(gpu):
    text = (DEPLOY / "kubernetes.yaml").read_text()
    deployment, *others = yaml.safe_load_all(re.sub(r": \S+ # GPU: ", ": ", text) if gpu else text)
    for resource in (deployment, *others):
        kubernetes_validate.validate(resource, "1.33", strict=True)
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    (build,) = re.findall(f"docker build.* --tag {container['image']} .*", (DEPLOY / "Dockerfile").read_text())
    signs = "onnx-gpu" in build, "--gpus" in container["args"], "nvidia.com/gpu" in container["resources"]["limits"]
    assert signs == (gpu,) * 3
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + STOP_SECONDS
    assert deployment["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0


def test_a_rollout_loses_no_request(exported, tmp_path):
    """As in Kubernetes, open connections stay with the old server until it closes them. Nothing is sent twice."""

    def keep_asking(_):
        connection, statuses = http.client.HTTPConnection(urlsplit(old).netloc), set()
        while not done.is_set():
            connection.request("POST", "/encode", '{"prompt": "a cat"}')
            (reply := connection.getresponse()).read()
            statuses.add(reply.status)
            if reply.will_close:
                connection = http.client.HTTPConnection(urlsplit(new).netloc)
        return statuses

    done, options = threading.Event(), (exported, "--registry", tmp_path)
    with (
        encoder_server(*options) as (old, process),
        encoder_server(*options) as (new, _),
        ThreadPoolExecutor(8) as pool,
    ):
        statuses = pool.map(keep_asking, range(8))
        try:
            eventually(lambda: metrics(old).get("ti_loader_requests_total200", 0) > 200)
            process.terminate()
            assert process.wait(60) == 0
            eventually(lambda: metrics(new).get("ti_loader_requests_total200", 0) > 200)
        finally:
            done.set()
    assert list(statuses) == [{200}] * 8
