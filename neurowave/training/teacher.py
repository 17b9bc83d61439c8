"""The teacher of a distillation: a trained image model, whose output is a second target."""

from torch import nn

from neurowave.errors import InputError
from neurowave.models.checkpoint import load
from neurowave.models.restorer import Restorer


def load_teacher(name: str, student: nn.Module, patch_size: int) -> nn.Module:
    """Return the frozen network of the model `name`, which must take the same patches as that of `student`."""
    if not isinstance(student, Restorer):
        raise InputError("teacher is for image models. Omit it for your own network.")
    teacher = load(name)
    for key, actual, expected in (
        ("scale", teacher.task.scale, student.task.scale),
        ("tone", teacher.preprocessing.tone, student.preprocessing.tone),
        ("model.noise", teacher.preprocessing.noise, student.preprocessing.noise),
    ):
        if actual != expected:
            raise InputError(f"The teacher {name} has the {key} {actual}, and the model to train has {expected}.")
    if patch_size % (multiple := teacher.network.config.size_multiple):
        raise InputError(f"The teacher {name} needs a data.patch that is a multiple of {multiple}, not {patch_size}.")
    return teacher.network.eval().requires_grad_(False)
