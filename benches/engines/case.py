"""One engine's settings, and the process that runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

ROUTES = ("r4d", "custom", "nccl")
_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}


class EngineFailed(Exception):
    pass


class Case(NamedTuple):
    engine: str
    ranks: int
    route: str
    """r4d, or else the stock engine: as it comes ("custom"), or with only NCCL ("nccl")."""
    invariant: bool = False
    compiled: bool = False
    host: bool = False
    """Whether r4d and NCCL both talk through host memory."""
    own_sms: bool = False
    """Whether the graphs of ranks that share a GPU run on different SMs. Only vLLM has this."""

    def __str__(self) -> str:
        modes = [name for name, value in self._asdict().items() if value is True]
        return "-".join([self.engine, str(self.ranks), self.route, *modes])

    def run(self, job: str, model: Path, folder: Path, **settings: str) -> Any:
        """Gives the result of a function in the engine's module. The log stays in `folder`."""
        log, result = folder / f"{self}.log", folder / f"{self}.json"
        settings |= {f"R4D_{self.engine.upper()}": str(int(self.route == "r4d")), **_OFFLINE}
        if self.host:
            settings |= {"R4D_TRANSPORT": "host", "NCCL_P2P_DISABLE": "1"}
        if self.own_sms:
            settings |= {"CAPTURE_ON_OWN_SMS": "1", "R4D_TEST_OWN_GPU": "1"}
        command = [sys.executable, "-m", f"benches.engines.{self.engine}_engine"]
        with log.open("w") as output:
            # A time limit would kill ranks, which is not safe under MPS.
            status = subprocess.call(
                [*command, json.dumps(self), job, model, result],
                cwd=Path(__file__).parents[2],
                env=os.environ | settings,
                stdout=output,
                stderr=output,
            )
        if status:
            raise EngineFailed(f"{self} failed. {log} ends:\n{log.read_text()[-3000:]}")
        return json.loads(result.read_text())


def serve(jobs: dict[str, Any]) -> None:
    """The other side of `Case.run`."""
    case, job, model, result = sys.argv[1:]
    Path(result).write_text(json.dumps(jobs[job](Case(*json.loads(case)), model)))


def share_the_gpu(ranks: int) -> None:
    """This needs NCCL 2.30. Blocks that wait for a late rank must leave that rank enough SMs."""
    os.environ.setdefault("R4D_MAX_BLOCKS", str(32 // ranks))
    os.environ.update(
        NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_NVLS_ENABLE="0", NCCL_MAX_CTAS=str(64 // ranks)
    )
