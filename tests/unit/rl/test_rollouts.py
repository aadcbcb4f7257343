from lightning.pytorch.callbacks import LambdaCallback

from tests.helpers.environments import train_ppo


def test_each_rollout_uses_current_policy():
    differences = []

    def compare_log_probs(trainer, module, batch, index):
        log_probs = module.agent.compute_log_probs(
            module.agent.evaluate_observations(batch.observations)[0], batch.actions
        )
        differences.append((log_probs - batch.log_probs).abs().max().item())

    train_ppo("CartPole-v1", [LambdaCallback(on_train_batch_start=compare_log_probs)], epochs=3, lr=0.01)
    assert [difference < 1e-6 for difference in differences] == [True, False, False, False] * 3
