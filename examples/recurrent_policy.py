"""Policy gradients with a recurrent policy, on rollouts in which episodes end at any step.

Each episode shows a cue on its first step and pays for repeating it on its last, so the policy must
remember. `resets=` replays a whole rollout in one call, and keeps the episodes apart.
"""

import torch
from torch import Tensor, nn

import torch_cudnnrnn as cr

ENVIRONMENTS, ROLLOUT, HIDDEN = 64, 24, 32


class CueGame:
    def __init__(self) -> None:
        self.cue = torch.zeros(ENVIRONMENTS, dtype=torch.int64)
        self.steps_left = torch.zeros(ENVIRONMENTS, dtype=torch.int64)

    def observe(self) -> tuple[Tensor, Tensor]:
        """The observations, and which of them begin an episode."""
        begins = self.steps_left == 0
        self.cue = torch.where(begins, torch.randint(2, (ENVIRONMENTS,)), self.cue)
        self.steps_left = torch.where(begins, torch.randint(2, 8, (ENVIRONMENTS,)), self.steps_left)
        return torch.stack([begins * (2 * self.cue - 1), self.steps_left == 1], -1).float(), begins

    def act(self, action: Tensor) -> Tensor:
        self.steps_left -= 1
        return (self.steps_left == 0) * torch.where(action == self.cue, 1.0, -1.0)


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory, self.head = cr.GRU(2, HIDDEN), nn.Linear(HIDDEN, 2)

    def forward(
        self, seen: Tensor, state: Tensor, begins: Tensor
    ) -> tuple[torch.distributions.Categorical, Tensor]:
        output, state = self.memory(seen, state, resets=begins)
        return torch.distributions.Categorical(logits=self.head(output)), state


def main() -> None:
    torch.manual_seed(0)
    game, policy, state = CueGame(), Policy(), torch.zeros(1, ENVIRONMENTS, HIDDEN)
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    for update in range(61):
        first_state, steps = state, []
        with torch.no_grad():
            for _ in range(ROLLOUT):
                seen, begins = game.observe()
                choices, state = policy(seen[None], state, begins[None])
                action = choices.sample()[0]
                steps.append((seen, begins, action, game.act(action)))
        seen, begins, actions, rewards = (torch.stack(part) for part in zip(*steps, strict=True))

        loss = -(policy(seen, first_state, begins)[0].log_prob(actions) * rewards).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update % 10 == 0:
            won = (rewards > 0).sum() / (rewards != 0).sum()
            print(f"update {update:2}: share of episodes won {won:.2f}")


if __name__ == "__main__":
    main()
