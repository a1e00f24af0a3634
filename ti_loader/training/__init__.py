"""Learns an embedding from pictures, for SD 1.x, SD 2.x and SDXL.

`train` makes a whole run. `TextualInversionModel` and `ImageTextDataset` are the parts for a loop of your own.
"""

from ti_loader.errors import needs_extra

with needs_extra("train"):
    from ti_loader.training.dataset import ImageTextDataset
    from ti_loader.training.loop import Result, train
    from ti_loader.training.model import TextualInversionModel
    from ti_loader.training.settings import Settings

__all__ = ["ImageTextDataset", "Result", "Settings", "TextualInversionModel", "train"]
