import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel

from nflkit import EnvironmentData, ProcgenData
from nflkit.config.instantiation import instantiate_spec
from nflkit.exceptions import SettingError
from tests.helpers import create_quiet_trainer
from tests.helpers.environments import StepCounterEnv, train_ppo


def test_image_micro_batches_match_full_minibatch(monkeypatch):
    def train_with_micro_batch_size(micro_batch_size):
        monkeypatch.setattr("nflkit.rl.datamodule.CPU_MICROBATCH_SIZE", micro_batch_size)
        sizes = set()
        recorder = LambdaCallback(
            on_train_batch_start=lambda _, __, batch, ___: sizes.add(len(batch.actions))
        )
        model = train_ppo(
            lambda env_count: SyncVectorEnv([ImageEnv] * env_count, autoreset_mode="SameStep"), [recorder]
        )
        assert sizes == {micro_batch_size} and model.trainer.accumulate_grad_batches == 1
        return model.state_dict()

    class ImageEnv(StepCounterEnv):
        observation_space = Box(0, 255, (8, 8, 3), np.uint8)

        def reset(self, **options):
            return np.full((8, 8, 3), super().reset()[0], np.uint8), {}

        def step(self, action):
            time, _, *rest = super().step(action)
            return np.full((8, 8, 3), 80 * time, np.uint8), float(action), *rest

    torch.testing.assert_close(
        train_with_micro_batch_size(4), train_with_micro_batch_size(16), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("data_class", "name"), [(EnvironmentData, "CartPole-v1"), (ProcgenData, "maze")])
class TestRolloutArguments:
    @staticmethod
    def get_settings(data):
        return [data.num_envs, data.rollout_steps, data.batch_size, data.passes, data.episodes]

    def test_defaults_match_first_release(self, data_class, name):
        assert self.get_settings(data_class(name)) == [8, 256, 256, 10, {"val": 16, "test": 100}]

    def test_arguments_are_forwarded(self, data_class, name):
        data = data_class(
            name, num_envs=2, rollout_steps=32, batch_size=16, passes=3, val_episodes=4, test_episodes=5
        )
        assert self.get_settings(data) == [2, 32, 16, 3, {"val": 4, "test": 5}]


@pytest.mark.parametrize(
    ("class_name", "arguments"),
    [("EnvironmentData", {"env": "CartPole-v1"}), ("ProcgenData", {"game": "maze"})],
)
def test_recipe_sets_rollout_arguments(class_name, arguments):
    data = instantiate_spec({"class_path": f"nflkit.{class_name}", "init_args": arguments | {"passes": 3}})
    assert (data.passes, data.num_envs) == (3, 8)


def test_fit_rejects_model_that_is_not_a_rollout_policy():
    with pytest.raises(SettingError, match="must be a PPO to train on EnvironmentData, got BoringModel"):
        create_quiet_trainer(max_epochs=1).fit(BoringModel(), EnvironmentData("CartPole-v1", val_episodes=0))
