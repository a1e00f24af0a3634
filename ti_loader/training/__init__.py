"""Learning an embedding from pictures, for SD 1.x, SD 2.x and SDXL."""

from ti_loader.errors import needs_extra

with needs_extra("train"):
    from ti_loader.training.dataset import ImageTextDataset
    from ti_loader.training.loop import Result, train
    from ti_loader.training.model import TextualInversionModel
    from ti_loader.training.settings import Settings

__all__ = ["ImageTextDataset", "Result", "Settings", "TextualInversionModel", "train"]
