"""What cannot be honoured."""

import warnings

from tests.compat.kit import ON_GPU, Net, case, loader


@case(ddp=False)
def sync_batchnorm(kit):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kit.fit(sync_batchnorm=True, train=loader(48))
    warned = any("BatchNorm is not synchronized" in str(warning.message) for warning in caught)
    assert warned == (kit.last.is_global_zero and (kit.windowed or not ON_GPU))
    assert kit.model.net[1].running_mean.abs().sum() > 0


@case(ddp=False)
def sync_dist_on_a_step(kit):
    class Logging(Net):
        def training_step(self, batch, batch_idx):
            self.log("rank", float(self.global_rank), sync_dist=True)
            return super().training_step(batch, batch_idx)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kit.fit(Logging())
    rank = kit.last.global_rank
    assert kit.last.callback_metrics["rank"] == (rank if kit.windowed else (kit.ranks - 1) / 2)
    assert sum("this rank's own value" in str(each.message) for each in caught) == (kit.windowed and rank == 0)
