from functools import partial

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv
from lightning.pytorch.callbacks import LambdaCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from nflkit import PPO, EDMonitor, EDRegularizer, EnvironmentData
from tests.helpers import create_quiet_trainer
from tests.helpers.environments import SMALL_DATA_OPTIONS, create_random_env_factory, train_ppo


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_rollout_and_update_match_stable_baselines3(name):
    create_environment = partial(gymnasium.make, name, max_episode_steps=12)
    data_options = SMALL_DATA_OPTIONS | {"rollout_steps": 32, "batch_size": 64, "passes": 3}
    data = EnvironmentData(
        lambda env_count: SyncVectorEnv([create_environment] * env_count, autoreset_mode="SameStep"),
        **data_options,
    )
    torch.manual_seed(0)
    model = PPO(data.spaces, lr=0.01, value_clip=0.2, entropy_weight=0.01)
    reference = stable_baselines3.PPO(
        "MlpPolicy",
        VecNormalize(DummyVecEnv([create_environment] * 2)),
        0.01,
        32,
        64,
        3,
        clip_range_vf=0.2,
        ent_coef=0.01,
    )
    reference.policy.load_state_dict(model.agent.policy.state_dict())
    reference.set_logger(Logger(None, []))
    torch.manual_seed(0)
    reference.env.seed(seed := data.derive_seed("train"))
    batches = []
    recorder = LambdaCallback(
        on_train_batch_start=lambda trainer, module, batch, index: batches.append(batch)
    )
    create_quiet_trainer(max_epochs=1, callbacks=[recorder]).fit(model, data)
    torch.manual_seed(seed)
    reference.learn(64)

    buffer = reference.rollout_buffer
    advantages = (batches[0].returns - batches[0].values).sort().values
    assert advantages.numpy() == pytest.approx(np.sort(buffer.advantages.flatten()), abs=1e-4)
    torch.testing.assert_close(
        model.agent.policy.state_dict(), reference.policy.state_dict(), atol=1e-4, rtol=0
    )


SPACES = {
    "vectors": (Box(-1, 1, (3,)), Discrete(3, start=-1)),
    "continuous": (Box(-1, 1, (2, 2), np.float64), Box(np.float32([[0, -1]]), np.float32([[1, 2]]))),
    "scalar": (Box(0, 1, ()), Discrete(2)),
    "states": (Discrete(5, start=2), Discrete(2)),
    "images": (Box(0, 255, (8, 8, 3), np.uint8), Discrete(3)),
    "images, channels first": (Box(0, 255, (3, 8, 8), np.uint8), Discrete(3)),
}


@pytest.mark.parametrize("spaces", SPACES.values(), ids=SPACES)
def test_penalty_changes_only_actor_gradients(spaces):
    def collect_gradients(*callbacks):
        gradients = {}

        def record_gradients(trainer, module, optimizer):
            gradients.update({name: p.grad.clone() for name, p in module.agent.policy.named_parameters()})

        train_ppo(
            create_random_env_factory(*spaces),
            [*callbacks, LambdaCallback(on_before_optimizer_step=record_gradients)],
            epochs=1,
            lr=0.0,
        )
        return gradients

    unpenalized = collect_gradients()
    penalized = collect_gradients(EDRegularizer(1.0, start=0, ramp=0))
    changed = {name for name in unpenalized if not torch.equal(unpenalized[name], penalized[name])}
    assert "action_net.weight" in changed
    assert not any("value_net" in name for name in changed)


def test_ed_monitor_does_not_change_training():
    model = train_ppo("CartPole-v1", [EDMonitor(4, 8)], SMALL_DATA_OPTIONS | {"val_episodes": 1})
    torch.testing.assert_close(model.state_dict(), train_ppo("CartPole-v1").state_dict(), atol=0, rtol=0)


def test_ed_monitor_measures_actor():
    create_vector_env = create_random_env_factory(Box(0, 255, (8, 8, 3), np.uint8), Discrete(3))
    monitor = EDMonitor(4, 8)
    zero_actor = LambdaCallback(
        on_train_start=lambda _, module: module.agent.policy.action_net.weight.data.zero_()
    )
    assert train_ppo(create_vector_env, [monitor], lr=0.0).trainer.callback_metrics["ed/train/raw"] > 1e-5
    assert (
        train_ppo(create_vector_env, [zero_actor, monitor], lr=0.0).trainer.callback_metrics["ed/train/raw"]
        < 1e-6
    )


def test_checkpoint_restores_normalizers():
    model = train_ppo("Pendulum-v1")
    model.trainer.save_checkpoint("agent.ckpt")
    loaded = PPO.load_from_checkpoint("agent.ckpt")
    observations = np.random.default_rng(0).normal(size=(5, 3))
    assert loaded.agent.statistics.running.count == pytest.approx(2 * 33, abs=0.01)
    assert loaded.return_statistics.running.var == model.return_statistics.running.var != 1
    assert np.array_equal(loaded.act(observations, True), model.act(observations, True))
    assert loaded.environment_steps == 64


def test_training_continues_when_resumed_with_more_epochs():
    (model := train_ppo("CartPole-v1", anneal=True)).trainer.save_checkpoint("short.ckpt")
    resumed = PPO(**model.hparams)
    create_quiet_trainer(max_epochs=4).fit(
        resumed, EnvironmentData("CartPole-v1", **SMALL_DATA_OPTIONS), ckpt_path="short.ckpt"
    )
    assert resumed.environment_steps > 1.8 * model.environment_steps
    assert not torch.equal(resumed.agent.policy.action_net.weight, model.agent.policy.action_net.weight)
    assert resumed.act(np.zeros(4), deterministic=True) in (0, 1)
