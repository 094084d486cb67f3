"""Checking that a module is a differentiable function of its input, and equals its copy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vidinterp.errors import ModelError
from vidinterp.models.discrete_results import DiscreteResults
from vidinterp.models.object_graph import find_reachable
from vidinterp.models.output_checks import OutputTracer, check_logits
from vidinterp.models.precision import disable_tf32
from vidinterp.models.snapshot import fork_generators, preserve_state
from vidinterp.models.torch_utils import convert_for_inference, unwrap_module
from vidinterp.runs.model_outputs import FLOAT32_TOLERANCE, HALF_TOLERANCE, ModelOutputs

# Runs a module on a batch, and returns each tensor of logits.
type ForwardFunction = Callable[[nn.Module, Tensor], Sequence[Tensor]]

# Relative to the largest output. GPU kernels may sum in another order on each call.
_TOLERANCES = {"cpu": 1e-4, "cuda": 1e-3}
# Forward passes that must reproduce the outputs. Rare random events and slow drift need more.
_REPEAT_COUNT, _STATEFUL_REPEAT_COUNT, _RANDOM_REPEAT_COUNT = 2, 8, 64
_MAX_STORED_VALUES = 4096  # for each output tensor


def create_fixed_input(shape: Sequence[int]) -> Tensor:
    """Return a float32 tensor in 0..1 that is the same on every machine and in every release.

    It has a random profile along each axis, and a ramp. White noise alone would give the same
    pooled features after a change such as swapping channels or reversing time.
    """
    generator = np.random.RandomState(0)  # Unlike the newer generators, its stream is frozen.
    values = generator.uniform(-1, 1, shape)
    for axis, length in enumerate(shape):
        profile = generator.uniform(-1, 1, length) + np.linspace(-1, 1, length) * (length > 1)
        values += profile.reshape(-1, *[1] * (len(shape) - axis - 1))
    return torch.from_numpy(1 / (1 + np.exp(-values))).float()


def _call_module(module: nn.Module, inputs: Tensor) -> list[Tensor]:
    output = module(inputs)
    if not isinstance(output, Tensor):
        raise TypeError(f"it returns a {type(output).__name__}, not a tensor of logits")
    return [output]


class ModuleTrace:
    """One forward pass of a module's copy, and checks of further passes against its `outputs`.

    Construction raises ModelError if the pass fails or returns probabilities. Every check restores
    both modules and the global random generators.

    Args:
        original: The user's module.
        module: The result of `copy_for_inference(original, inputs.device)`.
        inputs: An example batch [N, ...].
        name: The module's name in messages.
        forward: Calls a module that takes more arguments or returns more than its logits.
    """

    def __init__(
        self,
        original: nn.Module,
        module: nn.Module,
        inputs: Tensor,
        name: str,
        forward: ForwardFunction = _call_module,
    ) -> None:
        original = unwrap_module(original)
        self.original, self.module, self.inputs = original, module, inputs
        self.name, self.forward = name, forward
        # Objects that copying shares on purpose are the state of neither module.
        members = find_reachable([original])
        shared_ids = members.keys() & find_reachable([module])
        self._shared_objects = {key: members[key] for key in shared_ids}
        with self._isolate_copy() as (has_drawn, has_changed):
            self._enable_gradients()
            batch = inputs.detach().clone()
            with self._translate_errors(), OutputTracer(batch) as tracer:
                outputs = forward(module, batch)
            check_logits(outputs, name, tracer)
            self.outputs = [output.detach().clone() for output in outputs]
            self._draws_random_numbers, self._changes_state = has_drawn(), has_changed()
            self._uses_half_precision = tracer.uses_half_precision
            self._used_ids = set(tracer.parameters)
            nodes = list_autograd_nodes(outputs)
            self._graph_ids = {id(getattr(node, "variable", node)) for node in nodes}
        if not self._used_ids.isdisjoint(map(id, original.parameters())):
            raise self._create_copy_error("uses the original's parameters")

    def sample_outputs(self) -> ModelOutputs:
        """Return `outputs`, or a fixed sample of larger ones, to be stored with a job."""
        arrays = [output.flatten().float().cpu().numpy() for output in self.outputs]
        generator = np.random.RandomState(0)
        samples = [a[np.sort(generator.permutation(len(a))[:_MAX_STORED_VALUES])] for a in arrays]
        tolerance = HALF_TOLERANCE if self._uses_half_precision else FLOAT32_TOLERANCE
        return ModelOutputs(np.concatenate(samples), tolerance)

    def validate(self, *, gradients: bool = True) -> None:
        """Raise ModelError if the module is random, keeps state or differs from its copy.

        With `gradients`, each parameter that affects the logits must also receive a gradient.
        """
        self._check_repeatability()
        self._check_copy()
        if gradients:
            self._check_gradients()

    def run_copy(self, inputs: Tensor) -> Sequence[Tensor]:
        """Return the copy's logits for other `inputs`."""
        with self._isolate_copy():
            return self._run(self.module, inputs)

    def release(self) -> None:
        """Free the copy's memory. No check can run afterwards."""
        self.module = nn.Module()

    def _check_repeatability(self) -> None:
        repeat_count = _STATEFUL_REPEAT_COUNT if self._changes_state else _REPEAT_COUNT
        repeat_count = _RANDOM_REPEAT_COUNT if self._draws_random_numbers else repeat_count
        other_inputs = _vary_inputs(self.inputs)
        with self._isolate_copy():
            for _ in range(repeat_count // 2):
                with suppress(Exception):  # The module may reject these synthetic inputs.
                    self._run(self.module, other_inputs)
                if difference := self._measure_difference(self.module):
                    raise self._create_repeatability_error(difference)

    def _check_copy(self) -> None:
        # The same conversion as the copy's, since the outputs depend on the mode and the dtype.
        is_inference = any(t.is_inference() for t in self.original.parameters())
        with self._isolate_original(weights=True), torch.inference_mode(is_inference):
            convert_for_inference(self.original, self.inputs.device)
            difference = self._measure_difference(self.original)
        if difference:
            raise self._create_copy_error(f"gives logits that differ by {difference:.3g}")

    def _check_gradients(self) -> None:
        parameters = dict(self.module.named_parameters())
        if unregistered_ids := self._used_ids - set(map(id, parameters.values())):
            raise ModelError(
                f"{self.name} uses {len(unregistered_ids)} parameter tensors that are not in its "
                "parameters(), so its gradient norms would omit them. Assign each layer to an "
                "attribute, or use nn.ModuleList or nn.ModuleDict instead of a list or dict."
            )
        outside_graph = {name: p for name, p in parameters.items() if id(p) not in self._graph_ids}
        names = [name for name, p in outside_graph.items() if p.is_floating_point()]
        if not self._affects_outputs(names):
            return
        names = self._drop_checkpointed(names)
        with self._isolate_copy(), DiscreteResults() as recording:
            self._run(self.module, self.inputs)
        if not self._affects_outputs(names, recording):
            return
        while len(names) > 1:  # Bisect, to name a parameter that is in use.
            first_half, second_half = names[: len(names) // 2], names[len(names) // 2 :]
            names = first_half if self._affects_outputs(first_half, recording) else second_half
        raise ModelError(
            f"The parameter {names[0]!r} of {self.name} affects the logits but gets no gradient, "
            "so the gradient norms would be wrong. Remove torch.no_grad, detach, .data or the "
            "conversion to NumPy from its forward; requires_grad_(False) freezes a layer safely. "
            "To omit a tensor from the norms, register it as a buffer."
        )

    def _affects_outputs(self, names: list[str], recording: DiscreteResults | None = None) -> bool:
        """Return whether perturbing the parameters `names` changes the outputs.

        With a `recording`, effects through indices and masks do not count.
        """
        if not names:
            return False
        with self._isolate_copy(weights=True):
            for name in names:
                data = self.module.get_parameter(name).data
                data += torch.randn_like(data)
            with DiscreteResults(recording) if recording else nullcontext():
                return bool(self._measure_difference(self.module))

    def _drop_checkpointed(self, names: list[str]) -> list[str]:
        """Omit the parameters under reentrant checkpoints, which only a backward pass reveals."""
        with self._isolate_copy(), self._translate_errors():
            self._enable_gradients()
            outputs = self.forward(self.module, self.inputs.clone())
            if any("CheckpointFunction" in node.name() for node in list_autograd_nodes(outputs)):
                torch.stack([output.sum() for output in outputs]).sum().backward()  # type: ignore[no-untyped-call]
            return [name for name in names if self.module.get_parameter(name).grad is None]

    def _enable_gradients(self) -> None:
        for parameter in self.module.parameters():
            parameter.requires_grad_(parameter.is_floating_point())

    def _run(self, module: nn.Module, inputs: Tensor) -> Sequence[Tensor]:
        with self._translate_errors():
            outputs = self.forward(module, inputs.detach().clone())  # It may write to its input.
        return [output.detach() for output in outputs]

    def _measure_difference(self, module: nn.Module) -> float:
        """Return the largest difference from `outputs`, or 0 if it is within the tolerance."""
        for actual, expected in zip(self._run(module, self.inputs), self.outputs, strict=True):
            finite = expected.float().nan_to_num(0, 0, 0)
            relative = _TOLERANCES.get(self.inputs.device.type, _TOLERANCES["cuda"])
            tolerance = relative * finite.abs().max().item()
            if not torch.allclose(actual.float(), expected.float(), 0, tolerance, equal_nan=True):
                return (actual - expected).abs().max().item()
        return 0.0

    @contextmanager
    def _isolate_original(self, *, weights: bool = False) -> Iterator[Callable[[], bool]]:
        with (
            disable_tf32(),
            fork_generators(self.inputs.device),
            preserve_state(self.original, self._shared_objects, weights=weights) as has_changed,
        ):
            yield has_changed

    @contextmanager
    def _isolate_copy(self, *, weights: bool = False) -> Iterator[tuple[Callable[[], bool], ...]]:
        """Yield tests for whether the block drew random numbers, and changed the copy's state."""
        with (
            self._isolate_original() as has_original_changed,
            preserve_state(self.module, self._shared_objects, weights=weights) as has_changed,
            fork_generators(self.inputs.device) as has_drawn,
        ):
            yield has_drawn, has_changed
            if has_original_changed():
                raise self._create_copy_error("writes to the original")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except (RuntimeError, TypeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"{self.name} fails on input of shape {list(self.inputs.shape)} on "
                f"{self.inputs.device}: {cause}\nCheck its input size."
            ) from error

    def _create_repeatability_error(self, difference: float) -> ModelError:
        random_cause = (
            "is random in eval mode: pass training=self.training to F.dropout, and draw random "
            "numbers only if self.training"
        )
        state_cause = "keeps state between calls: reset that state at the start of its forward"
        causes = [random_cause] * self._draws_random_numbers + [state_cause] * self._changes_state
        return ModelError(
            f"The logits of {self.name} differ by {difference:.3g} between calls on one input. "
            f"It {'. Or it '.join(causes or [random_cause, state_cause])}."
        )

    def _create_copy_error(self, problem: str) -> ModelError:
        return ModelError(
            f"{self.name} cannot be copied: its copy {problem}. In forward and in hooks, refer to "
            "layers and stored features through self, not through global variables, and check any "
            "__deepcopy__ or __getstate__ method."
        )


def _vary_inputs(inputs: Tensor) -> Tensor:
    """Return other inputs within the same range. Floating-point ones also get another mean."""
    reversed_inputs = inputs.flatten().flip(0).view(inputs.shape)
    return (reversed_inputs + inputs.max()) / 2 if inputs.is_floating_point() else reversed_inputs


def list_autograd_nodes(outputs: Sequence[Tensor]) -> set[Any]:
    """Return the nodes of the autograd graph that leads to `outputs`."""
    nodes: set[Any] = set()
    stack: list[Any] = [output.grad_fn for output in outputs]
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return nodes
