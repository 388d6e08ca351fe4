"""The one seam between a model and everything that trains, studies, loads or exports it."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

import jax
from etils import epath
from ml_collections import ConfigDict, FieldReference

from foretrain.io import InputError, paths, terminal
from foretrain.io.weights import Weights, WrongNetworkError, check_shapes
from foretrain.training import identity
from foretrain.training.checkpoints import open_checkpoint
from foretrain.training.config import adopt_architecture, default_config
from foretrain.training.downstream import Downstream
from foretrain.training.loop import train
from foretrain.training.task import Network, Task, network

Size = tuple[int, ...]  # A value for each of `Family.size_keys`.

_WIDTH_PER_LAYER = 100  # The ParticleViT paper's.


class Family:
    """Subclass it, set the first three attributes, and write `build_task`. The rest has defaults.

    Attributes:
      name: Of the network, in configs and released weights.
      model: A Flax NNX module's class, called as `model(architecture, rngs)`.
      architecture: A frozen dataclass. Its fields, with their defaults, are `config.model`.
      unit: What `batch_size` and D in the law count. A study's keys are spelt with it.
      size_keys: The fields that a study varies. The first is the width, which the rate follows.
      loss_vector: Which of the arrays that `Task.details` keeps holds each example's loss.
      package: A package whose `data` folder holds released weights, which then load by name.
      stand_in: What `stand_in_task` makes up.
    """

    name: ClassVar[str]
    model: ClassVar[Any]
    architecture: ClassVar[Any]
    unit: ClassVar[str] = "tokens"
    size_keys: ClassVar[tuple[str, ...]] = ("width", "depth", "heads")
    loss_vector: ClassVar[str] = ""
    package: ClassVar[str] = "foretrain"
    stand_in: ClassVar[str] = "random data"

    # Training

    def default_config(self) -> ConfigDict:
        """Every key that a config may set. Extend it with your own, such as those of `data`."""
        config = default_config()
        config.family, config.network = identity.import_path(type(self)), self.name
        config.model, config.data = dataclasses.asdict(self.architecture()), {"path": ""}
        return config

    def build_task(self, config: ConfigDict) -> Task:
        """The loss and the batches, usually as `self.task(config, loss=…, batches=…)`."""
        raise InputError(f"{type(self).__name__} cannot train. Give it a build_task(config).")

    def task(self, config: ConfigDict, **parts: Any) -> Task:
        """A `Task` of `parts`, with the model and the first weights that `config` asks for."""
        settings = config.model.to_dict()
        parts["description"] = {"model": settings} | parts.get("description", {})
        if config.init_from and "initial_params" not in parts:
            parts["initial_params"] = self.read(config.init_from).params
        return Task(self.model_for(settings), self.architecture_of(settings), **parts)

    def has_data(self, config: ConfigDict) -> bool:
        """Whether it is on this machine. If not, `dry-run` and `--print` use `stand_in_task`."""
        return "*" in config.data.path or paths.as_path(config.data.path).exists()

    def stand_in_task(self, config: ConfigDict) -> Task:
        """The task on made-up data, which gives its shapes and its cost."""
        raise InputError(f"There is no {config.data.path} here. Check config.data.path.")

    def settled(self, config: ConfigDict) -> ConfigDict:
        """With the architecture of `config.init_from`, if there is one."""
        if not config.init_from:
            return config
        adopted = adopt_architecture(config, self.read(config.init_from).config["model"])
        changed = [f"{k} {v}" for k, v in adopted.model.items() if v != config.model[k]]
        if changed and jax.process_index() == 0:
            terminal.say(f"Taking the architecture of {config.init_from}: {', '.join(changed)}.")
        return adopted

    # Weights

    def model_for(self, settings: Mapping[str, Any]) -> Any:
        return self.model

    def architecture_of(self, settings: Mapping[str, Any]) -> Any:
        """From `config.model`, or from what a checkpoint stored of it."""
        fields = {key: tuple(v) if isinstance(v, list) else v for key, v in settings.items()}
        return self.architecture(**fields)

    def network(self, settings: Mapping[str, Any]) -> Network:
        return network(self.model_for(settings), self.architecture_of(settings))

    def read(self, checkpoint: paths.PathLike) -> Weights:
        """The weights of any kind of checkpoint, if this family's model made them."""
        weights = open_checkpoint(checkpoint, self.name, self.package, self.from_pytorch)
        try:
            settings = weights.config["model"]
            identity.require_same(weights.config, self.model_for(settings), checkpoint)
            shapes = self.network(settings).shapes
            self.check_description(weights.config)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
            raise InputError(
                f"The config of {checkpoint} does not describe a {self.model.__name__} "
                f"({error!r}). Restore the config that was saved with the weights."
            ) from error
        check_shapes(weights.params, shapes, checkpoint)
        return weights

    def check_description(self, description: Mapping[str, Any]) -> None:
        """Raises, say, a KeyError if a checkpoint lacks something that `load` needs."""

    def from_pytorch(self, path: epath.Path) -> Weights:
        raise WrongNetworkError(f"{path} is a file. Give a run's folder, or released weights.")

    def load(self, checkpoint: paths.PathLike) -> Any:
        """The model, holding the checkpoint's weights."""
        weights = self.read(checkpoint)
        return self.network(weights.config["model"]).bind(jax.device_put(weights.params))

    def write_onnx(self, weights: Weights, path: epath.Path) -> None:
        raise InputError(
            f"{type(self).__name__} has no ONNX graph for its model. Export it as safetensors, or "
            "give the family a write_onnx(weights, path)."
        )

    # Fine-tuning and scoring

    def finetune_settings(self) -> dict[str, Any]:
        """The keys of `config.finetune`, with their defaults."""
        return {}

    def finetune_config(self, config: ConfigDict) -> ConfigDict:
        """What `foretrain finetune --config` starts from, before its overrides."""
        return config

    def finetune(
        self,
        checkpoint: paths.PathLike,
        data: paths.PathLike,
        workdir: paths.PathLike,
        *,
        config: ConfigDict,
        **options: Any,
    ) -> dict[str, Any]:
        """Trains on from the checkpoint's weights, on other data. Returns the run's summary."""
        for option in options:
            raise InputError(f"{self.name} takes no --{option.replace('_', '-')}. Leave it out.")
        config = ConfigDict(config.to_dict())
        config.init_from, config.data.path = str(checkpoint), str(data)
        config = self.settled(config)
        return train(self.build_task(config), config, workdir)

    def score(self, checkpoint: paths.PathLike, data: paths.PathLike, out: paths.PathLike) -> int:
        """Writes the model's outputs to `out`, and returns for how many examples."""
        raise InputError(
            f"{type(self).__name__} cannot score. Give it a score(checkpoint, data, out)."
        )

    # Studies

    def size_of_width(self, width: int, head_length: int) -> Size:
        """The architecture that a study gives a wanted width, unless its config lists sizes."""
        return transformer_size(width, head_length)[: len(self.size_keys)]

    def chance_loss(self, config: ConfigDict) -> float | None:
        """The loss of a blind guess, such as ln K for K classes. A study's curves stay below it."""
        return None

    def study_settings(self) -> dict[str, Any]:
        """Further keys of `config.study`, with their defaults."""
        return {}

    def preparation(self, config: ConfigDict) -> Callable[[int | None], None] | None:
        """What must happen before a study is designed, given a number of workers, or None."""
        return None

    def downstream(self, config: ConfigDict) -> Downstream:
        """What a study measures of its models besides their loss."""
        return Downstream()

    def about(self, config: ConfigDict, description: Mapping[str, Any]) -> str:
        """A few sentences for a study's report, on the networks and their data."""
        return f"The networks are of the family {self.name}."


