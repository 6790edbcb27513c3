"""Linear layers with a quantised weight: as a checkpoint stores it, and packed for the kernels."""

import hashlib
import importlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..calls.kernels import find_kernels
from ..calls.quantized import PackedWeight, in_order_of, without_order
from ..pickles import PickledByName
from ..pytorch.gradients import DTYPE_NAMES
from ..pytorch.repeats import repeat
from ..pytorch.rules import autocast_dtype
from ..runtime.errors import LoadError, OperandError, UnsupportedError
from .classes import running
from .pretrained import extend_save_pretrained
from .sharing import attribute

# A layer that has one of these tensors is quantised.
QUANTIZED_TENSORS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")


def stored_tensors(module: Any) -> dict[str, Any]:
    """The module's own tensors that a checkpoint would store, by name."""
    named = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return {name: x for name, x in named if name not in module._non_persistent_buffers_set}


def needs_packing(module: Any) -> bool:
    """Whether the module holds a quantised weight as a checkpoint stores it."""
    tensors = stored_tensors(module)
    # An uncompressed layer that compressed-tensors loaded quantises itself in its forward.
    weight = tensors.get("weight")
    is_dense = weight is not None and weight.is_floating_point() and weight.itemsize > 1
    is_quantized = not is_dense and any(name in tensors for name in QUANTIZED_TENSORS)
    return is_quantized or isinstance(module, StoredLinear)


def activation_like(model: Any) -> Any:
    """An empty tensor with the device and the dtype that a packed layer's inputs will have."""
    tensors = [*model.parameters(), *model.buffers(), torch.empty(0)]
    dtype = next((t.dtype for t in tensors if t.dtype in DTYPE_NAMES), torch.bfloat16)
    return torch.empty(0, dtype=dtype, device=tensors[0].device)


def _refuse_write() -> NoReturn:
    raise UnsupportedError(
        "weight: a quantised layer's weight is read-only, so an adapter cannot be merged into it. "
        "Keep the adapter as it is, or merge it into the dense model before quantising"
    )


def _refuse_call() -> NoReturn:
    raise LoadError("checkpoint: the model runs only after gemmery.accelerate(model, lib)")


def kernel_dtypes(library: Any, format: str) -> list[Any]:
    """The activations' dtypes for which the release has a linear layer of that format."""
    held = {
        kernel.dtype
        for part in library._release.parts.values()
        for kernel in find_kernels(part.binary, "quantized", weights=format, layer="linear")
    }
    return [dtype for dtype, name in DTYPE_NAMES.items() if name in held]


class ReadOnlyWeight(torch.Tensor):  # type: ignore[misc]
    """A quantised weight seen as a dense one, which has no memory and is unpacked on each read."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, unpack: Callable[[], Any], shape: Any, **properties: Any) -> Any:
        weight = torch.Tensor._make_wrapper_subclass(cls, shape, **properties)
        weight.unpack = unpack
        return weight

    @property
    def data(self) -> Any:
        return self

    @data.setter
    def data(self, values: Any) -> None:
        _refuse_write()

    def __repr__(self) -> str:
        return f"<quantised weight: {tuple(self.shape)}, {self.dtype}, {self.device}>"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, operator._schema.arguments
        for parameter, given in zip(parameters, [*args, *[None] * len(parameters)], strict=False):
            is_written = parameter.alias_info is not None and parameter.alias_info.is_write
            if is_written and cls in map(type, tree_leaves(kwargs.get(parameter.name, given))):
                _refuse_write()
        args, kwargs = tree_map_only(cls, lambda weight: weight.unpack(), (args, kwargs))
        result = operator(*args, **kwargs)

        def read_only(view: Any) -> Any:
            properties = {"strides": view.stride(), "dtype": view.dtype, "device": view.device}
            return cls(lambda: view, view.shape, **properties)

        # A write to a view of the unpacked copy would be lost in silence.
        return tree_map_only(torch.Tensor, read_only, result) if operator.is_view else result


def convert_layer(module: Any, cls: type, bias: Any, **attributes: Any) -> None:
    """Makes the module a quantised layer in place, keeping only its hooks and its mode."""
    fresh, old = vars(torch.nn.Module()), vars(module)
    kept = {name: old[name] for name in fresh if "hook" in name or name == "training"}
    module.__dict__, module.__class__ = fresh | kept | attributes, cls
    is_parameter = bias is None or isinstance(bias, torch.nn.Parameter)
    (module.register_parameter if is_parameter else module.register_buffer)("bias", bias)
    if "_hf_hook" in old:  # Hugging Face's accelerate moves the inputs to the layer's device.
        importlib.import_module("accelerate.hooks").add_hook_to_module(module, old["_hf_hook"])
    extend_save_pretrained(QuantizedLayer)


class QuantizedLayer(PickledByName, torch.nn.Module):  # type: ignore[misc]
    """A layer whose buffers hold quantised weights."""

    compute_dtype: Any = torch.bfloat16  # The activations' dtype, under the name that PEFT reads.

    @property
    def device(self) -> Any:
        return next(self.buffers()).device

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        extend_save_pretrained(QuantizedLayer)

    def _apply(self, convert: Any, recurse: bool = True) -> Any:
        """Moves or casts the layer. A cast never changes the codes or the scales."""

        def converted(tensor: Any) -> Any:
            result = convert(tensor)
            is_quantized = any(tensor is x for name, x in self._buffers.items() if name != "bias")
            is_cast = result.dtype != tensor.dtype
            return tensor.to(result.device) if is_quantized and is_cast else result

        probe = torch.empty(0, dtype=self.compute_dtype, device=self.device)
        self.compute_dtype = convert(probe).dtype
        return super()._apply(converted, recurse)


class PackedLayer(QuantizedLayer):
    """A layer with a `format`, whose buffer `packed_weight` is laid out for the kernels."""

    saved_format_as = "weight"  # the dense tensor in whose place a saved model names the format

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        getattr(destination, "_metadata", {}).get(prefix[:-1], {})["format"] = self.format

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        """Checks the stored format too, since formats such as int8 and fp8 share a shape."""
        if (stored := metadata.get("format", self.format)) != self.format:
            raise OperandError(
                f"format: {prefix}packed_weight is {stored}, and the layer is {self.format}"
            )
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class QuantizedLinear(QuantizedLayer, torch.nn.Linear):  # type: ignore[misc]
    """A quantised linear layer. PEFT adapts only an nn.Linear."""

    is_transposed = False  # Whether it replaces a Conv1D, whose weight is (K, N).

    @property
    def weight(self) -> Any:
        if torch.compiler.is_compiling():  # The compiler drops the unpacking if it is not used.
            return self._unpacked()
        shape = (self.out_features, self.in_features)[:: -1 if self.is_transposed else 1]
        weight = ReadOnlyWeight(self._unpacked, shape, dtype=self.compute_dtype, device=self.device)
        weight.layer = self
        if isinstance(self, PackedLinear):
            weight.packed = self.packed()  # Library.linear takes this in the weight's place.
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif getattr(value, "layer", None) is not self:  # PEFT assigns a layer its own weight.
            _refuse_write()

    def _unpacked(self) -> Any:
        _refuse_call()

    def forward(self, input: Any) -> Any:
        _refuse_call()


class StoredLinear(QuantizedLinear):
    """A layer's tensors as its checkpoint has them, with the config that says what they mean."""

    quantization_config: Any = None
    in_features = out_features = 0  # Older pickles do not have the sizes.


