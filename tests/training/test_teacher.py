"""Distillation from the model that a recipe's `teacher` names."""

import pytest
import torch

import neurowave
from neurowave.errors import InputError
from tests.helpers.training_runs import create_trainer

pytestmark = pytest.mark.slow


def test_half_the_loss_is_against_the_teacher_which_does_not_change():
    name = "wavemix-x2"
    trainer, teacher = create_trainer(name, f"teacher={name}", "fold=false"), neurowave.load(name).network
    torch.manual_seed(0)
    degraded, target = torch.rand(2, 3, 16, 16), torch.rand(2, 3, 32, 32)
    trainer.batch_sampler.sample_batch = lambda _: (degraded, target)
    output = trainer.network.train()(degraded)
    expected = (trainer.loss(output, target) + trainer.loss(output, teacher(degraded))) / 2
    torch.testing.assert_close(trainer.step(0), expected)
    torch.testing.assert_close(trainer.teacher.state_dict(), teacher.state_dict(), atol=0, rtol=0)


def test_a_resumed_run_keeps_the_teachers_weights():
    state = create_trainer("spwm-derain", "teacher=spwm-derain").get_state()
    resumed = create_trainer("spwm-derain", "teacher=spwm-denoise")
    resumed.load_state(state)
    torch.testing.assert_close(resumed.teacher.state_dict(), neurowave.load("spwm-derain").network.state_dict())


@pytest.mark.parametrize(
    ("teacher", "message"),
    [("wavemix-x2", "scale 2"), ("spwm-lowlight", "tone illumination"), ("missing", "does not exist")],
)
def test_a_teacher_that_takes_other_patches_is_refused(teacher, message):
    with pytest.raises(InputError, match=message):
        create_trainer("spwm-derain", f"teacher={teacher}")