def transformer_size(width: int, head_length: int) -> Size:
    """Width, depth and heads."""
    divisors = [heads for heads in range(1, width + 1) if width % heads == 0]
    heads = min(divisors, key=lambda heads: abs(math.log(width / heads / head_length)))
    # One layer is too few for inputs to see each other, and such a model is far off the law.
    return width, max(2, round(width / _WIDTH_PER_LAYER)), heads


FamilyLike: TypeAlias = Family | type[Family] | ConfigDict | str


def find_family(named: FamilyLike) -> Family:
    """From a family, its class, "module:Class", "file.py:Class", or a config that names it.

    This imports code, so it must never be given a name that came from a stored file.
    """
    found: Any = named.get("family") if isinstance(named, ConfigDict) else named
    found = identity.imported(found) if isinstance(found, str) and found else found
    found = found() if isinstance(found, type) and issubclass(found, Family) else found
    if not isinstance(found, Family):
        raise InputError(
            f"{found!r} is not a model family. Set config.family to a subclass of "
            "foretrain.training.Family, or to its path as module:Class."
        )
    for attribute in ("name", "model", "architecture"):
        if not hasattr(found, attribute):
            raise InputError(f"The family {type(found).__name__} has no `{attribute}`. Set it.")
    return found


def completed(config: ConfigDict) -> ConfigDict:
    """A copy that names its family by path, as other processes need, and has all of its keys."""
    family = find_family(config)
    if vars(family):
        raise InputError("A family's settings belong in the config. Give config.family a class.")
    path = FieldReference(identity.import_path(type(family)), object)
    given = config.to_dict() | {"family": path, "network": family.name}
    return ConfigDict(_overlaid(family.default_config().to_dict(), given))


def _overlaid(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    both = [
        key for key in above if isinstance(above[key], dict) and isinstance(below.get(key), dict)
    ]
    return {**below, **above, **{key: _overlaid(below[key], above[key]) for key in both}}
