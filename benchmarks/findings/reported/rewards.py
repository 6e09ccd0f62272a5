"""Bugs in learning from preferences and rewards."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from .cases import bug
from .digits import batch, error, mlp, update
from .text import CODE, PROSE, adamw, held_out_loss, pretrained_llama, windows


@bug(
    "YiyangZhou/POVID/issues/11",
    "DPO's reference is the policy itself, so the loss stays at ln 2",
    "stalled",
    says="reference",
)
def dpo_reference_is_policy(watch, fixed=False):
    """Held-out loss on prose, which is preferred to code."""

    def preference(model, ids):
        likelihoods = -F.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:], reduction="none").sum(1)
        chosen, rejected = likelihoods.chunk(2)
        return chosen - rejected

    policy = pretrained_llama()
    reference = pretrained_llama().requires_grad_(False) if fixed else policy
    watch(policy)
    optimizer = adamw(policy, 3e-4)
    for _ in range(200):
        ids = torch.cat([windows(PROSE, 4, 32), windows(CODE, 4, 32)])
        with torch.no_grad():
            baseline = preference(reference, ids)
        update(optimizer, -F.logsigmoid(0.1 * (preference(policy, ids) - baseline)).mean())
    return held_out_loss(policy)


@bug(
    "DLR-RM/stable-baselines3/issues/325",
    "a last minibatch of one row, whose advantages have a standard deviation of NaN",
    "nonfinite",
    says="one row",
)
def ppo_minibatch_of_one(watch, fixed=False):
    """Held-out error of a policy that is rewarded for naming the digit. Rollouts vary in length."""
    policy = mlp(64, 64, 64, 10, act=nn.Tanh)
    watch(policy)
    optimizer = adamw(policy, 3e-3)
    for rollout in range(60):
        states, digits = batch(4 * 32 + 1 if rollout == 32 else 110 + rollout % 18)
        with torch.no_grad():
            choices = torch.distributions.Categorical(logits=policy(states).nan_to_num())
            actions = choices.sample()
        before, rewards = choices.log_prob(actions), (actions == digits).float()
        for rows in torch.randperm(len(states)).split(32):
            advantages = rewards[rows]
            if len(rows) > 1 or not fixed:
                advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            now = -F.cross_entropy(policy(states[rows]), actions[rows], reduction="none")
            ratios = (now - before[rows]).exp()
            update(optimizer, -torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean())
    return error(policy)


@bug("cyoon1729/deep-Q-networks/issues/3", "the Q target ignores the end of an episode, so failing costs nothing")
def dqn_ignores_done(watch, fixed=False):
    """Held-out error. Each step pays 1, and naming the wrong digit ends the episode."""
    model = mlp(64, 64, 64, 10)
    target = copy.deepcopy(model)
    watch(model)
    optimizer = adamw(model, 2e-3)
    for _ in range(16):
        for _ in range(50):
            (states, digits), (next_states, _), actions = batch(64), batch(64), torch.randint(10, (64,))
            goes_on = actions == digits if fixed else 1
            values = 1 + 0.99 * goes_on * target(next_states).detach().amax(1)
            update(optimizer, F.mse_loss(model(states).gather(1, actions[:, None])[:, 0], values))
        target.load_state_dict(model.state_dict())
    return error(model)
