"""Under `probe`, Hydra's output folder is a temporary one: the script's may hold an earlier run's config and log."""

from types import ModuleType
from typing import Any

from .scratch import scratch


def redirect(utils: ModuleType) -> None:
    """`utils` is `hydra.core.utils`, whose `run_job` no other module has taken yet."""
    stock = utils.run_job

    def run_job(*, config: Any, job_dir_key: str, **rest: object) -> object:
        with utils.read_write(config.hydra):
            utils.OmegaConf.update(config, job_dir_key, scratch())
        return stock(config=config, job_dir_key=job_dir_key, **rest)

    vars(utils)["run_job"] = run_job