class PackedLinear(PackedLayer, QuantizedLinear):
    """A layer that the release runs at every M, since PyTorch has no product for it."""

    library: Any = None
    order_digest = ""  # of a reordered weight's order, so that layers can tell if they share it
    is_projection = False  # whether another layer's call may compute its result

    # These are not properties, for each of which compiled code would copy the class's dict.
    def packed(self) -> PackedWeight:
        return PackedWeight(self.packed_weight, self.format, (self.out_features, self.in_features))

    def for_gathered(self) -> PackedWeight:
        """The weight for an input that has been through `gathered`."""
        return without_order(self.packed()) if self.order_digest else self.packed()

    def gathered(self, x: Any) -> Any:
        """The input in the order of the weight's columns."""
        return in_order_of(self.packed(), x) if self.order_digest else x

    def note_order(self) -> None:
        """Sets `order_digest`, whenever `packed_weight` has been given new values."""
        self.order_digest = ""
        if self.packed().is_reordered and not self.packed_weight.is_meta:
            order = self.packed_weight[-1, : 4 * self.in_features].cpu()
            if (
                not order.view(torch.int32)
                .sort()
                .values.equal(torch.arange(self.in_features).int())
            ):
                raise OperandError("packed_weight: its last line is not an order of its inputs")
            self.order_digest = hashlib.sha256(order.numpy().tobytes()).hexdigest()

    def tensors(self) -> tuple[Any, ...]:
        """The packed bytes, and the bias if there is one."""
        try:  # A module takes a microsecond to find each as an attribute.
            weight, bias = self._buffers["packed_weight"], self._parameters["bias"]
        except KeyError:
            weight, bias = self.packed_weight, self.bias
        return (weight,) if bias is None else (weight, bias)

    def forward(self, input: Any) -> Any:
        if (library := attribute(self, "library")) is None:
            _refuse_call()
        if self.is_projection and (forward := running.forward) is not None:  # noqa: SIM102
            if (y := forward.result_of(self, input)) is not None:
                return y
        x = self.gathered(input)
        site = (library, self.format, self.out_features, self.in_features)
        return repeat(site, (x, *self.tensors()), self._multiply, library, x)

    def _multiply(self, library: Any, x: Any) -> Any:
        if x.dtype is torch.float32 and autocast_dtype(x) is None:
            # PEFT's prepare_model_for_kbit_training puts all of the model's parameters in fp32.
            output = library.linear(x.to(self.compute_dtype), self.for_gathered()).float()
            return output if self.bias is None else output + self.bias
        return library.linear(x, self.for_gathered(), self.bias)

    def _unpacked(self) -> Any:
        if self.library is None:
            _refuse_call()
        dtype = self.compute_dtype if self.compute_dtype in DTYPE_NAMES else torch.bfloat16
        identity = torch.eye(self.in_features, dtype=dtype, device=self.packed_weight.device)
        transposed = self.library.linear(identity, self.packed()).to(self.compute_dtype)
        return transposed if self.is_transposed else transposed.T.contiguous()

    def extra_repr(self) -> str:
        return f"{self.format}, in_features={self.in_features}, out_features={self.out_features}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "compute_dtype" not in state:  # Older pickles do not have it.
            served = kernel_dtypes(self.library, self.format)
            dtype = torch.float16 if served == [torch.float16] else torch.bfloat16
            self.compute_dtype = dtype if self.bias is None else self.bias.dtype

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.note_order()


class DividedActivation(PickledByName, torch.nn.Module):  # type: ignore[misc]
    """An activation divided by AWQ's scales, which no weight before a GELU can absorb."""

    def __init__(self, activation: Any, scales: Any) -> None:
        super().__init__()
        self.activation = activation
        self.register_buffer("scales", scales)

    def forward(self, x: Any) -> Any:
        return self.activation(x) / self.scales
