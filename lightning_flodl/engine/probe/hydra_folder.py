"""Gives Hydra a temporary output folder under `probe`: the script's may hold an earlier run's config and log."""

from types import ModuleType
from typing import Any

from .scratch import scratch


def redirect(utils: ModuleType) -> None:
    """Patch `run_job` in `utils`, which is `hydra.core.utils`, before any other module has imported that name."""
    stock = utils.run_job

    def run_job(*, config: Any, job_dir_key: str, **rest: object) -> object:
        with utils.read_write(config.hydra):
            utils.OmegaConf.update(config, job_dir_key, scratch())
        return stock(config=config, job_dir_key=job_dir_key, **rest)

    vars(utils)["run_job"] = run_job
