"""The optimizers and the schedule (src/optimizers/, include/learning_rate_scheduler.hpp)."""

import numpy as np

from ._process import abort, require

_STATE_COUNTS = {"SGD": 0, "AdaGrad": 1, "MomentumSGD": 1, "Nesterov": 1, "Adam": 2}


class LearningRateScheduler:
    def __init__(self, solver):
        require(
            solver.lr >= 0 and solver.decay_power >= 1 and solver.end_lr >= 0,
            "base_lr < 0 || decay_power < 1.0",
        )
        self._solver, self._step = solver, 0

    def get_next(self):
        self._step += 1
        solver, step = self._solver, self._step
        if step <= solver.warmup_steps:
            return step * solver.lr / solver.warmup_steps
        if not solver.decay_start or step <= solver.decay_start:
            return solver.lr
        if (left := solver.decay_start + solver.decay_steps - step) >= 0:
            return max(solver.lr * (left / solver.decay_steps) ** solver.decay_power, solver.end_lr)
        return solver.end_lr


class Optimizer:
    """The update rules. `step` counts from this object's creation, as no file holds Adam's count."""

    def __init__(self, params):
        if params.optimizer_type not in _STATE_COUNTS:
            raise NotImplementedError(f"the stand-in does not simulate {params.optimizer_type}")
        self.params, self.kind, self.step = params, params.optimizer_type, 0
        self.state_count = _STATE_COUNTS[self.kind]

    def new_states(self, shape):
        # AdaGrad's initial value goes through cudaMemset, which repeats it as a byte.
        byte = int(self.params.initial_accu_value) % 256 if self.kind == "AdaGrad" else 0
        return np.full((self.state_count, *shape), byte * 0x01010101, np.uint32).view(np.float32)

    def _adam_rate(self, lr, step):
        beta1, beta2 = np.float64(self.params.beta1), np.float64(self.params.beta2)
        return (lr * np.sqrt(1 - beta2**step) / (1 - beta1**step)).astype(np.float32)

    def update(self, weights, states, gradient, lr):
        """The rule for dense weights and for Local updates, in place."""
        params, mu = self.params, self.params.momentum_factor
        if self.kind == "Adam":
            states[0] = params.beta1 * states[0] + (1 - params.beta1) * gradient
            states[1] = params.beta2 * states[1] + (1 - params.beta2) * gradient * gradient
            weights -= self._adam_rate(lr, self.step) * states[0] / (np.sqrt(states[1]) + params.epsilon)
        elif self.kind == "AdaGrad":
            states[0] += gradient * gradient
            weights -= lr * gradient / (np.sqrt(states[0]) + params.epsilon)
        elif self.kind == "SGD":
            weights -= lr * gradient
        else:
            velocity = mu * states[0] - lr * gradient
            weights += velocity if self.kind == "MomentumSGD" else (1 + mu) * velocity - mu * states[0]
            states[0] = velocity

    def update_rows(self, shard, rows, gradient, lr):
        """Updates one GPU's part of a table, given the summed gradient of each of the batch's rows."""
        update = self.params.update_type
        if update == "LazyGlobal" and self.kind == "Adam":
            self._update_lazily(shard, rows, gradient, lr)
        elif update == "LazyGlobal" and not (self.kind == "SGD" and self.params.atomic_update):
            abort("Error: lazy global update is only implemented for Adam")  # thrown inside an OpenMP region
        elif update == "Global" and self.kind in ("Adam", "MomentumSGD", "Nesterov"):
            self._update_globally(shard.vectors, shard.states, rows, gradient, lr)
        else:
            vectors, states = shard.vectors[rows], shard.states[:, rows]
            self.update(vectors, states, gradient, lr)
            shard.vectors[rows], shard.states[:, rows] = vectors, states

    def _update_globally(self, vectors, states, rows, gradient, lr):
        """Adam and momentum add the gradient divided by the decay rate, so a rate of 0 gives NaN."""
        params, mu = self.params, self.params.momentum_factor
        if self.kind == "Adam":
            states[0, rows] += (1 - params.beta1) * gradient / params.beta1
            states[1, rows] += (1 - params.beta2) * gradient * gradient / params.beta2
            states[0] *= params.beta1
            states[1] *= params.beta2
            vectors -= self._adam_rate(lr, self.step) * states[0] / (np.sqrt(states[1]) + params.epsilon)
        elif self.kind == "MomentumSGD":
            states[0, rows] -= lr * gradient / mu
            states[0] *= mu
            vectors += states[0]
        else:
            states[0] *= mu
            vectors += mu * states[0]
            states[0, rows] -= lr * gradient
            vectors[rows] -= (1 + mu) * (lr * gradient)

    def _update_lazily(self, shard, rows, gradient, lr):
        params, (first, second) = self.params, shard.states[:, rows]
        previous = shard.last_steps[rows, None]
        skipped = self.step - previous
        rate = self._adam_rate(lr / (1 - params.beta1) * (1 - params.beta1**skipped), previous)
        shard.vectors[rows] -= rate * first / (np.sqrt(second) + params.epsilon)
        shard.states[0, rows] = params.beta1**skipped * first + (1 - params.beta1) * gradient
        shard.states[1, rows] = params.beta2**skipped * second + (1 - params.beta2) * gradient * gradient
        shard.last_steps[rows] = self.step
